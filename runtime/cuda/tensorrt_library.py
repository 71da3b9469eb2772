"""TensorRT and TensorRT-RTX, which have nearly one API."""

import importlib
from collections import deque
from functools import cache
from typing import Any

from graphkiln.runtime.cuda.driver import Driver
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


def engine_device(backend: str) -> str:
    """What an engine is tied to. TensorRT-RTX builds without a GPU, for Ampere and all later ones."""
    return "portable" if backend == "tensorrt-rtx" else Driver().describe()


@cache
def shared_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the whole process, so there is only one."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=5)
            self.transcript: list[str] | None = None  # Set by a builder that wants every message.

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            if self.transcript is not None:
                self.transcript.append(message)

        def cause(self) -> str:
            """The errors since the last call."""
            errors, self.errors = self.errors, deque(maxlen=5)
            return "; ".join(errors) or "TensorRT gave no reason"

    return Logger()
