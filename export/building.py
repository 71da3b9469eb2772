"""From a bundle to engines for this machine."""

import os
import pkgutil
import time
import warnings
from dataclasses import dataclass

from graphkiln.export.builders.base import Builder
from graphkiln.runtime.atomic import publish
from graphkiln.runtime.backends import BACKENDS, REFERENCE, backend_class, ready_class
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.engines import EngineKey, EnginesManifest, engine_root
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning, InputError
from graphkiln.runtime.golden import Case
from graphkiln.runtime.manifest import write_manifest
from graphkiln.runtime.model import Model
from graphkiln.runtime.parity import NotRun, ParityReport, check_parity
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.schema import unknown

BUILDERS = {
    "tensorrt": "tensorrt_builder:TensorRtBuilder",
    "tensorrt-rtx": "tensorrt_builder:TensorRtBuilder",
    "inductor-cpu": "inductor_builder:InductorBuilder",
    "inductor-cuda": "inductor_builder:InductorBuilder",
}
_TIMED_CASES = 32


@dataclass(frozen=True)
class BuildReport:
    key: EngineKey
    folder: str
    engines: int
    layers: dict[str, int]
    speed: float | None  # As a multiple of onnxruntime-cpu's, if both ran.
    parity: ParityReport | NotRun


def build(
    bundle: str | os.PathLike[str],
    backend: str,
    *,
    precision: str | None = None,
    engine_dir: str | os.PathLike[str] | None = None,
    report: Report = silent,
) -> BuildReport:
    """Build a bundle's engines, and verify them if they can run here. Engines that fail are not kept."""
    if backend in BACKENDS and backend not in BUILDERS:
        raise InputError(f"{backend} runs the ONNX files as they are, and needs no build; use `graphkiln verify`")
    if backend not in BUILDERS:
        raise unknown("backend to build for", backend, BUILDERS)
    opened = open_bundle(bundle)
    precision, root = opened.choose_precision(precision), engine_root(opened, engine_dir)
    try:
        runner, not_run = ready_class(backend), None
    except BackendUnavailable as error:
        if backend != "tensorrt-rtx":  # The only one that builds where it cannot run.
            raise BackendUnavailable(f"{backend} cannot build: {error}") from None
        runner, not_run = backend_class(backend), NotRun(backend, precision, str(error))
    if not not_run and (caveat := runner.caveat(precision)):
        warnings.warn(caveat, GraphkilnWarning, stacklevel=2)

    key = runner.engine_key(opened, precision)
    builder: Builder = pkgutil.resolve_name(f"graphkiln.export.builders.{BUILDERS[backend]}")(opened, key)
    with publish(key.folder(root), force=True, folder=True) as folder:
        layers = builder.build(folder, root, report)
        engines = len(list(folder.iterdir()))
        report("verifying", 0, 1)
        parity, speed = (not_run, None) if not_run else _try_out(runner(opened, precision, None, folder))
        write_manifest(folder, "engines", EnginesManifest(key, layers, speed))
    return BuildReport(key, str(key.folder(root)), engines, layers, speed, parity)


def _try_out(backend: Backend) -> tuple[ParityReport, float | None]:
    """Parity, and the speed against ONNX Runtime on the CPU, by which `auto` chooses."""
    bundle, cases = backend.bundle, backend.bundle.cases()
    with Model(backend) as model:
        parity = check_parity(backend, cases).require("so the engines were not kept")
        reference = backend_class(REFERENCE)
        try:
            reference.caveat(backend.precision)
        except BackendUnavailable:
            return parity, None
        with Model(reference(bundle, backend.precision, None)) as other:
            return parity, _seconds(other, cases[:_TIMED_CASES]) / _seconds(model, cases[:_TIMED_CASES])


def _seconds(model: Model, cases: list[Case]) -> float:
    """The best of three passes, one item a call; the first also opens the buckets."""
    passes = []
    for _ in range(3):
        started = time.perf_counter()
        for case in cases:
            model.predict([case.item])
        passes.append(time.perf_counter() - started)
    return min(passes)
