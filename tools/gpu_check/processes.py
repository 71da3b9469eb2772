"""Runs each stage in a process of its own, so that a crash or a hang ends only that one."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from graphkiln.runtime.backends.cpu import usable_cores
from graphkiln.runtime.store.engines import CannotBuild
from graphkiln.tools.formatting import to_json

Result = dict[str, Any]  # It has a `status` and a `reason`, and whatever the stage has found.
Call = tuple[Any, ...]  # A function as module:name, and its arguments.
_OUT_OF_TIME = "the time was up; allow more --minutes, or choose a --network or a --backend"


def outcome(status: str, reason: str | None = None) -> Result:
    return {"status": status, "reason": reason}


def run_apart(
    calls: Sequence[Call], workers: int, seconds: float, deadline: float, environment: Mapping[str, str]
) -> Iterator[tuple[int, Result]]:
    """Yield each call's index and result when it ends. A call fails if it takes more than `seconds`."""
    waiting, running = deque(enumerate(calls)), dict[Any, tuple[int, Any, float]]()
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                k, call = waiting.popleft()
                if time.monotonic() >= deadline:
                    yield k, outcome("not run", _OUT_OF_TIME)
                    continue
                pipe, process = _start(max(1, usable_cores() // min(workers, len(calls))), environment, *call)
                running[pipe] = k, process, time.monotonic()
            ready = wait(list(running), 0.2) if running else []
            for pipe, (k, process, started) in list(running.items()):
                if pipe in ready or not process.is_alive():
                    result = _received(pipe, process)
                elif time.monotonic() > started + seconds:
                    result = outcome("failed", f"it was stopped after {seconds:.0f} s")
                elif time.monotonic() > deadline:
                    result = outcome("not run", _OUT_OF_TIME)
                else:
                    continue
                _end(running.pop(pipe)[1])
                yield k, result | {"seconds": round(time.monotonic() - started, 1)}
    finally:
        for _, process, _ in running.values():
            _end(process)


def _context() -> Any:
    """The server imports PyTorch once for all stages. It never starts CUDA, which would not survive a fork."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["torch"])
    return multiprocessing.get_context("forkserver")


def _start(*arguments: Any) -> tuple[Any, Any]:
    context = _context()
    ours, theirs = context.Pipe(duplex=False)
    (process := context.Process(target=_answer, args=(theirs, *arguments))).start()
    theirs.close()
    return ours, process


def _received(pipe: Any, process: Any) -> Result:
    with suppress(EOFError):
        if pipe.poll():
            return dict(pipe.recv())
    process.join(5)
    return outcome("failed", f"its process died with status {process.exitcode}")


def _end(process: Any) -> None:
    """Kill the process and any compilers that it started, which would disturb the next timing."""
    with suppress(AttributeError, OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(10)  # One that is stuck in the driver never ends.


def _answer(pipe: Any, threads: int, environment: Mapping[str, str], function: str, *arguments: Any) -> None:
    with suppress(AttributeError):
        os.setsid()
    os.environ.update(environment)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    os.dup2(2, 1)  # Whatever a library prints must stay out of --json.
    try:
        result = outcome("passed") | to_json(pkgutil.resolve_name(function)(*arguments))
    except CannotBuild as error:
        result = outcome("not run", str(error))
    except Exception as error:
        result = outcome("failed", f"{type(error).__name__}: {error}") | {"traceback": traceback.format_exc()}
    pipe.send(result)
