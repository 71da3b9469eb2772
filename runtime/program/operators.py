"""The operators of a program. An operator object also stands for the value that it computes.

Each works out its type when it is made. The kernels check nothing, so `infer` must check every width, weight and index.
types.py explains rows and channels, and interpreter.py says what each operator computes.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, Self

import numpy as np

from graphkiln.runtime.program.functions import FUNCTIONS
from graphkiln.runtime.program.steps import derived, given
from graphkiln.runtime.program.types import Axes, Axis, Type, expect, is_fixed, rows_of

Pooling = Literal["max", "sum", "mean"]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    place: str = field(default="", kw_only=True)  # The submodule that it came from.
    type: Type = field(init=False)
    operands: tuple["Op", ...] = field(init=False)

    def __post_init__(self) -> None:
        entries = (entry for value in self.fields.values() for entry in (value if type(value) is tuple else [value]))
        object.__setattr__(self, "operands", tuple(entry for entry in entries if isinstance(entry, Op)))
        expect(not any(isinstance(x, Outputs) for x in self.operands), "it reads the end of the program")
        object.__setattr__(self, "type", self.infer())

    def infer(self) -> Type:
        raise NotImplementedError

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in field_names(type(self))}  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        """The name shown in listings and messages."""
        return type(self).__name__.lower()

    @property
    def axes(self) -> Axes:
        return self.type.axes

    @property
    def width(self) -> int:
        return self.type.width

    def by_itself(self, of: Callable[["Op"], np.ndarray], sizes: Mapping[str, int]) -> Any:
        """The value of an operator that the interpreter does not know. Only the exporter's operators define it."""
        return None

    def changed(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def reading(self, new: Callable[["Op"], "Op"], **fields: Any) -> Self:
        """The same operator on other operands, and with any `fields` that must change with them."""
        if not fields and all(new(x) is x for x in self.operands):
            return self

        def swapped(value: Any) -> Any:
            return (
                new(value) if isinstance(value, Op) else tuple(map(swapped, value)) if type(value) is tuple else value
            )

        return self.changed(**{name: swapped(value) for name, value in self.fields.items()} | fields)


@cache
def field_names(kind: type[Op]) -> tuple[str, ...]:
    return tuple(each.name for each in dataclasses.fields(kind) if each.init and each.name != "place")


def _reals(*operands: Op | None) -> None:
    expect(all(x is None or x.type.indexes is None for x in operands), "an index is read as a real")


def require_weights(array: np.ndarray, *shape: int) -> None:
    expect(array.dtype == np.float32 and array.shape == shape, f"weights of the shape {array.shape} stand for {shape}")


def _common_axes(operands: Iterable[Op]) -> Axes:
    """An operand with a single row serves all rows."""
    found = {x.axes for x in operands} - {()}
    expect(len(found) <= 1, "its operands have different rows")
    return found.pop() if found else ()


def _kept(x: Op, keep: tuple[int, ...]) -> Axes:
    expect(list(keep) == sorted(set(keep) & set(range(len(x.axes)))), "it keeps an axis that it lacks")
    return tuple(x.axes[k] for k in keep)


# Sources.


@dataclass(frozen=True, eq=False, repr=False)
class Input(Op):
    tensor: str
    declared: Type

    def infer(self) -> Type:
        return self.declared


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Op):
    values: np.ndarray  # (*axes, width)
    indexes: Axes | None = None

    def infer(self) -> Type:
        expect(self.values.ndim and self.values.size, "a constant is empty")
        if self.indexes is None:
            require_weights(self.values, *self.values.shape)
        else:
            expect(self.values.dtype == np.int32 and self.values.shape[-1] == 1, "an index is one whole number a row")
            inside = is_fixed(self.indexes) and 0 <= self.values.min() <= self.values.max() < rows_of(self.indexes)
            expect(inside, "an index is out of range")
        return Type(self.values.shape[:-1], self.values.shape[-1], self.indexes)


@dataclass(frozen=True, eq=False, repr=False)
class Diagonal(Op):
    """For each pair: (1, 0) on the diagonal, and (0, 1) off it."""

    axis: Axis

    def infer(self) -> Type:
        return Type((self.axis, self.axis), 2)


@dataclass(frozen=True, eq=False, repr=False)
class Position(Op):
    """Each row's number, from 0."""

    axis: Axis

    def infer(self) -> Type:
        return Type((self.axis,))


