"""Backends, one file each, imported on demand."""

import logging
import os
import pkgutil
import warnings
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime import limits
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import Bundle
from graphkiln.runtime.cuda.presence import require_gpu
from graphkiln.runtime.engines import StaleEngines, built_engines, engine_root, find_engines
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning, InputError
from graphkiln.runtime.schema import require, unknown

REFERENCE = "onnxruntime-cpu"


@dataclass(frozen=True)
class Entry:
    where: str
    gpu: bool
    builder: bool  # Whether it needs engines.
    speed: float  # Against REFERENCE, as `auto` assumes it where `build` has measured none.


BACKENDS = {
    "tensorrt": Entry("tensorrt_runner:TensorRt", gpu=True, builder=True, speed=40),
    "tensorrt-rtx": Entry("tensorrt_runner:TensorRtRtx", gpu=True, builder=True, speed=30),
    "inductor-cuda": Entry("inductor_cuda:InductorCuda", gpu=True, builder=True, speed=20),
    "onnxruntime-cuda": Entry("onnxruntime_cuda:OnnxRuntimeCuda", gpu=True, builder=False, speed=5),
    "inductor-cpu": Entry("inductor_cpu:InductorCpu", gpu=False, builder=True, speed=1.05),
    REFERENCE: Entry("onnxruntime_cpu:OnnxRuntimeCpu", gpu=False, builder=False, speed=1),
}


def backend_class(name: str) -> type[Backend]:
    if name not in BACKENDS:
        raise unknown("backend", name, ["auto", *BACKENDS])
    try:
        found: type[Backend] = pkgutil.resolve_name(f"{__name__}.{BACKENDS[name].where}")
    except ImportError as error:
        raise BackendUnavailable(f"{error}; in the checkout, run pip install '.[train]'") from None
    return found


def ready_class(name: str) -> type[Backend]:
    """The backend, if it can run here."""
    if name in BACKENDS and BACKENDS[name].gpu:
        require_gpu()  # First, since it is the likeliest cause and needs no import.
    found = backend_class(name)
    found.check()
    return found


def open_backend(
    bundle: Bundle,
    name: str,
    precision: str | None,
    threads: int | None,
    engine_dir: str | os.PathLike[str] | None = None,
) -> Backend:
    fine = threads is None or (isinstance(threads, int) and 1 <= threads <= limits.THREADS)
    require(fine, "threads", threads, f"1 to {limits.THREADS}")
    root = engine_root(bundle, engine_dir)
    if engine_dir is not None and not root.is_dir():
        raise InputError(f"the engine folder {root} does not exist; check the path, or build into it first")
    if name == "auto":
        return _open_fastest(bundle, precision, threads, root)
    try:
        return _open(bundle, name, bundle.choose_precision(precision), threads, root)
    except BackendUnavailable as error:
        raise BackendUnavailable(f"{name} cannot run: {error}") from None


def _open(bundle: Bundle, name: str, precision: str, threads: int | None, root: Path) -> Backend:
    chosen = ready_class(name)
    caveat = chosen.caveat(precision)
    engines = find_engines(bundle, chosen.engine_key(bundle, precision), root) if BACKENDS[name].builder else None
    if caveat:
        warnings.warn(caveat, GraphkilnWarning, stacklevel=2)
    return chosen(bundle, precision, threads, engines)


def _open_fastest(bundle: Bundle, precision: str | None, threads: int | None, root: Path) -> Backend:
    """Of the backends that work here and have their engines; in the first precision that any can run."""
    causes = []
    for chosen in [bundle.choose_precision(precision)] if precision else bundle.manifest.precisions:
        speeds = {name: entry.speed for name, entry in BACKENDS.items() if not entry.builder}
        for built in built_engines(root):
            if built.key.backend in BACKENDS and built.key.precision == chosen:
                speeds.setdefault(built.key.backend, BACKENDS[built.key.backend].speed)
                if built.speed and built.key.bundle == bundle.digest:
                    speeds[built.key.backend] = built.speed
        for name in sorted(speeds, key=lambda name: -speeds[name]):
            try:
                backend = _open(bundle, name, chosen, threads, root)
                if BACKENDS[name].gpu:  # Only a run shows that it works.
                    backend.run_blank(backend.serving[0])
            except BackendUnavailable as error:
                causes.append(f"\n  {name}, {chosen}: {error}")
                if isinstance(error, StaleEngines):
                    warnings.warn(f"{name} is passed over: {error}", GraphkilnWarning, stacklevel=2)
            else:
                logging.getLogger("graphkiln").info("auto chose %s in %s for %s", name, chosen, bundle.path)
                return backend
    raise BackendUnavailable(f"no backend can run {bundle.path} here:{''.join(causes)}")
