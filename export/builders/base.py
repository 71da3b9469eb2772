"""The builder interface."""

from abc import ABC, abstractmethod
from pathlib import Path

from graphkiln.runtime.bundle import Bundle
from graphkiln.runtime.engines import EngineKey
from graphkiln.runtime.progress import Report


class Builder(ABC):
    key: EngineKey

    def __init__(self, backend: str, bundle: Bundle, precision: str) -> None:
        """Sets `key`, or raises BackendUnavailable if engines cannot be built here."""
        self.backend, self.bundle, self.precision = backend, bundle, precision

    @abstractmethod
    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        """Write all engines into `folder`, and return their layer counts if known. Caches go in `root`."""
