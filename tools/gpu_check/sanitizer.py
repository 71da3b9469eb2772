"""The stage that runs native-cuda's kernels under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from graphkiln.runtime.backends import backend_class
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools.gpu_check.plan import OURS, Check, Setting
from graphkiln.tools.gpu_check.processes import outcome

_BATCH = 16


def measure(setting: Setting, check: Check) -> dict[str, Any]:
    """A rehearsal runs the same program without compute-sanitizer, since the stand-in makes such checks itself."""
    places = setting.bundle(check.network), setting.engines(check)
    command = [sys.executable, "-m", __name__, check.precision, *map(str, places)]
    if not setting.rehearsal:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        if not (tool := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)):
            return outcome("not run", "it needs compute-sanitizer; install the CUDA toolkit, and set CUDA_HOME")
        # cuda-bindings asks the driver for functions that an older one lacks. graphkiln checks each status itself.
        quiet = ["--report-api-errors=no"] if check.step == "memcheck" else []
        command = [tool, f"--tool={check.step}", "--error-exitcode=1", "--print-limit=5", *quiet, *command]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    lines = done.stdout.splitlines()
    failure = outcome("failed", f"it exited with status {done.returncode}: {''.join(lines[-1:])}")
    return {"output": lines[:200]} | (failure if done.returncode else {})


def _run_kernels(precision: str, path: str, engines: str) -> None:
    """One item and a batch take different tiles. The smallest and the largest item come nearest to the bounds."""
    bundle = open_bundle(path)
    with closing(backend_class(OURS)(bundle, precision, None, Path(engines))) as backend:
        items = [case.item for case in bundle.cases()]
        by_size = sorted(items, key=lambda item: sum(backend.encode(item)[1].values()))
        for batch in (items[:1], by_size[:1], by_size[-1:], items[:_BATCH]):
            backend.answer(batch)


if __name__ == "__main__":
    _run_kernels(*sys.argv[1:])
