"""Whether there is a GPU at all. It asks the driver itself, and so needs no package."""

import ctypes
import sys
from functools import cache

from graphkiln.runtime.errors import BackendUnavailable

STAND_IN = "graphkiln stand-in"


def require_gpu() -> None:
    if problem := gpu_problem():
        raise BackendUnavailable(problem)


@cache
def driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_stand_in() -> bool:
    """Whether the driver is that of `make stand-in`, which simulates a GPU. A pass there is no pass on a GPU."""
    return not gpu_problem() and gpu_kind() == STAND_IN


def gpu_kind() -> str:
    """The model of the first visible GPU, on which all backends run."""
    require_gpu()
    driver, device, name = driver_library(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, len(name), device):
        raise BackendUnavailable(f"the NVIDIA driver cannot name its GPU (CUDA error {status}); check nvidia-smi")
    return name.value.decode(errors="replace")


def gpu_problem() -> str | None:
    try:
        driver = driver_library()
    except OSError:
        return "no NVIDIA GPU driver was found; use a machine with a GPU and its driver (in a container, --gpus all)"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver sees no usable GPU (CUDA error {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None
