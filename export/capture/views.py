"""A view describes how one of the module's tensors is laid out in a value of the program.

Reshapes, transposes and slices only change the view. An operator is added only when something needs the value in
another layout. So the module's own layout leaves no trace in the program.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations, pairwise
from operator import mul
from typing import Any, TypeAlias

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.steps import derived
from graphkiln.runtime.program.types import Axes, Axis, Type, expect, is_fixed, rows_of
from graphkiln.runtime.tasks.modules.leaves import Leaf

Sizes: TypeAlias = Mapping[str, int]  # The recorded item's sizes. They are primes, so any shape reveals them.


@dataclass(frozen=True, eq=False)
class Part:
    """A factor of one dimension of a tensor. With neither `row` nor `step`, the tensor is the same all along it."""

    axis: Axis
    size: int
    row: int | None = None  # The part's position among the value's named axes, if it is one of them.
    step: int = 0  # Otherwise its stride in the value's axes of fixed length, followed by the channels.

    @property
    def named(self) -> bool:
        return isinstance(self.axis, str)

    @property
    def stored(self) -> bool:
        return self.row is not None or self.step != 0


Dim: TypeAlias = tuple[Part, ...]


def fixed(size: int, step: int = 0) -> Dim:
    return (Part(size, size, step=step),) if size != 1 else ()


def size_of(parts: Iterable[Part]) -> int:
    return math.prod(part.size for part in parts)


@dataclass(frozen=True)
class View:
    op: o.Op
    dims: tuple[Dim, ...]
    offset: int = 0

    @property
    def parts(self) -> list[Part]:
        return [part for dim in self.dims for part in dim]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.dims))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def with_dim(self, k: int, *new: Dim) -> "View":
        """The view with dimension k replaced by `new`."""
        return self.with_dims([*self.dims[:k], *new, *self.dims[k + 1 :]])

    def with_the_next(self, k: int) -> "View":
        """The view with dimensions k and k + 1 merged."""
        return self.with_dims([*self.dims[:k], self.dims[k] + self.dims[k + 1], *self.dims[k + 2 :]])

    def as_leaf(self, name: str, dtype: str) -> tuple[o.Op, Leaf]:
        rows, channels = ([part for part in self.parts if part.named == side] for side in (True, False))
        dims = tuple(tuple(part.axis for part in _of_any_layout(dim)) or (1,) for dim in self.dims)
        return self.laid_out(rows, channels), Leaf(name, dtype, dims)

    def with_dims(self, dims: Iterable[Dim]) -> "View":
        return replace(self, dims=tuple(dims))

    def is_row(self, part: Part) -> bool:
        return part.named or part.step >= self.op.width

    def split(self, rows: Iterable[Part] = (), channels: Iterable[Part] = ()) -> tuple[list[Part], list[Part]]:
        """Sort all parts into rows and channels, each in stored order. The arguments force a part to their side."""
        side = dict.fromkeys(rows, True) | dict.fromkeys(channels, False)
        parts = self.parts
        if all(part.stored for part in parts if part.named):
            parts.sort(key=lambda part: -1 if part.row is None else part.row)
        parts.sort(key=lambda part: -math.inf if part.named else -part.step)
        return [p for p in parts if side.get(p, self.is_row(p))], [p for p in parts if not side.get(p, self.is_row(p))]

    def laid_out(self, rows: Sequence[Part], channels: Sequence[Part]) -> o.Op:
        """As a value with these axes and channels. The named axes come first."""
        expect(not any(part.named for part in channels), "a size of the item as channels")
        named = [part for part in rows if part.named]
        rest = [part for part in rows if not part.named and part.stored]
        places = np.array(self.offset)
        for part in (*rest, *channels):
            places = places[..., None] + part.step * np.arange(part.size)
        x = _rearranged(self.op, tuple(part.size for part in rest), places.reshape(size_of(rest), -1))
        own = sorted((part for part in named if part.stored), key=lambda part: part.row or 0)
        return o.Spread(x, tuple(part.axis for part in rows), tuple(map(rows.index, (*own, *rest)))[: len(x.axes)])

    def again(self, rows: Iterable[Part] = (), channels: Iterable[Part] = ()) -> "View":
        """The same tensor, in a value of its own."""
        sides = self.split(rows, channels)
        return placed(self.laid_out(*sides), self.dims, *sides)

    def merged(self, dim: int) -> "View":
        """With that dimension as one part of fixed length."""
        expect(not any(part.named for part in self.dims[dim]), "a part of one of the item's sizes")
        view, dims = self, list(self.dims)
        if len(_joined(dims[dim])) > 1:
            rows, channels = self.split(channels=dims[dim])
            channels = [*dims[dim], *(part for part in channels if part not in dims[dim])]
            dims = list((view := placed(self.laid_out(rows, channels), dims, rows, channels)).dims)
        dims[dim] = _joined(dims[dim])
        return view.with_dims(dims)

    def reshaped(self, shape: Sequence[int]) -> "View":
        for parts in (self.parts, _joined(self.parts)):
            if (dims := _regrouped(parts, shape)) is not None:
                return self.with_dims(dims)
        rows = [part for part in self.parts if part.named]
        channels = [part for part in self.parts if not part.named]
        view = placed(self.laid_out(rows, channels), self.dims, rows, channels)
        expect((dims := _regrouped(_joined(view.parts), shape)) is not None, "a reshape across one of the item's sizes")
        return view.with_dims(dims or ())


def placed(op: o.Op, dims: Iterable[Dim], rows: Sequence[Part], channels: Sequence[Part]) -> View:
    """A view of `op`, which stores the parts `rows` and `channels`. Any other part of `dims` is broadcast."""
    new, step = {part: replace(part, row=k, step=0) for k, part in enumerate(rows) if part.named}, 1
    for part in reversed([part for part in (*rows, *channels) if not part.named]):
        new[part], step = replace(part, row=None, step=step), step * part.size
    return View(op, tuple(tuple(new.get(part, part) for part in dim) for dim in dims))


def whole(op: o.Op, shape: Axes, sizes: Sizes) -> View:
    """An item's tensor of that shape, after a batch of one."""
    dims = [(Part(axis, sizes[axis]),) if isinstance(axis, str) else fixed(axis) for axis in (1, *shape)]
    return placed(op, dims, [part for dim in dims for part in dim], ())


