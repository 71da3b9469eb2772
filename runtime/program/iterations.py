"""Two iterations that are each one operator. Their PyTorch modules say what they compute.

Their weights are in the order of `WEIGHTS`, which names them as the module does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from graphkiln.runtime.program.operators import Input, Op, require_weights
from graphkiln.runtime.program.types import Type, expect

NOTES = 4  # The numbers that go with each message of max-product, for the network's own use.
_MOST_ROUNDS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Iteration(Op):
    INPUTS: ClassVar[tuple[str, ...]]
    WEIGHTS: ClassVar[dict[str, tuple[str | int, ...]]]  # Each weight's shape. A name is one size throughout.
    inputs: tuple[Op, ...]
    weights: tuple[np.ndarray, ...]
    rounds: int

    @classmethod
    def of(cls, inputs: Mapping[str, Op], weights: Mapping[str, np.ndarray], rounds: int) -> Self:
        expect(weights.keys() == cls.WEIGHTS.keys(), f"its weights are not {', '.join(cls.WEIGHTS)}")
        return cls(tuple(inputs[name] for name in cls.INPUTS), tuple(weights[name] for name in cls.WEIGHTS), rounds)

    def weight(self, name: str) -> np.ndarray:
        return self.weights[list(self.WEIGHTS).index(name)]

    def _sizes(self) -> dict[str, int]:
        expect([isinstance(x, Input) and x.tensor for x in self.inputs] == [*self.INPUTS], "it reads other inputs")
        expect(1 <= self.rounds <= _MOST_ROUNDS and len(self.weights) == len(self.WEIGHTS), "it is incomplete")
        sizes: dict[str, int] = {}
        for array, shape in zip(self.weights, self.WEIGHTS.values(), strict=True):
            expect(array.ndim == len(shape) and array.size, "a weight has the wrong shape")
            own = zip(shape, array.shape, strict=True)
            require_weights(array, *(sizes.setdefault(x, size) if isinstance(x, str) else x for x, size in own))
        return sizes


def _layer(name: str, inputs: str | int, outputs: str | int) -> dict[str, tuple[str | int, ...]]:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


@dataclass(frozen=True, eq=False, repr=False)
class Decode(Iteration):
    """`SumProductDecoder`, on the bundle's code: a word's posterior LLRs. It stops when the checks hold."""

    INPUTS: ClassVar = "llr", "messages", "only"
    WEIGHTS: ClassVar = {
        **_layer("channel.read_bit", 2, "width"),
        **_layer("channel.read_word.0", "width and facts", "width"),
        **_layer("channel.read_word.1", "width", "width"),
        "channel.mix.weight": ("width", "width"),
        **_layer("channel.gain", "width", 1),
        **_layer("correction.0", 6, "units"),
        **_layer("correction.1", "units", 2),
    }

    def infer(self) -> Type:
        sizes = self._sizes()
        expect(sizes["width and facts"] == sizes["width"] + 4, "a weight has the wrong shape")
        return self.inputs[0].type


@dataclass(frozen=True, eq=False, repr=False)
class MaxProduct(Iteration):
    """`NeuralMaxProduct`: each variable's scores for its states. The inputs are those of kernels/max_product.h."""

    INPUTS: ClassVar = (
        *("rows", "unary", "allowed", "tables", "joint_on_cycle"),
        *("edge_variable", "edge_entries", "entry_edges", "joint_entries", "entry_joints", "row_features"),
    )
    WEIGHTS: ClassVar = {
        "clock": ("width",),
        "joint_damping": (),
        **_layer("context", 4, "width"),
        "read.weight": ("width", 6 + 3 * NOTES),
        **_layer("mlp.0", "width", "width"),
        **_layer("mlp.1", "width", 3 + NOTES),
    }

    def infer(self) -> Type:
        self._sizes()
        return self.inputs[1].type