# On each row by itself.


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    """x times the weights, plus the bias and the addends; and then perhaps a ReLU."""

    x: Op
    weight: np.ndarray  # (outputs, inputs)
    bias: np.ndarray
    bulk: bool = False  # Whether this layer runs in the lower precision, if there is one.
    addends: tuple[Op, ...] = ()
    relu: bool = False
    by: Op | None = None  # If set, `weight` and `bias` are stacks, and this index chooses each row's layer.
    groups: int = 1  # So many layers side by side, each on its own share of x's channels.

    def infer(self) -> Type:
        _reals(self.x, *self.addends)
        expect(self.bias.ndim == 1 + bool(self.by), "its bias has the wrong shape")
        *stack, width = self.bias.shape
        expect(self.groups >= 1 and width % self.groups == self.x.width % self.groups == 0, "its groups are uneven")
        require_weights(self.bias, *stack, width)
        require_weights(self.weight, *stack, width, self.x.width // self.groups)
        expect(
            not self.by or (self.by.type, self.groups) == (Type(self.x.axes, 1, (*stack,)), 1), "it has no such stack"
        )
        expect(len(self.addends) <= 2, "it has over two addends")
        expect(all(y.width == width and y.axes in ((), self.x.axes) for y in self.addends), "an addend does not fit")
        return Type(self.x.axes, width)

    @property
    def whole_weight(self) -> np.ndarray:
        """The weights as one matrix, with a block for each group on its diagonal."""
        if self.groups == 1:
            return self.weight
        inputs, last = self.weight.shape[1], self.groups - 1
        parts = enumerate(np.vsplit(self.weight, self.groups))
        rows = (derived("pad", part, widths=[(0, 0), (k * inputs, (last - k) * inputs)]) for k, part in parts)
        return derived("join", *rows, axis=0)


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Op):
    """One of `FUNCTIONS`. An operand with one row serves all rows, and one with one channel all channels."""

    function: str
    xs: tuple[Op, ...]

    def infer(self) -> Type:
        _reals(*self.xs)
        expect(self.function in FUNCTIONS, f"there is no function {self.function!r}")
        expect(len(self.xs) == FUNCTIONS[self.function].arity, "it has the wrong number of operands")
        expect(len(widths := {x.width for x in self.xs} | {1}) <= 2, "its operands have different widths")
        return Type(_common_axes(self.xs), max(widths))

    @property
    def name(self) -> str:
        return self.function


@dataclass(frozen=True, eq=False, repr=False)
class LayerNorm(Op):
    x: Op
    weight: np.ndarray
    bias: np.ndarray
    epsilon: float

    def infer(self) -> Type:
        _reals(self.x)
        for array in (self.weight, self.bias):
            require_weights(array, self.x.width)
        return self.x.type


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Op):
    """Some of x's channels, in any order."""

    x: Op
    columns: np.ndarray

    def infer(self) -> Type:
        _reals(self.x)
        expect(self.columns.dtype == np.int32 and self.columns.ndim == 1 and len(self.columns), "it lists no channels")
        expect(0 <= self.columns.min() <= self.columns.max() < self.x.width, "a channel is out of range")
        return Type(self.x.axes, len(self.columns))

    @property
    def start(self) -> int | None:
        """The first channel, if the channels are consecutive."""
        return int(self.columns[0]) if (np.diff(self.columns) == 1).all() else None


@dataclass(frozen=True, eq=False, repr=False)
class Join(Op):
    """The operands' channels, concatenated."""

    xs: tuple[Op, ...]

    def infer(self) -> Type:
        _reals(*self.xs)
        expect(len({x.axes for x in self.xs}) == 1, "its operands have different rows")
        return Type(self.xs[0].axes, sum(x.width for x in self.xs))


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Op):
    """The channels are cut into `groups`, such as the heads of an attention. For each, the sum of a times b."""

    a: Op
    b: Op
    groups: int = 1

    def infer(self) -> Type:
        _reals(self.a)
        expect(self.a.type == self.b.type, "its operands differ")
        expect(self.groups >= 1 and self.a.width % self.groups == 0, "its groups are uneven")
        return Type(self.a.axes, self.groups)


@dataclass(frozen=True, eq=False, repr=False)
class Index(Op):
    """Turns whole numbers into an index along an axis. A number out of range is clamped.

    For an index into several axes, `within` is the index into the axes before this one.
    """

    x: Op
    along: Axis
    within: Op | None = None

    def infer(self) -> Type:
        _reals(self.x)
        before = self.within.type if self.within else Type(self.x.axes, 1, ())
        expect(self.x.width == 1 and before.axes == self.x.axes, "it has no number for each row")
        expect(before.indexes is not None, "a real is read as an index")
        return Type(self.x.axes, 1, Type((*(before.indexes or ()), self.along)).axes)


# From rows to other rows.


@dataclass(frozen=True, eq=False, repr=False)
class Spread(Op):
    """A transpose, a diagonal or a broadcast: x's k-th axis runs along the axis `follows[k]` of the result."""

    x: Op
    to: Axes
    follows: tuple[int, ...] = ()

    def infer(self) -> Type:
        expect(all(0 <= k < len(self.to) for k in self.follows), "it names an axis that it lacks")
        expect(tuple(self.to[k] for k in self.follows) == self.x.axes, "its axes are not its operand's")
        return dataclasses.replace(self.x.type, axes=self.to)

    @property
    def name(self) -> str:
        if len(set(self.follows)) < len(self.follows):
            return "on_diagonal"
        return "broadcast" if len(self.follows) < len(self.to) else "transpose"


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Op):
    """The same values in the same order. Only the channels and the last axes, of fixed length, are cut anew."""

    x: Op
    to: Type

    def infer(self) -> Type:
        _reals(self.x)
        expect(self.to.indexes is None and _cut(self.to) == _cut(self.x.type), "its operand has another size")
        return self.to


