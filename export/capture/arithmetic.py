"""What tensors undergo, as operators on their values. A dimension is counted from 0."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphkiln.export.capture.views import Dim, Part, View, aligned, fixed, placed, size_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.types import expect


def pointwise(formula: Callable[..., o.Op], *views: View) -> View:
    """In the layout of the one that stores most."""
    first = max(alike := aligned(views), key=_weight)
    rows, channels = first.split()
    return placed(formula(*(_as(view, first, rows, channels) for view in alike)), first.dims, rows, channels)


def _weight(view: View) -> tuple[bool, int, int]:
    stored = [part for part in view.parts if part.stored]
    return not isinstance(view.op, o.Constant), size_of(stored), len(view.op.axes)


def _as(view: View, like: View, rows: Sequence[Part], channels: Sequence[Part]) -> o.Op:
    own = dict(zip(like.parts, view.parts, strict=True))
    return view.laid_out([own[part] for part in rows], [own[part] for part in channels])


def _without(view: View, dims: Sequence[int]) -> list[Dim]:
    return [() if k in dims else dim for k, dim in enumerate(view.dims)]


def _parts(view: View, dims: Sequence[int]) -> list[Part]:
    return [part for k in dims for part in view.dims[k]]


def reduced(view: View, dims: Sequence[int], how: o.Pooling) -> View:
    """Each of the `dims` stays, with a length of 1."""
    if not (over := _parts(view, dims)):
        return view
    if how != "max" and not any(map(view.is_row, over)) and all(view.is_row(p) or p in over for p in view.parts):
        weight = np.full((size_of(over), 1), 1 / size_of(over) if how == "mean" else 1, np.float32)
        flat = view.with_dims([tuple(part for part in view.parts if part not in over), tuple(over)])
        rows, _ = flat.split()
        return placed(linear(flat, weight).op, _without(view, dims), rows, ())
    rows, channels = view.split(rows=over)
    op = o.Reduce(view.laid_out(rows, channels), how, tuple(k for k, part in enumerate(rows) if part not in over))
    return placed(op, _without(view, dims), [part for part in rows if part not in over], channels)


def with_counts(view: View, counts: View) -> tuple[o.Op, o.Op, View, list[Part]]:
    """Both as values whose channels are their last dimensions; and the first one's view, and its rows."""
    view, counts = aligned([view, counts], skip=[-1])
    rows, _ = view.split(_parts(view, range(len(view.dims) - 1)), view.dims[-1])
    own = dict(zip(view.parts, counts.parts, strict=False))
    return view.laid_out(rows, view.dims[-1]), counts.laid_out([own[p] for p in rows], counts.dims[-1]), view, rows


def on_channels(view: View, dims: Sequence[int], make: Callable[[o.Op], o.Op]) -> View:
    """An operator on each row, for which those dimensions are the channels."""
    channels = _parts(view, dims)
    rows, _ = view.split([part for part in view.parts if part not in channels], channels)
    return placed(make(view.laid_out(rows, channels)), view.dims, rows, channels)


def joined(views: Sequence[View], dim: int) -> View:
    views = aligned(views, skip=[dim])
    rest = [view.with_dims(_without(view, [dim])) for view in views]
    first = max(rest, key=_weight)
    rows, channels = first.split(rows=first.parts if dim == len(first.dims) - 1 else ())
    xs = []
    for view, other in zip(views, rest, strict=True):
        own = dict(zip(first.parts, other.parts, strict=True))
        xs.append(view.laid_out([own[part] for part in rows], [*view.dims[dim], *(own[part] for part in channels)]))
    new = fixed(sum(size_of(view.dims[dim]) for view in views))
    return placed(o.Join(tuple(xs)), [*first.dims[:dim], new, *first.dims[dim + 1 :]], rows, [*new, *channels])


def sliced(view: View, dim: int, chosen: range) -> View:
    if chosen == range(size_of(view.dims[dim])):
        return view
    view = view.merged(dim)
    step = view.dims[dim][0].step
    dims = *view.dims[:dim], fixed(len(chosen), step * chosen.step), *view.dims[dim + 1 :]
    return replace(view, dims=dims, offset=view.offset + step * chosen.start)


