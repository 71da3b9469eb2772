"""The CUDA driver through cuda-bindings, with every status checked."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphkiln.runtime.backends.cuda.captures import capture_mode
from graphkiln.runtime.backends.cuda.presence import require_gpu
from graphkiln.runtime.errors import BackendUnavailable


class Driver:
    """GPU 0. CUDA_VISIBLE_DEVICES chooses which one that is."""

    def __init__(self) -> None:
        try:
            self.api = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            raise BackendUnavailable(f"cuda-bindings is not installed ({error}); pip install cuda-bindings") from None
        require_gpu()
        self.call(self.api.cuInit, 0)
        version, needed = self.call(self.api.cuDriverGetVersion), self.api.CUDA_VERSION // 1000
        if version // 1000 < needed:  # TensorRT would only raise TypeError.
            raise BackendUnavailable(
                f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, and the installed packages "
                f"are for CUDA {needed}; upgrade the driver"
            )
        self.device = self.call(self.api.cuDeviceGet, 0)

    def call(self, function: Any, *arguments: Any) -> Any:
        """The function's result, if it has one."""
        status, *results = function(*arguments)
        if status:  # CUDA_SUCCESS is 0.
            raise self.failure(function.__name__, status)
        return results[0] if results else None

    def failure(self, function: str, status: int) -> BackendUnavailable:
        return BackendUnavailable(f"CUDA's {function} failed with {self.api.CUresult(status).name}")

    def retain(self) -> None:
        """Take a share of the device's primary context, which TensorRT and PyTorch use too."""
        self.context = self.call(self.api.cuDevicePrimaryCtxRetain, self.device)

    def release(self) -> None:
        self.call(self.api.cuDevicePrimaryCtxRelease, self.device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """In the block, the retained context is current in this thread, and no call breaks another's capture."""
        self.call(self.api.cuCtxPushCurrent, self.context)
        try:
            with capture_mode():
                yield
        finally:
            self.call(self.api.cuCtxPopCurrent)

    def address_of(self, name: str) -> int:
        """The address of a driver function, in its version for CUDA 12.0."""
        return int(self.call(self.api.cuGetProcAddress, name.encode(), 12000, 0))

    def capability(self) -> tuple[int, int]:
        names = self.api.CUdevice_attribute
        major = self.call(
            self.api.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self.device
        )
        minor = self.call(
            self.api.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self.device
        )
        return major, minor

    def describe(self) -> str:
        name = self.call(self.api.cuDeviceGetName, 256, self.device).partition(b"\0")[0].decode()
        return "{} sm{}{}".format(name, *self.capability())
