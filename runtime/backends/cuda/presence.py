"""Whether there is a GPU at all. It asks the driver itself, and so needs no package."""

import ctypes
import sys

from graphkiln.runtime.errors import BackendUnavailable


def require_gpu() -> None:
    if problem := gpu_problem():
        raise BackendUnavailable(problem)


def gpu_problem() -> str | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA GPU driver was found; use a machine with a GPU and its driver (in a container, --gpus all)"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver sees no usable GPU (CUDA error {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None
