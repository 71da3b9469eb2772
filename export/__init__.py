"""Turn checkpoints into bundles, and bundles into engines or packed files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphkiln.export.engines.building import build

if TYPE_CHECKING:
    from graphkiln.export.exporter import export
    from graphkiln.export.packed.packing import pack

__all__ = ["build", "export", "pack"]
_HOMES = {"export": "exporter", "pack": "packed.packing"}  # The first imports PyTorch.


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
