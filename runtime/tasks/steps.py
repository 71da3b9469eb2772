"""A network as a list of steps: what the CPU kernels, the GPU kernels and the lean ONNX graph are all made from.

A step stands for its result, a matrix whose number of rows may depend on the item. The kernels check nothing, so
every width and every weight's shape is checked here.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.tasks.tensors import Tensors

Pooling = Literal["max", "sum", "mean"]


@dataclass(frozen=True, eq=False)
class Layer:
    weight: np.ndarray  # (outputs, inputs)
    bias: np.ndarray | None
    bulk: bool  # Whether a lower precision applies to it.


@dataclass(frozen=True, eq=False)
class Step:
    width: int


@dataclass(frozen=True, eq=False)
class Load(Step):
    """The item's next input."""


@dataclass(frozen=True, eq=False)
class Linear(Step):
    """The sum of each layer on its own input, and of the addends. That is one layer on the joined inputs."""

    inputs: tuple[Step, ...]
    layers: tuple[Layer, ...]
    addends: tuple[Step, ...] = ()
    relu: bool = False


# On a graph. A row is a pair of nodes, until it is pooled.


@dataclass(frozen=True, eq=False)
class Pairs(Step):
    """The table's channels; then, with coordinates, the distance d and exp(-min((p - k)^2, 30)) for each k below
    `radial`, where p = (log(d + 0.001) - low) * density."""

    channels: int
    radial: int
    low: float
    density: float

    @property
    def distances(self) -> bool:
        return self.width > self.channels


@dataclass(frozen=True, eq=False)
class Twin(Step):
    """Two layers with their ReLUs, each `width` wide. Both read x; or, if x is a Twin too, each its own half."""

    x: Step
    layers: tuple[Layer, Layer]


@dataclass(frozen=True, eq=False)
class Product(Step):
    """For each channel, the matrix product of the two halves."""

    x: Twin
    scale: float


@dataclass(frozen=True, eq=False)
class Standardise(Step):
    """Each channel to mean 0 and variance 1 over the graph's pairs."""

    x: Step
    epsilon: float
    relu: bool = False


@dataclass(frozen=True, eq=False)
class Pool(Step):
    """One row, from the pairs on the diagonal or from those off it; zeros if there are none. Sums are scaled."""

    x: Step
    how: Pooling
    scale: float
    diagonal: bool


# On a fixed factor graph.


@dataclass(frozen=True, eq=False)
class Edges(Step):
    """relu(a[from_a] + b[from_b])"""

    a: Step
    from_a: np.ndarray
    b: Step
    from_b: np.ndarray


@dataclass(frozen=True, eq=False)
class Reduce(Step):
    """The maximum or the scaled sum of each run of rows, and the addends."""

    x: Step
    how: Literal["max", "sum"]
    sizes: Any
    addends: tuple[Step, ...] = ()
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class LayerNorm(Step):
    x: Step
    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Network:
    """The last step is the answer, of `rows` rows."""

    steps: Sequence[Step]
    rows: int
    inputs: Callable[[Sequence[Tensors]], Sequence[Sequence[np.ndarray]]]  # Each encoded item's, for the CPU kernels.
    outputs: Callable[[Sequence[Tensors], np.ndarray], np.ndarray] = lambda items, answers: answers
    blocks: Sequence[Step] = ()


S = TypeVar("S", bound=Step)


class Steps(list[Step]):
    """A list in the making, which takes its weights from a checkpoint's by name."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._weights = weights
        self._layers: dict[str, Layer] = {}  # One that runs several times is still one.

    def add(self, step: S) -> S:
        self.append(step)
        return step

    def weight(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._weights or self._weights[name].shape != shape:
            raise InputError(f"it does not describe the weight {name}; export the bundle again")
        return self._weights[name]

    def layer(self, name: str, inputs: int, outputs: int, *, bulk: bool) -> Layer:
        bias = self.weight(f"{name}.bias", outputs) if f"{name}.bias" in self._weights else None
        return self._layers.setdefault(name, Layer(self.weight(f"{name}.weight", outputs, inputs), bias, bulk))


def split_at_pools(steps: Sequence[Step]) -> tuple[list[Step], list[Pool], list[Linear]]:
    """A graph's steps: those on pairs; the pools, in twos with the diagonal's first; and the head."""
    pools = [step for step in steps if isinstance(step, Pool)]
    body, head = steps[: steps.index(pools[-1])], steps[steps.index(pools[-1]) :]
    return [step for step in body if step not in pools], pools, [step for step in head if isinstance(step, Linear)]


def require_known(config: Any, known: Collection[str]) -> None:
    """Decline a network with any setting, other than the `known` ones, that is not at its default."""
    for field in dataclasses.fields(config):
        if field.name not in known and (value := getattr(config, field.name)) != field.default:
            raise BackendUnavailable(f"it has no kernels for a network with {field.name}={value}; use onnxruntime-cpu")
