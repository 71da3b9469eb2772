"""Arithmetic on views of tensors, written as the program's operators. Dimensions are counted from 0."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphkiln.export.capture.views import Dim, Part, View, aligned, fixed, placed, size_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.steps import derived, given
from graphkiln.runtime.program.types import IllTyped, expect


class Pieces(IllTyped):
    """A join that would make a new size. It can still be looked up, as a table with a row for padding is."""

    def __init__(self, views: Sequence[View], dim: int) -> None:
        super().__init__("a join along one of the item's sizes")
        self.views, self.dim = views, dim
        self.result: Any = None  # The tensor itself, and not one that is made from it.


def pointwise(formula: Callable[..., o.Op], *views: View) -> View:
    """Apply `formula` to each number. The result has the layout of the view that stores the most."""
    first = max(alike := aligned(views), key=_weight)
    varying = {
        own for own, *all_ in zip(first.parts, *(x.parts for x in alike), strict=True) if any(p.stored for p in all_)
    }
    rows, channels = ([part for part in side if part in varying] for side in first.split())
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
    if (first := [k for k in dims if all(map(view.is_row, view.dims[k]))]) and 0 < len(_parts(view, first)) < len(over):
        return reduced(reduced(view, first, how), dims, how)  # Along the rows first, while they are wide.
    if how != "max" and not any(map(view.is_row, over)) and all(view.is_row(p) or p in over for p in view.parts):
        weight = given(np.full((size_of(over), 1), 1 / size_of(over) if how == "mean" else 1, np.float32))
        flat = view.with_dims([tuple(part for part in view.parts if part not in over), tuple(over)])
        rows, _ = flat.split()
        return placed(linear(flat, weight).op, _without(view, dims), rows, ())
    rows, channels = view.split(rows=over)
    op = o.Reduce(view.laid_out(rows, channels), how, tuple(k for k, part in enumerate(rows) if part not in over))
    return placed(op, _without(view, dims), [part for part in rows if part not in over], channels)


def softmax(view: View, dim: int) -> View:
    if not any(map(view.is_row, over := view.dims[dim])):
        powers = pointwise(lambda a, b: o.apply("exp", o.apply("subtract", a, b)), view, reduced(view, [dim], "max"))
        return pointwise(partial(o.apply, "divide"), powers, reduced(powers, [dim], "sum"))
    rows, channels = view.split(rows=over)
    keep = tuple(k for k, part in enumerate(rows) if part not in over)
    return placed(o.Softmax(view.laid_out(rows, channels), keep), view.dims, rows, channels)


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
    if any(part.named for view in views for part in view.dims[dim]):
        if len({tuple(part.axis for part in view.dims[dim]) for view in views}) > 1:
            raise Pieces(views, dim)
        return joined([view.with_dim(dim, (), view.dims[dim]) for view in views], dim).with_the_next(dim)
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
    """The diagonal of two dimensions, which becomes the last dimension."""
    if not any(part.named for part in (*view.dims[first], *view.dims[second])):
        view = view.merged(first).merged(second)
        step = sum(part.step for part in (*view.dims[first], *view.dims[second]))
        last = fixed(min(view.shape[first], view.shape[second]), step)
        return view.with_dims([*(dim for k, dim in enumerate(view.dims) if k not in (first, second)), last])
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
    weight = weight.astype(np.float32, copy=False).swapaxes(-1, -2)
    weight = derived("take", weight, positions=order.ravel().tolist(), axis=-1)
    which = _as(by, view.with_dims(view.dims[:-1]), rows, ()) if by else None
    op = o.Linear(view.laid_out(rows, channels), weight, np.zeros((*stack, size_of(new)), np.float32), bulk, by=which)
    return placed(op, [*view.dims[:-1], new], rows, new)


def product(a: View, b: View) -> View:
    """(batch, m, k) times (batch, k, n)."""
    a, b = aligned([a, b], skip=[1, 2])
    sides = *a.dims[1:], *b.dims[1:]
    square = len({tuple(part.axis for part in dim) for dim in sides}) == 1 and [p.named for p in sides[0]] == [True]
    if not square or any(part.named for part in a.dims[0]):
        found = _contracted(*aligned([a.with_dims([*a.dims, ()]), b.with_dims([b.dims[0], (), *b.dims[1:]])]))
        return found.with_dim(2)
    (i,), (k,), (same,), (j,) = sides
    channels = sorted(a.dims[0], key=lambda part: -part.step)
    own = [b.dims[0][a.dims[0].index(part)] for part in channels]
    j_again = replace(j)  # Both operands may be one tensor.
    op = o.Product(a.laid_out([i, k], channels), b.laid_out([same, j], own))
    return placed(op, [a.dims[0], (i,), (j_again,)], [i, j_again], channels)


def _contracted(a: View, b: View) -> View:
    """The sum of a times b along the third of their dimensions (batch, m, k, n). What is a channel stays one."""
    if not a.dims[2]:
        return pointwise(partial(o.apply, "multiply"), a, b)
    free = [[part for part in view.dims[k] if not view.is_row(part)] for view, k in ((a, 1), (b, 3))]
    if size_of(free[0]) > size_of(free[1]):
        a, b, free = b, a, free[::-1]
    own, over = dict(zip(b.parts, a.parts, strict=True)), b.dims[2]
    groups = sorted((p for p in b.dims[0] if not (b.is_row(p) or a.is_row(own[p]))), key=lambda part: -part.step)
    dot = not free[1] and not any(part.named for part in over)
    channels = [*groups, *sorted(over if dot else free[1], key=lambda part: -part.step)]
    rows = sorted((part for part in b.parts if part not in channels), key=lambda part: (not part.named, part in over))
    x = b.laid_out(rows, channels)
    other = a.laid_out([own[part] for part in rows], [own[part] for part in (channels if dot else groups)])
    if dot:
        return placed(o.Dot(other, x, size_of(groups)), _without(b, [2]), rows, groups)
    op = o.Mix(other, x, tuple(k for k, part in enumerate(rows) if part not in over))
    return placed(op, _without(b, [2]), [part for part in rows if part not in over], channels)
