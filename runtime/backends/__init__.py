"""Backends, one file each, imported on demand."""

import logging
import os
import pkgutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from graphkiln.runtime import limits
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import Bundle
from graphkiln.runtime.cuda.presence import require_gpu
from graphkiln.runtime.engines import StaleEngines, built_engines, engine_root, find_engines
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning, InputError
from graphkiln.runtime.schema import require, unknown

ALL = "all"


@dataclass(frozen=True)
class Entry:
    where: str
    gpu: bool
    builder: bool  # Whether it needs engines.
    speed: float  # Against onnxruntime-cpu, as `auto` assumes it where `build` has measured none.


@dataclass(frozen=True)
class NotRun:
    """Stands in a report where a backend's result would, had it been able to run."""

    backend: str
    precision: str
    reason: str
    status: Literal["not run"] = "not run"


BACKENDS = {
    "tensorrt": Entry("tensorrt_runner:TensorRt", gpu=True, builder=True, speed=40),
    "tensorrt-rtx": Entry("tensorrt_runner:TensorRtRtx", gpu=True, builder=True, speed=30),
    "inductor-cuda": Entry("inductor_cuda:InductorCuda", gpu=True, builder=True, speed=20),
    "onnxruntime-cuda": Entry("onnxruntime_cuda:OnnxRuntimeCuda", gpu=True, builder=False, speed=5),
    "native-cpu": Entry("native_cpu:NativeCpu", gpu=False, builder=False, speed=2),
    "inductor-cpu": Entry("inductor_cpu:InductorCpu", gpu=False, builder=True, speed=1.05),
    "onnxruntime-cpu": Entry("onnxruntime_cpu:OnnxRuntimeCpu", gpu=False, builder=False, speed=1),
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
    folder, built = None, None
    if BACKENDS[name].builder:
        folder, built = find_engines(bundle, chosen.engine_key(bundle, precision), root)
    backend = chosen(bundle, precision, threads, folder)
    if built:
        backend.route_by(built.seconds)
    if caveat:
        warnings.warn(caveat, GraphkilnWarning, stacklevel=2)
    return backend


def open_each(
    bundle: Bundle, name: str, precision: str | None, threads: int | None, engine_dir: str | os.PathLike[str] | None
) -> Iterator[Backend | NotRun]:
    """The named backend; or for "all", each backend in each precision, or the reason why it cannot run."""
    if name != ALL:
        yield open_backend(bundle, name, precision, threads, engine_dir)
        return
    for chosen in _precisions(bundle, precision):
        for each in BACKENDS:
            try:
                yield open_backend(bundle, each, chosen, threads, engine_dir)
            except BackendUnavailable as error:
                yield NotRun(each, chosen, str(error).removeprefix(f"{each} cannot run: "))


def _precisions(bundle: Bundle, precision: str | None) -> tuple[str, ...]:
    return (bundle.choose_precision(precision),) if precision else bundle.manifest.precisions


def _ranking(bundle: Bundle, precision: str, root: Path) -> list[str]:
    """The backends that need no engines or have some, fastest first. Measurements replace the assumed speeds."""
    speeds = {name: entry.speed for name, entry in BACKENDS.items() if not entry.builder}
    builds = [b for b in built_engines(root) if b.key.backend in BACKENDS and b.key.precision == precision]
    speeds |= {built.key.backend: BACKENDS[built.key.backend].speed for built in builds}
    for built in builds:
        if built.key.bundle == bundle.digest and (known := [n for n in built.speeds if n != built.key.backend]):
            anchor = min(known, key=lambda name: BACKENDS[name].speed)
            speeds |= {n: speed * speeds[anchor] / built.speeds[anchor] for n, speed in built.speeds.items()}
    return sorted(speeds, key=lambda name: -speeds[name])


def _open_fastest(bundle: Bundle, precision: str | None, threads: int | None, root: Path) -> Backend:
    """Of the backends that work here and have their engines; in the first precision that any can run."""
    causes = []
    for chosen in _precisions(bundle, precision):
        for name in _ranking(bundle, chosen, root):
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