def _cut(kind: Type) -> tuple[Axes, int]:
    named = max((k + 1 for k, axis in enumerate(kind.axes) if isinstance(axis, str)), default=0)
    return kind.axes[:named], rows_of(kind.axes[named:]) * kind.width


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Op):
    x: Op
    index: Op

    def infer(self) -> Type:
        expect(self.index.type.indexes == self.x.axes, "its index is not one of its operand's rows")
        return dataclasses.replace(self.x.type, axes=self.index.axes)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Op):
    """For each row that `index` can name, the maximum or the sum of the rows of x that name it."""

    x: Op
    index: Op
    how: Literal["max", "sum"]
    empty: float = 0.0  # The maximum for a row that nothing names.

    def infer(self) -> Type:
        _reals(self.x)
        expect(self.index.type.indexes is not None and self.index.axes == self.x.axes, "it has no index for each row")
        return Type(self.index.type.indexes or (), self.x.width)

    @property
    def name(self) -> str:
        return f"scatter_{self.how}"


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Op):
    """The maximum, sum or mean over all axes but those to `keep`. Over no rows, the result is 0.

    `counts` says how many times each row counts. Each of its channels gives a result, and those are concatenated.
    A count must not be negative.
    """

    x: Op
    how: Pooling
    keep: tuple[int, ...] = ()
    counts: Op | None = None

    def infer(self) -> Type:
        _reals(self.x, self.counts)
        expect(not self.counts or self.counts.axes == self.x.axes, "it has no count for each row")
        return Type(_kept(self.x, self.keep), self.x.width * (self.counts.width if self.counts else 1))

    @property
    def name(self) -> str:
        return self.how


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Op):
    """Each channel's softmax, over all axes but those to `keep`."""

    x: Op
    keep: tuple[int, ...] = ()

    def infer(self) -> Type:
        _reals(self.x)
        _kept(self.x, self.keep)
        return self.x.type


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Op):
    """The sum of a times x, over all axes but those to `keep`. Each channel of a weighs an equal share of x's."""

    a: Op
    x: Op
    keep: tuple[int, ...] = ()

    def infer(self) -> Type:
        _reals(self.a, self.x)
        expect(self.a.axes == self.x.axes and self.x.width % self.a.width == 0, "its weights do not fit")
        return Type(_kept(self.x, self.keep), self.x.width)


@dataclass(frozen=True, eq=False, repr=False)
class Standardise(Op):
    """Scales each channel to mean 0 and variance 1 over all rows. `counts` says how many times each row counts."""

    x: Op
    epsilon: float
    counts: Op | None = None

    def infer(self) -> Type:
        _reals(self.x)
        expect(not self.counts or self.counts.type == Type(self.x.axes), "it has no count for each row")
        return self.x.type


@dataclass(frozen=True, eq=False, repr=False)
class Product(Op):
    """For each channel, the matrix product of two values on pairs; times the scale."""

    a: Op
    b: Op
    scale: float = 1.0

    def infer(self) -> Type:
        _reals(self.a)
        expect(self.a.type == self.b.type and self.a.axes == self.a.axes[:1] * 2 != (), "its operands are not on pairs")
        expect(math.isfinite(self.scale), "its scale is not finite")
        return self.a.type


@dataclass(frozen=True, eq=False, repr=False)
class Outputs(Op):
    """The end of a program that has several results. No operator may read it."""

    xs: tuple[Op, ...]

    def infer(self) -> Type:
        _reals(*self.xs)
        return Type(())


def over(x: Op, keep: Collection[int]) -> tuple[int, ...]:
    """The numbers of its axes that are not among those to `keep`."""
    return tuple(k for k in range(len(x.axes)) if k not in keep)


def size(axis: Axis, **more: Any) -> Op:
    """An operator that gives the axis's length, as a real."""
    return Reduce(Spread(constant(1), (axis,), **more), "sum", **more)


def constant(values: Any, **more: Any) -> Constant:
    """A real constant, from values of the shape (*axes, width) or from one number."""
    return Constant(given(np.atleast_1d(np.array(values, np.float32, order="C"))), **more)


def pick(x: Op, columns: Any, **more: Any) -> Pick:
    return Pick(x, np.array(columns, np.int32).ravel(), **more)


def apply(function: str, *xs: Op | float, **more: Any) -> Pointwise:
    return Pointwise(function, tuple(x if isinstance(x, Op) else constant(x) for x in xs), **more)
