"""TensorRT and TensorRT-RTX, which have nearly one API."""

import importlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from graphkiln.runtime.errors import BackendUnavailable


def import_tensorrt(backend: str) -> Any:
    try:
        trt = importlib.import_module(backend.replace("-", "_"))
    except (ImportError, OSError) as error:
        raise BackendUnavailable(
            f"{backend} cannot be imported ({error}); in the checkout, run pip install '.[{backend}]'"
        ) from None
    if backend == "tensorrt" and int(trt.__version__.split(".")[0]) < 10:
        raise BackendUnavailable(f"TensorRT {trt.__version__} is too old; install version 10 or 11")
    return trt


@cache
def shared_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the whole process, so there is only one."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=5)
            self.transcript: list[str] | None = None

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            if self.transcript is not None:
                self.transcript.append(message)

        @contextmanager
        def listen(self) -> Iterator[list[str]]:
            """Collect every message, the verbose ones too."""
            self.transcript = []
            try:
                yield self.transcript
            finally:
                self.transcript = None

        def cause(self) -> str:
            """The errors since the last call."""
            errors, self.errors = self.errors, deque(maxlen=5)
            return "; ".join(errors) or "TensorRT gave no reason"

    return Logger()


def start(trt: Any, kind: Any) -> Any:
    """A Builder or a Runtime. Where CUDA does not start, their constructors raise TypeError."""
    try:
        return kind(shared_logger(trt))
    except TypeError:
        cause = shared_logger(trt).cause()
        raise BackendUnavailable(f"TensorRT does not start ({cause}); check the driver with nvidia-smi") from None
