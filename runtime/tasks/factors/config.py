"""The architectures of FGNN, and of the network that corrects max-product."""

from dataclasses import dataclass
from typing import Literal

from graphkiln.runtime.schema import require

Aggregate = Literal["max", "sum"]
MIXTURE = 4  # The matrices that Q(t) mixes, where edges have features.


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


@dataclass(frozen=True)
class NeuralMaxProductConfig:
    width: int = 24
    rounds: int = 32  # All with the same weights.
    value_weight: float = 4.0  # In the loss: of the answer's log value, against its agreement with the optimum.

    def __post_init__(self) -> None:
        for name in ("width", "rounds"):
            require(getattr(self, name) >= 1, name, getattr(self, name), "at least 1")
        require(self.value_weight >= 0, "value_weight", self.value_weight, "at least 0")
