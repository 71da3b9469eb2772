"""Which backends work on this machine, and why the others do not."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from graphkiln.runtime.backends import BACKENDS, backend_class, ready_class
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import cpu_name
from graphkiln.runtime.backends.cuda.presence import is_stand_in
from graphkiln.runtime.backends.native.cpu.variants import variants
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.extensions import why_missing
from graphkiln.runtime.items.graph import HOST
from graphkiln.runtime.parity.audit import installed
from graphkiln.runtime.store.bundle import PRECISIONS

_PACKAGES = (
    "graphkiln",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "torch",
    "tensorrt",
    "tensorrt-rtx",
    "cuda-bindings",
    "triton",
)


@dataclass(frozen=True)
class BackendState:
    name: str
    ready: bool
    library: str | None = None
    device: str | None = None
    problem: str | None = None  # The cause and the remedy.
    precisions: dict[str, str | None] = field(default_factory=dict)  # What is wrong with each, if anything.


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    backends: tuple[BackendState, ...]
    warnings: tuple[str, ...]


def versions() -> dict[str, str]:
    return {"cpu": cpu_name()} | installed(_PACKAGES)


def diagnose(names: Collection[str] = BACKENDS) -> Diagnosis:
    found, warnings = versions(), list[str]()
    if {"onnxruntime", "onnxruntime-gpu"} <= set(found):
        from graphkiln.runtime.backends.onnxruntime.cuda import package_problem

        both = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other; keep only onnxruntime-gpu"
        warnings.append(package_problem() or both)
    if HOST is None:
        warnings.append(f"graphs are encoded by NumPy, which is slower than C++; {why_missing('tasks/graphs/_host')}")
    with suppress(BackendUnavailable):  # The backend's own state says why.
        if not (fastest := variants()[0]).compiled:
            warnings.append(f"native-cpu lacks its {fastest.name} kernels; {why_missing('_library')}")
    if any(BACKENDS[name].gpu for name in names) and is_stand_in():
        warnings.append("the GPU's driver is the stand-in, which only simulates one; check LD_LIBRARY_PATH")
    return Diagnosis(found, tuple(map(_state, names)), tuple(warnings))


def _state(name: str) -> BackendState:
    try:
        backend = ready_class(name)
    except BackendUnavailable as error:
        return BackendState(name, False, problem=". Also, ".join(dict.fromkeys([str(error), *_other_problem(name)])))
    return BackendState(
        name, True, *backend.identify(), precisions={p: _precision_note(backend, p) for p in PRECISIONS}
    )


def _other_problem(name: str) -> list[str]:
    """What the backend would still lack if this machine had a GPU."""
    try:
        backend_class(name).identify()
    except BackendUnavailable as error:
        return [str(error)]
    return []


def _precision_note(backend: type[Backend], precision: str) -> str | None:
    try:
        return backend.check_precision(precision)
    except BackendUnavailable as error:
        return f"cannot run: {error}"
