"""Where built engines live, and what makes one stale."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.bundle import Bundle

ENGINES = "engines"


@dataclass(frozen=True)
class EngineKey:
    """An engine is used only if all of these are as they were when it was built."""

    backend: str
    library: str  # Its version.
    device: str
    precision: str
    bundle: str  # Its digest.

    def folder(self, root: Path) -> Path:
        name = "-".join(dataclasses.astuple(dataclasses.replace(self, bundle=self.bundle[:12])))
        return root / re.sub(r"[^\w.+-]+", "_", name)


@dataclass(frozen=True)
class EnginesManifest:
    key: EngineKey
    layers: dict[str, int]  # For each bucket, the fused layers that the builder reported, if it does.


def engine_root(bundle: Bundle, engine_dir: Path | None) -> Path:
    return engine_dir or bundle.path / ENGINES
