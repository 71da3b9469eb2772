"""From a bundle to engines for this machine."""

import os
import pkgutil
import warnings
from contextlib import closing
from dataclasses import dataclass

from graphkiln.export.builders.base import Builder
from graphkiln.export.tuning import time_backends, time_buckets
from graphkiln.runtime.atomic import publish
from graphkiln.runtime.backends import BACKENDS, NotRun, backend_class, ready_class
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.engines import EngineKey, EnginesManifest, engine_root
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning, InputError
from graphkiln.runtime.manifest import write_manifest
from graphkiln.runtime.parity import ParityReport, check_parity
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.schema import unknown

BUILDERS = {
    "tensorrt": "tensorrt_builder:TensorRtBuilder",
    "tensorrt-rtx": "tensorrt_builder:TensorRtBuilder",
    "inductor-cpu": "inductor_builder:InductorBuilder",
    "inductor-cuda": "inductor_builder:InductorBuilder",
}


@dataclass(frozen=True)
class BuildReport:
    key: EngineKey
    folder: str
    engines: int
    layers: dict[str, int]
    speeds: dict[str, float]  # Of this backend and those that need no build, as multiples of this one's.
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
        raise InputError(f"{backend} runs the bundle as it is, and needs no build; use `graphkiln verify`")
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
        speeds: dict[str, float] = {}
        seconds: dict[str, float] = {}
        parity: ParityReport | NotRun | None = not_run
        if parity is None:
            with closing(runner(opened, precision, None, folder)) as built:
                parity = check_parity(built, opened.cases()).require("so the engines were not kept")
                report("measuring", 0, 1)
                built.route_by(seconds := time_buckets(built))
                speeds = time_backends(built)
        write_manifest(folder, "engines", EnginesManifest(key, layers, speeds, seconds))
    return BuildReport(key, str(key.folder(root)), engines, layers, speeds, parity)
