"""The list of backends, and how one is chosen and opened. Each has a folder, which is imported on demand."""

import logging
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal

from graphkiln.runtime import limits
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cuda.presence import require_gpu
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning, InputError, PassedOver
from graphkiln.runtime.schema import require, unknown
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.engines import built_engines, engine_root, find_engines, no_engines
from graphkiln.runtime.store.verdicts import EMULATION, checker_of_files

ALL = "all"


@dataclass(frozen=True)
class Entry:
    where: str  # The class, as module:name. A leading dot means this package.
    speed: float  # As a multiple of onnxruntime-cpu's. `auto` assumes this until `build` has measured it.
    gpu: bool = False
    builder: str = ""  # The class that builds its engines, if any. A leading dot means export/engines.
    onnx: bool = False  # Whether it runs the ONNX files. If `export` refused those, it is refused too.


@dataclass(frozen=True)
class NotRun:
    """A report's entry for a backend that could not run."""

    backend: str
    precision: str
    reason: str
    status: Literal["not run"] = "not run"


BACKENDS = {
    "native-cuda": Entry(".native.cuda.backend:NativeCuda", 50, True, ".triton_builder:TritonBuilder"),
    "tensorrt": Entry(".tensorrt.runner:TensorRt", 40, True, ".tensorrt_builder:TensorRtBuilder", onnx=True),
    "tensorrt-rtx": Entry(".tensorrt.runner:TensorRtRtx", 30, True, ".tensorrt_builder:TensorRtBuilder", onnx=True),
    "inductor-cuda": Entry(".inductor.cuda:InductorCuda", 20, True, ".inductor_builder:InductorBuilder"),
    "onnxruntime-cuda": Entry(".onnxruntime.cuda:OnnxRuntimeCuda", 5, True, onnx=True),
    "native-cpu": Entry(".native.cpu.backend:NativeCpu", 2),
    "inductor-cpu": Entry(".inductor.cpu:InductorCpu", 1.05, False, ".inductor_builder:InductorBuilder"),
    "onnxruntime-cpu": Entry(".onnxruntime.cpu:OnnxRuntimeCpu", 1, onnx=True),
}


def resolve(where: str, package: str) -> Any:
    try:
        return pkgutil.resolve_name(package + where if where.startswith(".") else where)
    except ImportError as error:
        raise BackendUnavailable(f"{error}; in the checkout, run pip install '.[train]'") from None


def backend_class(name: str) -> type[Backend]:
    if name not in BACKENDS:
        raise unknown("backend", name, ["auto", *BACKENDS])
    found: type[Backend] = resolve(BACKENDS[name].where, __name__)
    return found


def ready_class(name: str) -> type[Backend]:
    """The backend's class. Raises BackendUnavailable if it cannot run here."""
    if name in BACKENDS and BACKENDS[name].gpu:
        require_gpu()  # First, since it is the likeliest cause and needs no import.
    found = backend_class(name)
    found.check()
    return found


def reads_onnx(name: str) -> bool:
    """Whether the backend runs the ONNX files, or engines that were built from them."""
    return name == EMULATION or (name in BACKENDS and BACKENDS[name].onnx)


def checker(name: str, precision: str) -> str:
    """The backend whose verdict at export also counts for the named one."""
    return checker_of_files(precision) if reads_onnx(name) else name


def require_threads(threads: int | None) -> None:
    fine = threads is None or (isinstance(threads, int) and 1 <= threads <= limits.THREADS)
    require(fine, "threads", threads, f"1 to {limits.THREADS}")


def open_chosen(
    bundle: Bundle,
    name: str,
    precision: str | None,
    threads: int | None,
    engine_dir: str | os.PathLike[str] | None,
    admit: Callable[[Backend], None] = lambda backend: None,
) -> Backend:
    """Open the named backend, or for "auto" the fastest. `admit` gets the open backend, and raises to refuse it."""
    require_threads(threads)
    root = engine_root(bundle, engine_dir)
    if engine_dir is not None and not root.is_dir():
        raise InputError(f"the engine folder {root} does not exist; check the path, or build into it first")
    if name == "auto":
        return _open_fastest(bundle, precision, threads, root, admit)
    try:
        return _open(bundle, name, bundle.choose_precision(precision), threads, root, [admit])
    except BackendUnavailable as error:
        raise BackendUnavailable(f"{name} cannot run: {error}") from None


