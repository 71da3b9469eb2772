"""Turn checkpoints into bundles, and bundles into engines. `build` needs no PyTorch for TensorRT."""

from typing import TYPE_CHECKING, Any

from graphkiln.export.engines.building import build

if TYPE_CHECKING:
    from graphkiln.export.exporter import export

__all__ = ["build", "export"]


def __getattr__(name: str) -> Any:
    if name != "export":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from graphkiln.export.exporter import export  # It imports PyTorch.

    return export
