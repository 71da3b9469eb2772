"""From a bundle to engines for this machine."""

import os
import warnings
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from graphkiln.export.engines.base import Builder, Trial
from graphkiln.export.engines.timing import time_backends, time_buckets
from graphkiln.runtime.backends import BACKENDS, NotRun, backend_class, checker, ready_class, resolve
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning, InputError
from graphkiln.runtime.parity.check import ParityReport, check_parity
from graphkiln.runtime.parity.serving import note_report
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.schema import unknown
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.runtime.store.engines import EngineKey, EnginesManifest, engine_root
from graphkiln.runtime.store.manifest import write_manifest


@dataclass(frozen=True)
class BuildReport:
    key: EngineKey
    folder: str
    engines: int
    layers: dict[str, int]
    speeds: dict[str, float]  # For this backend and those that need no build, relative to this one.
    parity: ParityReport | NotRun
    trials: tuple[Trial, ...]  # The timings that `tune` took.


def build(
    bundle: str | os.PathLike[str],
    backend: str,
    *,
    precision: str | None = None,
    engine_dir: str | os.PathLike[str] | None = None,
    arch: str | None = None,
    tune: bool = False,
    report: Report = silent,
) -> BuildReport:
    """Build a bundle's engines, and verify them if they can run here. Engines that fail are not kept.

    `arch`, such as "sm_90", lets native-cuda be built for a GPU that this machine does not have. `tune` times its
    tiles on this GPU first. The best are kept for later builds too.
    """
    if backend not in BACKENDS:
        raise unknown("backend to build for", backend, [name for name, entry in BACKENDS.items() if entry.builder])
    if not BACKENDS[backend].builder:
        raise InputError(f"{backend} runs the bundle as it is, and needs no build; use `graphkiln verify`")
    opened = open_bundle(bundle)
    precision = opened.choose_precision(precision)
    return build_opened(opened, backend, precision, engine_root(opened, engine_dir), arch, report, tune=tune)


def build_opened(
    bundle: Bundle, backend: str, precision: str, root: Path, arch: str | None, report: Report, *, tune: bool = False
) -> BuildReport:
    try:
        kind: type[Builder] = resolve(BACKENDS[backend].builder, "graphkiln.export.engines")
        bundle.require_not_refused(checker(backend, precision), precision)
        if tune:
            kind.require_tuning(backend)
        target, not_run = _target(kind, backend, precision, arch)
        key = EngineKey(backend, *target, precision, bundle.digest)
        if tune and not_run:
            raise BackendUnavailable(f"--tune needs the GPU itself, and {not_run.reason}")
        trials = tuple(kind(bundle, key).tune(root, report)) if tune else ()
        with publish(key.folder(root), force=True, folder=True) as folder:
            layers = kind(bundle, key).build(folder, root, report)
            engines = sum(file.suffix != ".json" for file in folder.iterdir())
            if not_run:
                write_manifest(folder, "engines", EnginesManifest(key, layers, {}, {}))
                return BuildReport(key, str(key.folder(root)), engines, layers, {}, not_run, trials)
            report("verifying", 0, 1)
            with closing(backend_class(backend)(bundle, precision, None, folder)) as built:
                parity = check_parity(built, bundle.cases()).require("so the engines were not kept")
                report("measuring", 0, 1)
                built.route_by(seconds := time_buckets(built))
                speeds = {} if built.emulated else time_backends(built)
            write_manifest(folder, "engines", EnginesManifest(key, layers, speeds, seconds))
            note_report(built, parity)
    except BackendUnavailable as error:
        error.args = (f"{backend} cannot build: {error}",)
        raise
    return BuildReport(key, str(key.folder(root)), engines, layers, speeds, parity, trials)


def _target(
    kind: type[Builder], backend: str, precision: str, arch: str | None
) -> tuple[tuple[str, str], NotRun | None]:
    """The library and the device to build for, and the reason if the engines cannot run here."""
    elsewhere = kind.identify_elsewhere(backend, arch)
    try:
        here = ready_class(backend).identify()
        if elsewhere not in (None, here):
            raise BackendUnavailable(f"this GPU is {here[1]}")
    except BackendUnavailable as error:
        if elsewhere is None:
            raise BackendUnavailable(f"{error}{kind.without_a_gpu}") from None
        return elsewhere, NotRun(backend, precision, str(error))
    if warning := backend_class(backend).check_precision(precision):
        warnings.warn(warning, GraphkilnWarning, stacklevel=2)
    return here, None