def of_leaf(op: o.Op, leaf: Leaf, sizes: Sizes) -> View:
    dims = [tuple(Part(axis, rows_of((axis,), sizes)) for axis in dim if axis != 1) for dim in leaf.dims]
    return placed(op, dims, [part for dim in dims for part in dim], ())


def positions(part: Part) -> View:
    """The numbers 0, 1, 2 and so on, along a dimension like `part`."""
    own = replace(part)
    return placed(o.Position(part.axis), [(own,)], [own], ())


def parts_of(size: int, sizes: Sizes) -> Dim:
    """Split a dimension of unknown origin into parts, by its length alone."""
    parts = []
    for axis, prime in sizes.items():
        while size and not size % prime:
            parts.append(Part(axis, prime))
            size //= prime
    return *parts, *fixed(size)


def of_constant(array: np.ndarray, sizes: Sizes) -> View:
    """The view of a constant. Along the item's sizes it may depend only on which positions are equal or larger."""
    dims = [parts_of(size, sizes) for size in array.shape]
    parts = [part for dim in dims for part in dim]
    array, varying = array.reshape([part.size for part in parts]), list[Part]()
    for part in parts:
        if (array == (first := array[(slice(None),) * len(varying) + (slice(1),)])).all():
            array = first.squeeze(len(varying))
        else:
            varying.append(part)
    rows, channels = [part for part in varying if part.named], [part for part in varying if not part.named]
    array = array.transpose([varying.index(part) for part in (*rows, *channels)])
    array = derived("round", array, to="float32").reshape(size_of(rows), -1)
    axes, numbers = tuple(part.axis for part in rows), np.indices([part.size for part in rows])

    def chosen(among: np.ndarray, tests: list[tuple[int, int, bool]]) -> o.Op:
        if not rows:  # It may be a weight, so it keeps the steps that made it.
            return o.Constant(array[0].copy())
        if np.array_equal(array[among][1:], array[among][:-1], equal_nan=True):
            return o.constant(array[among][0])
        expect(tests, "a constant that depends on a node's number")
        (i, j, equal), *rest = tests
        holds = (np.equal if equal else np.greater)(numbers[i], numbers[j]).ravel()
        sides = [chosen(side, rest) for side in (among & holds, among & ~holds) if side.any()]
        test: o.Op = o.apply("greater", *(o.Spread(o.Position(axes[k]), axes, (k,)) for k in (i, j)))
        test = o.Spread(o.pick(o.Diagonal(axes[i]), [0]), axes, (i, j)) if equal else test
        return o.apply("where", test, *sides) if len(sides) > 1 else sides[0]

    pairs = [(i, j) for i, j in combinations(range(len(axes)), 2) if axes[i] == axes[j]]
    op = chosen(np.ones(len(array), bool), [(*pair, equal) for equal in (True, False) for pair in pairs])
    new = dict(zip(varying, placed(op, [tuple(varying)], rows, channels).parts, strict=True))
    return View(op, tuple(tuple(new.get(part, part) for part in dim) for dim in dims))


