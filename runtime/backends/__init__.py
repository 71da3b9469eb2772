"""Backends, one file each, imported on demand."""

import pkgutil

from graphkiln.runtime import limits
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import Bundle
from graphkiln.runtime.schema import require, unknown

BACKENDS = {"onnxruntime-cpu": "graphkiln.runtime.backends.onnxruntime_cpu:OnnxRuntimeCpu"}


def backend_class(name: str) -> type[Backend]:
    if name not in BACKENDS:
        raise unknown("backend", name, ["auto", *BACKENDS])
    found: type[Backend] = pkgutil.resolve_name(BACKENDS[name])
    return found


def open_backend(bundle: Bundle, name: str, precision: str | None, threads: int | None) -> Backend:
    require(
        threads is None or (isinstance(threads, int) and 1 <= threads <= limits.THREADS),
        "threads",
        threads,
        f"1 to {limits.THREADS}",
    )
    chosen = backend_class("onnxruntime-cpu" if name == "auto" else name)
    return chosen(bundle, bundle.choose_precision(precision), threads)
