"""Time to the first answer, and peak memory. Each contender is measured in a process of its own."""

import json
import re
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from graphkiln.runtime.backends import BACKENDS, open_backend
from graphkiln.runtime.errors import WorkFailed
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools.bench.contenders import COMPILED, PLAIN_ONNX, Contender, Ours, PlainOnnx

ITEMS = "items.jsonl"


@dataclass(frozen=True)
class Job:
    name: str
    precision: str
    device: str
    threads: int
    bundle: str
    engine_dir: str | None
    scratch: str  # With the items and the plain ONNX files.


def measure(job: Job) -> tuple[float, float | None]:
    """The seconds from starting Python to the first answer; and the most megabytes of host memory, on Linux."""
    started = time.time()
    child = subprocess.run([sys.executable, "-m", __name__, json.dumps(asdict(job))], capture_output=True, text=True)
    if child.returncode:
        raise WorkFailed(f"{job.name} failed in a process of its own: {child.stderr[-1000:]}")
    answered, megabytes = json.loads(child.stdout.splitlines()[-1])
    return answered - started, megabytes


def _serve(job: Job) -> tuple[float, float | None]:
    bundle = open_bundle(job.bundle)
    contender: Contender
    if job.name in BACKENDS:
        contender = Ours(open_backend(bundle, job.name, job.precision, job.threads, job.engine_dir))
    elif job.name == PLAIN_ONNX:
        contender = PlainOnnx(bundle.codec, Path(job.scratch), job.threads)
    else:
        import torch

        from graphkiln.tools.bench.pytorch import PyTorch
        from graphkiln.train.checkpoint import read_checkpoint

        torch.set_num_threads(job.threads)
        contender = PyTorch(read_checkpoint(bundle.path), job.device, compiled=job.name.startswith(COMPILED))
    answered = 0.0
    with Path(job.scratch, ITEMS).open() as lines:
        for line in lines:
            contender.answer([bundle.codec.load_item(json.loads(line))])
            answered = answered or time.time()
    # Not getrusage, whose figure includes the parent's memory at the fork.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return answered, int(found[1]) * 1024 / 1e6 if found else None


if __name__ == "__main__":
    print(json.dumps(_serve(Job(**json.loads(sys.argv[1])))))
