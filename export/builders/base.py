"""The builder interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.bundle import Bundle
from graphkiln.runtime.engines import EngineKey
from graphkiln.runtime.progress import Report


@dataclass(frozen=True)
class Builder(ABC):
    bundle: Bundle
    key: EngineKey

    @abstractmethod
    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        """Write all engines into `folder`, and return their layer counts if known. Caches go in `root`."""
