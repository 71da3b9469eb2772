"""Time to the first answer, and peak memory. Each contender is measured in a process of its own."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from graphkiln.runtime.backends import BACKENDS, open_chosen
from graphkiln.runtime.errors import WorkFailed
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.tools.bench.contenders import COMPILED, ON_PLAIN_ONNX, Contender, Ours


@dataclass(frozen=True)
class Job:
    name: str
    precision: str
    device: str
    threads: int
    bundle: str
    engine_dir: str | None
    items: str  # The file that `scratch` wrote.
    plain: str = ""  # The folder with the plain ONNX files.
    together: bool = False  # Whether all items go in one call.


@dataclass(frozen=True)
class Footprint:
    first_answer_s: float  # From starting Python.
    answering_s: float  # The total time of all calls.
    peak_mb: float | None  # Of host memory, on Linux.


@contextmanager
def scratch(codec: Codec, items: Sequence[Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "items.jsonl")).write_text("".join(json.dumps(codec.dump_item(x)) + "\n" for x in items))
        yield str(file)


def measure(job: Job) -> Footprint:
    started = time.time()
    child = subprocess.run([sys.executable, "-m", __name__, json.dumps(asdict(job))], capture_output=True, text=True)
    if child.returncode:
        raise WorkFailed(f"{job.name} failed in a process of its own: {child.stderr[-1000:]}")
    answered, seconds, megabytes = json.loads(child.stdout.splitlines()[-1])
    return Footprint(answered - started, seconds, megabytes)


def _serve(job: Job) -> tuple[float, float, float | None]:
    bundle = open_bundle(job.bundle)
    contender: Contender
    if job.name in BACKENDS:
        contender = Ours(open_chosen(bundle, job.name, job.precision, job.threads, job.engine_dir))
    elif job.name in ON_PLAIN_ONNX:
        contender = ON_PLAIN_ONNX[job.name](bundle.codec, Path(job.plain), job.threads)
    else:
        import torch

        from graphkiln.tools.bench.pytorch import PyTorch
        from graphkiln.train.checkpoint import read_checkpoint

        torch.set_num_threads(job.threads)
        contender = PyTorch(read_checkpoint(bundle.path), job.device, compiled=job.name.startswith(COMPILED))
    answered = seconds = 0.0
    with Path(job.items).open() as lines:
        items = (bundle.codec.load_item(json.loads(line)) for line in lines)
        for call in [list(items)] if job.together else ([item] for item in items):
            started = time.perf_counter()
            contender.answer(call)
            seconds += time.perf_counter() - started
            answered = answered or time.time()
    # Not getrusage, whose figure includes the parent's memory at the fork.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return answered, seconds, int(found[1]) * 1024 / 1e6 if found else None


if __name__ == "__main__":
    print(json.dumps(_serve(Job(**json.loads(sys.argv[1])))))
