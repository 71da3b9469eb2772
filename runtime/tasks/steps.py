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
    weight: np.ndarray  # (outputs, inputs). With a first axis before those, a stack: see `Linear.runs`.
    bias: np.ndarray | None
    bulk: bool  # Whether a lower precision applies to it.


@dataclass(frozen=True, eq=False)
class Step:
    width: int


@dataclass(frozen=True, eq=False)
class Load(Step):
    """The `values`; without them, the item's next input."""

    values: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Table(Load):
    """The same, of whole numbers. They say which rows another step reads."""


@dataclass(frozen=True, eq=False)
class Linear(Step):
    """The sum of each layer on its own input, and of the addends. That is one layer on the joined inputs."""

    inputs: tuple[Step, ...]
    layers: tuple[Layer, ...]
    addends: tuple[Step, ...] = ()
    relu: bool = False
    runs: Table | None = None  # The rows from runs[k] up to runs[k + 1] take the k-th of a stack of layers.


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
    """One row, from the pairs on the diagonal or from those off it; zeros if there are none. Sums are scaled.

    Or one for `each_node` i, from the pairs (i, j) alone.
    """

    x: Step
    how: Pooling
    scale: float
    diagonal: bool
    each_node: bool = False


@dataclass(frozen=True, eq=False)
class Spread(Step):
    """Row i n + j is the pair (i, j); or `transposed`, the pair (j, i)."""

    x: Step
    transposed: bool


# On a factor graph. A row is a variable, a factor or an edge.


@dataclass(frozen=True, eq=False)
class Edges(Step):
    """a[i] + b[j] for each row (i, j) of `ends`."""

    a: Step
    b: Step
    ends: Table
    relu: bool = True


@dataclass(frozen=True, eq=False)
class Outer(Step):
    """Each row of x times each number in that row of `shares`, side by side."""

    shares: Step
    x: Step


@dataclass(frozen=True, eq=False)
class Stack(Step):
    """The rows of a, and then those of b."""

    a: Step
    b: Step


@dataclass(frozen=True, eq=False)
class Reduce(Step):
    """The maximum or the scaled sum of each group of rows, or 0 for an empty one; and the addends.

    Group k is the rows that `groups` lists from its entry groups[k] up to its entry groups[k + 1].
    """

    x: Step
    how: Literal["max", "sum"]
    groups: Table
    addends: tuple[Step, ...] = ()
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class LayerNorm(Step):
    x: Step
    weight: np.ndarray
    bias: np.ndarray


# On a join graph. A row is a state of an edge that lies on a cycle. The messages are kept from step to step.


@dataclass(frozen=True, eq=False)
class Join(Step):
    """The start of max-product, from the item's next `inputs` inputs. It has no rows."""

    inputs: int


@dataclass(frozen=True, eq=False)
class Propagate(Step):
    """A round of max-product, and what the network reads of it. A joint on a cycle keeps a share of its message."""

    kept: float


@dataclass(frozen=True, eq=False)
class Correct(Step):
    """The end of that round, with the network's output x. It has no rows."""

    x: Step


@dataclass(frozen=True, eq=False)
class Beliefs(Step):
    """A row for each state of each variable: its belief, and the mean of the first notes that it got."""


@dataclass(frozen=True)
class Network:
    """The last step is the answer. `rows` counts its rows, or does so from an item's inputs.

    `outputs` gets a row for each item: its answer, and after that anything.
    """

    steps: Sequence[Step]
    rows: int | Callable[[Sequence[np.ndarray]], int]
    inputs: Callable[[Sequence[Tensors]], Sequence[Sequence[np.ndarray]]]  # Each encoded item's, for the CPU kernels.
    outputs: Callable[[Sequence[Tensors], np.ndarray], Any] = lambda items, answers: answers
    blocks: Sequence[Step] = ()

    @property
    def pools_a_graph(self) -> bool:
        """Whether it is a PPGN with one answer for the whole graph."""
        return isinstance(self.steps[0], Pairs) and self.rows == 1


S = TypeVar("S", bound=Step)


class Steps(list[Step]):
    """A list in the making, which takes its weights from a checkpoint's by name."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._weights = weights
        self._layers: dict[str, Layer] = {}

    def add(self, step: S) -> S:
        self.append(step)
        return step

    def weight(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._weights or self._weights[name].shape != shape:
            raise InputError(f"it does not describe the weight {name}; export the bundle again")
        return self._weights[name]

    def outputs_of(self, name: str) -> int:
        """Of a layer whose width no setting gives."""
        return len(np.atleast_1d(self._weights.get(f"{name}.weight", ())))

    def layer(self, name: str, inputs: int, outputs: int, *, bulk: bool) -> Layer:
        bias = self.weight(f"{name}.bias", outputs) if f"{name}.bias" in self._weights else None
        return self.once(name, Layer(self.weight(f"{name}.weight", outputs, inputs), bias, bulk))

    def once(self, name: str, layer: Layer) -> Layer:
        """One that runs several times is still one."""
        return self._layers.setdefault(name, layer)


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
