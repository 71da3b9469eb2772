"""Turn checkpoints into bundles, and bundles into engines or packed files."""

from typing import TYPE_CHECKING, Any

from graphkiln.export.engines.building import build
from graphkiln.export.packed.packing import pack

if TYPE_CHECKING:
    from graphkiln.export.exporter import export

__all__ = ["build", "export", "pack"]


def __getattr__(name: str) -> Any:
    if name != "export":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from graphkiln.export.exporter import export  # It imports PyTorch.

    return export