def diagonal(view: View, first: int, second: int) -> View:
    """It becomes the last dimension."""
    view = view.again()
    axes = [[part.axis for part in view.dims[k]] for k in (first, second)]
    expect(axes[0] == axes[1] and len(axes[0]) == 1 and view.dims[first][0].named, "this diagonal")
    (i,), (j,), (rows, channels) = view.dims[first], view.dims[second], view.split()
    kept = [part for part in rows if part is not j]
    follows = tuple(kept.index(i if part is j else part) for part in rows)
    dims = [*(dim for k, dim in enumerate(view.dims) if k not in (first, second)), (i,)]
    return placed(o.Spread(view.laid_out(rows, channels), tuple(p.axis for p in kept), follows), dims, kept, channels)


def linear(view: View, weight: np.ndarray, *, bulk: bool = False, by: View | None = None) -> View:
    """The last dimension times weights (inputs, outputs); or a stack of them, of which `by` has each row's."""
    if by:
        view, by = aligned([view, by.with_dims([*by.dims, ()])], skip=[-1])
    last, new = view.dims[-1], fixed(weight.shape[-1])
    rows, channels = view.split([part for part in view.parts if part not in last], last)
    stack = weight.shape[:-2]
    order = np.arange(size_of(last)).reshape([part.size for part in last]).transpose(list(map(last.index, channels)))
    weight = np.ascontiguousarray(weight[..., order.ravel(), :].swapaxes(-1, -2), np.float32)
    which = _as(by, view.with_dims(view.dims[:-1]), rows, ()) if by else None
    op = o.Linear(view.laid_out(rows, channels), weight, np.zeros((*stack, size_of(new)), np.float32), bulk, by=which)
    return placed(op, [*view.dims[:-1], new], rows, new)


def product(a: View, b: View) -> View:
    """(batch, m, k) times (batch, k, n)."""
    a, b = aligned([a, b], skip=[1, 2])
    sides = *a.dims[1:], *b.dims[1:]
    square = len({tuple(part.axis for part in dim) for dim in sides}) == 1 and [p.named for p in sides[0]] == [True]
    if not square or any(part.named for part in a.dims[0]):
        factors = a.with_dims([*a.dims, ()]), b.with_dims([b.dims[0], (), *b.dims[1:]])
        found = reduced(pointwise(partial(o.apply, "multiply"), *factors), [2], "sum")
        return found.with_dims([*found.dims[:2], found.dims[3]])
    (i,), (k,), (same,), (j,) = sides
    channels = sorted(a.dims[0], key=lambda part: -part.step)
    own = [b.dims[0][a.dims[0].index(part)] for part in channels]
    j_again = replace(j)  # Both operands may be one tensor.
    op = o.Product(a.laid_out([i, k], channels), b.laid_out([same, j], own))
    return placed(op, [a.dims[0], (i,), (j_again,)], [i, j_again], channels)


def constant_index(values: np.ndarray, count: int) -> View:
    dims = [fixed(size) for size in values.shape]
    parts = [part for dim in dims for part in dim]
    index = values.astype(np.int32).reshape(*(part.size for part in parts), 1)
    return placed(o.Constant(index, tuple(part.axis for part in fixed(count))), dims, parts, ())


def gathered(view: View, dim: int, index: View) -> View:
    """`index` has one dimension, which takes the place of `dim`."""
    view = view if any(part.named for part in view.dims[dim]) else view.merged(dim)
    over, others = list(view.dims[dim]), [part for part in view.parts if part not in view.dims[dim]]
    if isinstance(index.op, o.Constant) and over and (any(part.named for part in others) or not view.is_row(over[0])):
        return joined([sliced(view, dim, range(k, k + 1)) for k in index.op.values.flat], dim)
    (_, channels), (rows, _) = view.split(over, others), index.split(rows=index.parts)
    op = o.Gather(view.laid_out(over, channels), index.laid_out(rows, ()))
    return placed(op, [*view.dims[:dim], index.dims[0], *view.dims[dim + 1 :]], rows, channels)


def scattered(view: View, index: View, count: int, how: Any, empty: float) -> View:
    """(1, entries, channels) by (1, entries) -> (1, count, channels)."""
    x, which, view, _ = with_counts(view, index.with_dims([*index.dims, ()]))
    op = o.Scatter(x, which, how, float(empty))
    rows = tuple(Part(axis, count) for axis in op.axes)
    return placed(op, [(), rows, view.dims[-1]], rows, view.dims[-1])
