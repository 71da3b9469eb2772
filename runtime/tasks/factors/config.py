"""FGNN's architecture."""

from dataclasses import dataclass
from typing import Literal

from graphkiln.runtime.schema import require

Aggregate = Literal["max", "sum"]


@dataclass(frozen=True)
class FGNNConfig:
    """The architecture of an `FGNN`. Each field is the `model` setting of that name in docs/training.md."""

    width: int = 32
    layers: int = 8  # Each with weights of its own.
    repeats: int = 1  # How often the stack runs, with the same weights.
    depth: int = 1  # The layers in M.
    aggregate: Aggregate = "max"  # At a variable. "sum" departs from the paper, towards belief propagation.
    node_mlp: bool = False  # A residual MLP on each node after its messages.
    reinject: bool = False  # Add each node's input features again in every layer.
    simultaneous: bool = False  # Variables read the factors' features from before the layer (section 3.1).
    pairwise: bool = False  # The paper's MPNN baseline in place of Algorithm 1.

    @property
    def rounds(self) -> int:
        return self.layers * self.repeats

    def __post_init__(self) -> None:
        for name in ("width", "layers", "repeats", "depth"):
            require(getattr(self, name) >= 1, name, getattr(self, name), "at least 1")
