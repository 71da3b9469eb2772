"""Where built engines live, and what makes one stale."""

import dataclasses
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.errors import BackendUnavailable, InputError, PassedOver
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.manifest import NAME, read_manifest

ENGINES = "engines"


class CannotBuild(BackendUnavailable):
    """A tool that only the build needs is missing."""


@dataclass(frozen=True)
class EngineKey:
    """An engine is used only if all of these are as they were when it was built."""

    backend: str
    library: str  # The library's version.
    device: str
    precision: str
    bundle: str  # The bundle's digest.

    def folder(self, root: Path) -> Path:
        name = "-".join(dataclasses.astuple(dataclasses.replace(self, bundle=self.bundle[:12])))
        return root / re.sub(r"[^\w.+-]+", "_", name)


@dataclass(frozen=True)
class EnginesManifest:
    key: EngineKey
    layers: dict[str, int]  # For each bucket, the fused layers that the builder reported, if it does.
    # `build` measures the next two, if it can run the engines.
    speeds: dict[str, float]  # The speed of each backend that needs no build, and of this one, relative to this one.
    seconds: dict[str, float]  # The time of one run of each bucket.


def engine_root(bundle: Bundle, engine_dir: str | os.PathLike[str] | None) -> Path:
    return bundle.path / ENGINES if engine_dir is None else Path(engine_dir).resolve()


def built_engines(root: Path) -> list[EnginesManifest]:
    """What has been built, without the cost of checking its files."""
    found = []
    for file in sorted(root.glob(f"[!.]*/{NAME}")):
        with suppress(InputError):
            found.append(read_manifest(file.parent, "engines", EnginesManifest, check=False)[0])
    return found


def find_engines(bundle: Bundle, key: EngineKey, root: Path) -> tuple[Path, EnginesManifest]:
    """The folder of the engines that have exactly this key, with every file checked."""
    folder = key.folder(root)
    if folder.exists() and (manifest := read_manifest(folder, "engines", EnginesManifest)[0]).key == key:
        return folder, manifest
    for other in (built.key for built in built_engines(root)):
        if (other.backend, other.precision) == (key.backend, key.precision):
            changes = [
                f"{name} {getattr(other, name)[:24]}, not {value[:24]}"
                for name, value in dataclasses.asdict(key).items()
                if getattr(other, name) != value
            ]
            remedy = _remedy(bundle, key.backend, key.precision, root)
            raise PassedOver(f"its engines are stale: they were built for {'; '.join(changes)}; {remedy}")
    raise no_engines(bundle, key.backend, key.precision, root)


def no_engines(bundle: Bundle, backend: str, precision: str, root: Path) -> BackendUnavailable:
    return BackendUnavailable(f"it has no {precision} engines in {root}; {_remedy(bundle, backend, precision, root)}")


def _remedy(bundle: Bundle, backend: str, precision: str, root: Path) -> str:
    elsewhere = "" if root == engine_root(bundle, None) else f" --engine-dir {root}"
    return f"run `graphkiln build {bundle.path} --backend {backend} --precision {precision}{elsewhere}`"
