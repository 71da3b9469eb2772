"""Where runs train: one after another on a CPU, and side by side on a GPU."""

import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeAlias, TypeVar

import torch

from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.train.data.memo import remembering
from graphkiln.train.loop.distributed import join, processes
from graphkiln.train.settings import TrainSettings

T = TypeVar("T")
# A run is a generator, which pauses once it has queued an epoch's work.
# On resuming, it is sent the seconds that it spent waiting for other runs.
Run: TypeAlias = Generator[None, float, T]


def finish(runs: Sequence[Run[T]], settings: TrainSettings) -> list[T]:
    """Take all runs to their end, and return their results.

    On a GPU each run has its own CUDA stream. Another run starts whenever there is free memory for two more.
    """
    join(device := choose_device(settings.device))
    together = device.type == "cuda" and processes() == 1
    waiting, going, results, size = list(range(len(runs))), dict[int, tuple[Any, float]](), {}, 0
    with ExitStack() as stack:
        stack.enter_context(_reproducible(settings, device))
        stack.enter_context(remembering())
        for run in runs:
            stack.enter_context(closing(run))
        while waiting or going:
            if waiting and (not going or (together and size and torch.cuda.mem_get_info()[0] > 2 * size)):
                going[waiting.pop(0)] = torch.cuda.Stream(device) if together else None, 0.0
            for k, (stream, paused) in list(going.items()):
                try:
                    with torch.cuda.stream(stream):
                        runs[k].send(time.perf_counter() - paused) if paused else next(runs[k])
                    going[k] = stream, time.perf_counter()
                except StopIteration as stop:
                    results[k] = stop.value
                    del going[k]
                if together and not size and paused:  # The first run has made an epoch, and scored it.
                    size = torch.cuda.memory_reserved()
    return [results[k] for k in range(len(runs))]


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise BackendUnavailable("train.device is cuda, but PyTorch sees no GPU; set it to auto or cpu")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    local, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    # Every process refuses, or those with a GPU would wait for the others.
    if (needed := int(os.environ.get("LOCAL_WORLD_SIZE", local + 1))) > gpus:
        raise BackendUnavailable(
            f"{needed} processes need a GPU each, and PyTorch sees {gpus}; "
            f"pass --nproc-per-node {gpus} to torchrun, or set train.device to cpu"
        )
    return torch.device("cuda", local)


@contextmanager
def _reproducible(settings: TrainSettings, device: torch.device) -> Iterator[None]:
    """Set the threads and deterministic kernels. Afterwards, restore these and the caller's random generators."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    memory: Any = torch.utils.deterministic
    fill = memory.fill_uninitialized_memory
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.set_num_threads(settings.threads or threads)
            if device.type == "cuda":  # There a gather's gradient adds in any order by default.
                torch.use_deterministic_algorithms(True, warn_only=True)
                memory.fill_uninitialized_memory = False  # Filling would write most new tensors twice.
            yield
    finally:
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
            memory.fill_uninitialized_memory = fill
