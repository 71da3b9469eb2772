"""Backends, one folder for each library, imported on demand."""

import logging
import os
import pkgutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from graphkiln.runtime import limits
from graphkiln.runtime.backends import gating
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cuda.presence import require_gpu
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning, InputError
from graphkiln.runtime.schema import require, unknown
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.engines import StaleEngines, built_engines, engine_root, find_engines

ALL = "all"


@dataclass(frozen=True)
class Entry:
    where: str  # The class, as module:name. One that starts with a dot is in this package.
    speed: float  # Against onnxruntime-cpu, as `auto` assumes it where `build` has measured none.
    gpu: bool = False
    builder: str = ""  # The class that makes its engines, if it needs any; with a dot, in export/builders.
    onnx: bool = False  # Whether it runs the ONNX files, and so is refused where they are.


@dataclass(frozen=True)
class NotRun:
    """Stands in a report where a backend's result would, had it been able to run."""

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
    """The backend, if it can run here."""
    if name in BACKENDS and BACKENDS[name].gpu:
        require_gpu()  # First, since it is the likeliest cause and needs no import.
    found = backend_class(name)
    found.check()
    return found


def checker(name: str, precision: str) -> str:
    """The backend whose verdict stands for this one's."""
    return gating.checker_of_files(precision) if name in BACKENDS and BACKENDS[name].onnx else name


def needs_a_verdict(name: str) -> bool:
    """Engines are checked as they are built, and a GPU owes nothing to the kind of CPU."""
    return name not in BACKENDS or not (BACKENDS[name].gpu or BACKENDS[name].builder)


def doubt(bundle: Bundle, name: str, precision: str) -> str | None:
    """Why the bundle's verdicts do not vouch for this backend here, if so."""
    if failure := gating.failure_here(bundle, name, precision):
        return f"{name} has failed in {precision} on this kind of CPU ({failure.reason})"
    checkers = {name, checker(name, precision)}
    if not needs_a_verdict(name) or any(gating.has_passed_here(bundle, each, precision) for each in checkers):
        return None
    return f"{name} has not passed in {precision} on this kind of CPU; run graphkiln verify {bundle.path}"


def open_backend(
    bundle: Bundle,
    name: str,
    precision: str | None,
    threads: int | None,
    engine_dir: str | os.PathLike[str] | None = None,
) -> Backend:
    """To serve from. It refuses what has failed on this kind of CPU, and warns of what has not passed."""
    backend = _open_chosen(bundle, name, precision, threads, engine_dir, serving=True)
    if why := doubt(bundle, backend.name, backend.precision):
        warnings.warn(why, GraphkilnWarning, stacklevel=3)
    return backend


def _open_chosen(
    bundle: Bundle,
    name: str,
    precision: str | None,
    threads: int | None,
    engine_dir: str | os.PathLike[str] | None,
    *,
    serving: bool,
) -> Backend:
    fine = threads is None or (isinstance(threads, int) and 1 <= threads <= limits.THREADS)
    require(fine, "threads", threads, f"1 to {limits.THREADS}")
    root = engine_root(bundle, engine_dir)
    if engine_dir is not None and not root.is_dir():
        raise InputError(f"the engine folder {root} does not exist; check the path, or build into it first")
    if name == "auto":
        return _open_fastest(bundle, precision, threads, root)
    try:
        chosen = bundle.choose_precision(precision)
        if serving:
            gating.require_not_failed_here(bundle, name, chosen)
        return _open(bundle, name, chosen, threads, root)
    except BackendUnavailable as error:
        raise BackendUnavailable(f"{name} cannot run: {error}") from None


def _open(bundle: Bundle, name: str, precision: str, threads: int | None, root: Path) -> Backend:
    chosen = ready_class(name)
    warning = chosen.check_precision(precision)
    gating.require_not_refused(bundle, checker(name, precision), precision)
    folder, built = None, None
    if BACKENDS[name].builder:
        folder, built = find_engines(bundle, chosen.engine_key(bundle, precision), root)
    backend = chosen(bundle, precision, threads, folder)
    if built:
        backend.route_by(built.seconds)
    if warning:
        warnings.warn(warning, GraphkilnWarning, stacklevel=2)
    return backend


def open_each(
    bundle: Bundle, name: str, precision: str | None, threads: int | None, engine_dir: str | os.PathLike[str] | None
) -> Iterator[Backend | NotRun]:
    """The named backend; or for "all", each backend in each precision, or the reason why it cannot run.

    They are to be checked, so one that has failed on this kind of CPU gets another try.
    """
    if name != ALL:
        yield _open_chosen(bundle, name, precision, threads, engine_dir, serving=False)
        return
    for chosen in _precisions(bundle, precision):
        for each in BACKENDS:
            try:
                yield _open_chosen(bundle, each, chosen, threads, engine_dir, serving=False)
            except BackendUnavailable as error:
                yield NotRun(each, chosen, str(error).removeprefix(f"{each} cannot run: "))


def _precisions(bundle: Bundle, precision: str | None) -> tuple[str, ...]:
    return (bundle.choose_precision(precision),) if precision else bundle.manifest.precisions


def _ranking(bundle: Bundle, precision: str, root: Path) -> list[str]:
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


def _open_fastest(bundle: Bundle, precision: str | None, threads: int | None, root: Path) -> Backend:
    """Of the backends that work here and have their engines; in the first precision that any can run.

    One that has not passed on this kind of CPU comes after all that have, and one that has failed is left out.
    """
    causes = []
    ranked = [(name, each) for each in _precisions(bundle, precision) for name in _ranking(bundle, each, root)]
    doubts = {choice: doubt(bundle, *choice) for choice in ranked}
    for name, chosen in sorted(ranked, key=lambda choice: bool(doubts[choice])):
        try:
            gating.require_not_failed_here(bundle, name, chosen)
            with ExitStack() as on_failure:
                backend = on_failure.enter_context(closing(_open(bundle, name, chosen, threads, root)))
                backend.check_for_auto()
                on_failure.pop_all()
        except BackendUnavailable as error:
            causes.append(f"\n  {name}, {chosen}: {error}")
            if isinstance(error, StaleEngines):
                warnings.warn(f"{name} is passed over: {error}", GraphkilnWarning, stacklevel=2)
        else:
            passed = {(each.backend, each.precision) for each in bundle.manifest.verdicts if each.passed}
            better = ranked[: ranked.index((name, chosen))] if not doubts[name, chosen] else []
            if why := next((doubts[each] for each in better if each in passed and doubts[each]), None):
                warnings.warn(f"auto takes {name} in {chosen}, since {why}", GraphkilnWarning, stacklevel=2)
            logging.getLogger("graphkiln").info("auto chose %s in %s for %s", name, chosen, bundle.path)
            return backend
    raise BackendUnavailable(f"no backend can run {bundle.path} here:{''.join(causes)}")
