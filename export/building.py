"""From a bundle to engines for this machine."""

import os
import pkgutil
from dataclasses import dataclass

from graphkiln.export.builders.base import Builder
from graphkiln.runtime.atomic import publish
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.engines import EngineKey, EnginesManifest, engine_root
from graphkiln.runtime.manifest import write_manifest
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.schema import unknown

BUILDERS = {
    "tensorrt": "graphkiln.export.builders.tensorrt_builder:TensorRtBuilder",
    "tensorrt-rtx": "graphkiln.export.builders.tensorrt_builder:TensorRtBuilder",
}


@dataclass(frozen=True)
class BuildReport:
    key: EngineKey
    folder: str
    engines: int
    layers: dict[str, int]


def build(
    bundle: str | os.PathLike[str], backend: str, *, precision: str | None = None, report: Report = silent
) -> BuildReport:
    """Build an engine for each of the bundle's buckets."""
    if backend not in BUILDERS:
        raise unknown("backend to build for", backend, BUILDERS)
    opened = open_bundle(bundle)
    builder: Builder = pkgutil.resolve_name(BUILDERS[backend])(backend, opened, opened.choose_precision(precision))
    root = engine_root(opened, None)
    target = builder.key.folder(root)
    with publish(target, force=True, folder=True) as folder:
        layers = builder.build(folder, root, report)
        engines = len(list(folder.iterdir()))
        write_manifest(folder, "engines", EnginesManifest(builder.key, layers))
    return BuildReport(builder.key, str(target), engines, layers)