def aligned(views: Sequence[View], skip: Iterable[int] = ()) -> list[View]:
    """Broadcast the views to one shape, and cut them into the same parts. The dimensions in `skip` are left alone."""
    rank = max(len(view.dims) for view in views)
    views = [view.with_dims([()] * (rank - len(view.dims)) + list(view.dims)) for view in views]
    for k in set(range(rank)) - {k % rank for k in skip}:
        if (dims := _cut_alike([view.dims[k] for view in views])) is None:
            views = [view.merged(k) for view in views]
            dims = _cut_alike([view.dims[k] for view in views]) or []
        views = [x.with_dims((*x.dims[:k], dim, *x.dims[k + 1 :])) for x, dim in zip(views, dims, strict=True)]
    return views


def _cut_alike(dims: Sequence[Dim]) -> list[Dim] | None:
    telling = [dim for dim in dims if any(part.stored for part in dim)] or [max(dims, key=size_of)]
    cuts = sorted({1}.union(*(accumulate((part.size for part in dim), mul) for dim in telling)))
    shape = [after // before for before, after in pairwise(cuts)]
    found = [_regrouped(dim, shape) if math.prod(shape) == cuts[-1] else None for dim in telling]
    cut = {
        dim: tuple(part for each in own for part in each)
        for dim, own in zip(telling, found, strict=True)
        if own is not None
    }
    if None in found or len({tuple(part.axis for part in dim) for dim in cut.values()}) > 1:
        return None
    return [cut.get(dim) or tuple(Part(part.axis, part.size) for part in cut[telling[0]]) for dim in dims]


def _joined(parts: Iterable[Part]) -> Dim:
    """Neighbours of fixed length become one, if they lie one after the other."""
    found: list[Part] = []
    for part in parts:
        if found and not (part.named or found[-1].named) and found[-1].step == part.step * part.size:
            part = fixed(found.pop().size * part.size, part.step)[0]
        found.append(part)
    return tuple(found)


def _of_any_layout(dim: Dim) -> Dim:
    return _joined(Part(part.axis, part.size) for part in dim)


def _regrouped(parts: Sequence[Part], shape: Sequence[int]) -> list[Dim] | None:
    left, dims = list(parts), list[Dim]()
    for size in shape:
        dims.append(())
        while size > 1:
            part = left.pop(0)
            if size % part.size:
                if part.named or part.size % size:
                    return None
                left[:0] = fixed(inner := part.size // size, part.step)
                [part] = fixed(size, part.step * inner)
            dims[-1] += (part,)
            size //= part.size
    return dims


def _rearranged(x: Any, axes: tuple[int, ...], places: np.ndarray) -> o.Op:
    """Pick entries of x, to make a value with the fixed `axes`.

    `places` has a row for each row of `axes`, and a column for each new channel. A place is a flat index into x's own
    fixed axes and channels. If all rows of `places` are alike, the result leaves out `axes`.
    """
    named = tuple(axis for axis in x.axes if isinstance(axis, str))
    count = rows_of(x.axes[len(named) :])

    def cut(x: o.Op, axes: Axes, width: int) -> o.Op:
        return x if (x.axes, x.width) == ((*named, *axes), width) else o.Reshape(x, Type((*named, *axes), width))

    def picked(x: o.Op, columns: np.ndarray) -> o.Op:
        return x if np.array_equal(columns, np.arange(x.width)) else o.pick(x, columns)

    if (places == places[0]).all():
        axes, places = (), places[:1]
    rows, columns = np.divmod(places, x.width)
    if (rows == rows[:, :1]).all() and (columns == columns[0]).all():
        if np.array_equal(rows[:, 0], np.arange(count)):
            return cut(picked(x, columns[0]), axes, places.shape[1])
        if is_fixed(x.axes):
            return o.Gather(picked(x, columns[0]), o.Constant(rows[:, 0].astype(np.int32).reshape(*axes, 1), x.axes))
    for k in range(min(len(axes), len(x.axes) - len(named)), 0, -1):  # Its first axes may stay as they are.
        outer, inner = rows_of(axes[:k]), count * x.width // rows_of(axes[:k])
        within = places.reshape(outer, -1) - inner * np.arange(outer)[:, None]
        if (
            x.axes[len(named) :][:k] == axes[:k]
            and (within == within[0]).all()
            and 0 <= within.min() <= within.max() < inner
        ):
            return cut(picked(cut(x, axes[:k], inner), within[0]), axes, places.shape[1])
    if places.size != count * x.width or not np.array_equal(places.ravel(), np.arange(places.size)):
        x = picked(cut(x, (), count * x.width), places.ravel())
    return cut(x, axes, places.shape[1])
