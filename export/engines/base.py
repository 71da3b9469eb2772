"""The builder interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.engines import EngineKey


@dataclass(frozen=True)
class Trial:
    """One tile of one kernel, timed in whole runs of the network."""

    rows: str  # "few", as one small graph has, or "many".
    kernel: str
    tile: dict[str, int]
    microseconds: float | None  # None if it does not fit this GPU.
    kept: bool


@dataclass(frozen=True)
class Builder(ABC):
    bundle: Bundle
    key: EngineKey
    without_a_gpu: ClassVar[str] = ""  # Advice that ends the message, if there is a way.

    @classmethod
    def identify_elsewhere(cls, backend: str, arch: str | None) -> tuple[str, str] | None:
        """The library and the device, if the engines can be built where they cannot run."""
        if arch is not None:
            raise InputError(f"--arch is for native-cuda, not {backend}; leave it out")
        return None

    @classmethod
    def require_tuning(cls, backend: str) -> None:
        raise InputError(f"--tune is for native-cuda, not {backend}; leave it out")

    def tune(self, root: Path, report: Report) -> list[Trial]:
        """Time the choices on this GPU, and note the best in `root`, for this build and later ones."""
        raise NotImplementedError

    @abstractmethod
    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        """Write all engines into `folder`, and return each bucket's layers if known. Caches go in `root`."""