def _open(
    bundle: Bundle, name: str, precision: str, threads: int | None, root: Path, checks: list[Callable[[Backend], None]]
) -> Backend:
    chosen = ready_class(name)
    warning = chosen.check_precision(precision)
    bundle.require_not_refused(checker(name, precision), precision)
    folder, built = None, None
    if BACKENDS[name].builder:
        folder, built = find_engines(bundle, chosen.engine_key(bundle, precision), root)
    with ExitStack() as on_failure:
        backend = on_failure.enter_context(closing(chosen(bundle, precision, threads, folder)))
        if built:
            backend.route_by(built.seconds)
        for check in checks:
            check(backend)
        on_failure.pop_all()
    if warning:
        warnings.warn(warning, GraphkilnWarning, stacklevel=2)
    return backend


def open_each(
    bundle: Bundle, name: str, precision: str | None, threads: int | None, engine_dir: str | os.PathLike[str] | None
) -> Iterator[Backend | NotRun]:
    """The named backend; or for "all", each backend in each precision, or the reason why it cannot run.

    The caller will check them, so a backend that has failed on this kind of device gets another try.
    """
    if name != ALL:
        yield open_chosen(bundle, name, precision, threads, engine_dir)
        return
    for chosen in _precisions(bundle, precision):
        for each in BACKENDS:
            try:
                _require_some_engines(bundle, each, chosen, engine_root(bundle, engine_dir))
                yield open_chosen(bundle, each, chosen, threads, engine_dir)
            except BackendUnavailable as error:
                yield NotRun(each, chosen, str(error).removeprefix(f"{each} cannot run: "))


def _require_some_engines(bundle: Bundle, name: str, precision: str, root: Path) -> None:
    """Fail early, since importing the backend's library may take seconds."""
    if BACKENDS[name].gpu:
        require_gpu()
    if BACKENDS[name].builder and all(b.key.backend != name for b in built_engines(root)):
        raise no_engines(bundle, name, precision, root)


def _precisions(bundle: Bundle, precision: str | None) -> tuple[str, ...]:
    return (bundle.choose_precision(precision),) if precision else bundle.manifest.precisions


def ranking(bundle: Bundle, precision: str, root: Path) -> list[str]:
    """The backends that need no engines or have some, fastest first. Measurements replace the assumed speeds."""
    speeds = {name: entry.speed for name, entry in BACKENDS.items() if not entry.builder}
    builds = [b for b in built_engines(root) if b.key.backend in BACKENDS and b.key.precision == precision]
    speeds |= {built.key.backend: BACKENDS[built.key.backend].speed for built in builds}
    measured: dict[str, float] = {}
    for built in builds:
        if built.key.bundle == bundle.digest and (known := [n for n in built.speeds if n != built.key.backend]):
            anchor = min(known, key=lambda name: BACKENDS[name].speed)
            unit = (speeds | measured)[anchor] / built.speeds[anchor]
            measured |= {name: speed * unit for name, speed in built.speeds.items()}
    # What slowed a measured GPU backend, such as a small network, slows the others too.
    slowed = min([1, *(speed / BACKENDS[name].speed for name, speed in measured.items() if BACKENDS[name].gpu)])
    speeds = {name: speed * slowed if BACKENDS[name].gpu else speed for name, speed in speeds.items()} | measured
    return sorted(speeds, key=lambda name: -speeds[name])


def _open_fastest(
    bundle: Bundle, precision: str | None, threads: int | None, root: Path, admit: Callable[[Backend], None]
) -> Backend:
    """The fastest backend that works here and has its engines, in the first precision that any backend can run."""
    causes = []
    for chosen in _precisions(bundle, precision):
        for name in ranking(bundle, chosen, root):
            try:
                backend = _open(bundle, name, chosen, threads, root, [methodcaller("check_for_auto"), admit])
            except BackendUnavailable as error:
                causes.append(f"\n  {name}, {chosen}: {error}")
                if isinstance(error, PassedOver):
                    warnings.warn(f"{name} is passed over: {error}", GraphkilnWarning, stacklevel=2)
            else:
                logging.getLogger("graphkiln").info("auto chose %s in %s for %s", name, chosen, bundle.path)
                return backend
    raise BackendUnavailable(f"no backend can run {bundle.path} here:{''.join(causes)}")
