"""Lookups and scatters.

A stock network's indices, and constant ones, have the type of an index. Any other index is computed as a floating-point
value, which the operator `Index` converts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.export.capture.arithmetic import joined, sliced, with_counts
from graphkiln.export.capture.views import Part, View, aligned, fixed, placed
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.types import expect


def constant_index(values: np.ndarray, count: int) -> View:
    dims = [fixed(size) for size in values.shape]
    parts = [part for dim in dims for part in dim]
    index = (values % count).astype(np.int32).reshape(*(part.size for part in parts), 1)
    return placed(o.Constant(index, tuple(part.axis for part in fixed(count))), dims, parts, ())


def gathered(view: View, dim: int, index: View) -> View:
    """`index` is typed, and has one dimension, which takes the place of `dim`."""
    view = view if any(part.named for part in view.dims[dim]) else view.merged(dim)
    over, others = list(view.dims[dim]), [part for part in view.parts if part not in view.dims[dim]]
    if isinstance(index.op, o.Constant) and over and (any(part.named for part in others) or not view.is_row(over[0])):
        return joined([sliced(view, dim, range(k, k + 1)) for k in index.op.values.flat], dim)
    (_, channels), (rows, _) = view.split(over, others), index.split(rows=index.parts)
    op = o.Gather(view.laid_out(over, channels), index.laid_out(rows, ()))
    return placed(op, view.with_dim(dim, index.dims[0]).dims, rows, channels)


def scattered(view: View, index: View, count: int, how: Any, empty: float) -> View:
    """(1, entries, channels) by a typed (1, entries) -> (1, count, channels)."""
    x, which, view, _ = with_counts(view, index.with_dims([*index.dims, ()]))
    op = o.Scatter(x, which, how, float(empty))
    rows = tuple(Part(axis, count) for axis in op.axes)
    return placed(op, [(), rows, view.dims[-1]], rows, view.dims[-1])


class Places(NamedTuple):
    """Some entries of a table, as a tensor of their own."""

    indices: Mapping[int, View]  # For some dimensions of the table, each entry's position. All have the same rank.
    along: Mapping[int, int]  # Each of its other dimensions runs along one of the entries'.


class _Addressed(NamedTuple):
    which: o.Op
    both: View  # The entries' dimensions, and then those of the table that are indexed.
    entries: list[Part]  # The parts that are the entries' rows.
    rows: list[Part]  # The parts that are the table's rows.
    channels: list[Part]  # The parts that are channels in both.
    values: list[o.Op]


def _addressed(table: View, places: Places, *values: View) -> _Addressed:
    indices, rank = list(places.indices.values()), next(iter(places.indices.values())).ndim
    for k in places.indices:
        table = table if len(table.dims[k]) == 1 else table.merged(k)
    source = {own: k for k, own in places.along.items()}
    dims = [
        *(table.dims[source[k]] if k in source else () for k in range(rank)),
        *(table.dims[k] for k in places.indices),
    ]
    others = [x.with_dims([*x.dims, *[()] * len(indices)]) for x in (*indices, *values)]
    both, *others = aligned([table.with_dims(dims), *others], skip=range(rank, len(dims)))
    parts = [part for dim in both.dims[:rank] for part in dim]
    own = [dict(zip(parts, x.parts, strict=True)) for x in others]
    shared = [part for k in source for part in both.dims[k]]
    channels = [part for part in shared if not part.named and not any(x[part].stored for x in own[: len(indices)])]
    channels.sort(key=lambda part: -part.step)
    entries = sorted((part for part in parts if part not in channels), key=lambda part: not part.named)
    axes = tuple(part.axis for part in entries)

    def laid_out(k: int, channels: Sequence[Part] = ()) -> o.Op:
        return others[k].laid_out([own[k][part] for part in entries], [own[k][part] for part in channels])

    numbers = {part: laid_out(k) for k, dim in enumerate(both.dims[rank:]) for part in dim}
    numbers |= {p: o.Spread(o.Position(p.axis), axes, (entries.index(p),)) for p in shared if p not in channels}
    rows = sorted(numbers, key=lambda part: (not part.named, part.row or 0, -part.step))
    index: o.Op | None = None
    for part in rows:
        index = o.Index(numbers[part], part.axis, index)
    index = index or o.Spread(o.Constant(np.zeros(1, np.int32), ()), axes)
    return _Addressed(
        index, both, entries, rows, channels, [laid_out(k, channels) for k in range(len(indices), len(others))]
    )


def looked_up(table: View, places: Places) -> View:
    found = _addressed(table, places)
    op = o.Gather(found.both.laid_out(found.rows, found.channels), found.which)
    return placed(op, found.both.dims[: -len(places.indices)], found.entries, found.channels)


def written(table: View, places: Places, values: View, how: str, *, with_own: bool = True) -> View:
    """`how` is that of scatter_reduce, or "last" for the last entry that names a place."""
    expect(how in ("sum", "mean", "amax", "amin", "last"), f"a scatter by {how}")
    index, both, _, rows, channels, (x,) = _addressed(table, places, values)
    old, count = both.laid_out(rows, channels), o.Scatter(o.Spread(o.constant(1), index.axes), index, "sum")
    new: o.Op
    if how == "last" and any(part.stored for part in values.parts):
        number: o.Op = o.constant(0)
        for k, axis in enumerate(index.axes):
            number = apply("add", apply("multiply", number, o.size(axis)), o.Spread(o.Position(axis), index.axes, (k,)))
        is_last = apply("equal", number, o.Gather(o.Scatter(number, index, "max"), index))
        new = o.Scatter(apply("where", is_last, x, 0), index, "sum")
    elif how == "last":
        new = values.laid_out((), ())
    elif how in ("amax", "amin"):
        sign = 1 if how == "amax" else -1
        new = apply("multiply", o.Scatter(apply("multiply", x, sign), index, "max", -np.inf), sign)
        new = apply("maximum" if sign > 0 else "minimum", old, new) if with_own else new
    else:
        new = apply("add", o.Scatter(x, index, "sum"), old if with_own else 0)
        new = apply("divide", new, apply("maximum", apply("add", count, with_own), 1)) if how == "mean" else new
    if how == "last" or not with_own:
        new = apply("where", count, new, old)
    first = both.ndim - len(places.indices)
    dims = {k: both.dims[own] for k, own in places.along.items()} | dict(
        zip(places.indices, both.dims[first:], strict=True)
    )
    return placed(new, [dims[k] for k in range(table.ndim)], rows, channels)
