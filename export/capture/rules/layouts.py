"""Views, joins, and writes through views."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from graphkiln.export.capture import arithmetic as ar
from graphkiln.export.capture.indexing import looked_up, written
from graphkiln.export.capture.rules.base import RULES, Call, dims_of, numbers, rule
from graphkiln.export.capture.rules.lookups import from_the_start, one_dimension
from graphkiln.export.capture.views import View, of_constant, parts_of, positions
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.types import expect


@rule("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def _reshape(call: Call, x: Tensor, *_: Any) -> View:
    expect(call.result.dtype == x.dtype, "a view as another type")
    return call.view(x).reshaped(call.result.shape)


@rule("as_strided")
def _restrided(call: Call, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any = None) -> View:
    """PyTorch does so to a pool's result."""
    steps = [step for n, step in zip(size, stride, strict=True) if n > 1]
    expect(call.view(x).shape == tuple(size) and steps in ([], [1]) and not offset, "as_strided")
    return call.view(x)


@rule("permute")
def _permute(call: Call, x: Tensor, order: Sequence[int]) -> View:
    return (view := call.view(x)).with_dims(view.dims[k] for k in order)


@rule("transpose", "t")
def _transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> View:
    dims = list((view := call.view(x)).dims)
    if not dims:
        return view
    dims[first], dims[second] = dims[second], dims[first]
    return view.with_dims(dims)


@rule("expand")
def _expand(call: Call, x: Tensor, *_: Any, **__: Any) -> View:
    return call.broadcast(x, call.result.shape)


@rule("repeat")
def _repeat(call: Call, x: Tensor, counts: Sequence[int]) -> View:
    dims = [()] * (call.result.ndim - x.ndim) + list((view := call.view(x)).dims)
    return view.with_dims((*parts_of(count, call.sizes), *dim) for dim, count in zip(dims, counts, strict=True))


@rule("slice")
def _slice(call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> View:
    view, dim = call.view(x), dim % x.ndim
    if not any(part.named for part in view.dims[dim]):
        chosen = range(x.shape[dim])[start:end:step]
        if not call.is_a_size(len(chosen)) or end != chosen.start + len(chosen) * step or len(chosen) == x.shape[dim]:
            return ar.sliced(view, dim, chosen)
        numbers = positions(parts_of(len(chosen), call.sizes)[0])  # As in table[:n].
        index = call.pointwise(lambda k: apply("add", apply("multiply", k, step), chosen.start), numbers)
        return looked_up(view, one_dimension(view, dim, index))
    whole = end is None or end == x.shape[dim] or end >= 2**62  # On a larger item, any other end cuts something off.
    if whole and not start and step == 1:
        return view
    first, (count, outer, *_) = start or 0, (call.result.shape[dim], *view.dims[dim])
    inner = x.shape[dim] // outer.size
    if not outer.named and step == 1 and first % inner == count % inner == 0:  # Of several that were joined.
        chosen = range(outer.size)[first // inner :][: count // inner]
        return ar.sliced(view.with_dim(dim, (outer,), view.dims[dim][1:]), dim, chosen).with_the_next(dim)
    fixed_length = end == first + count * step or (whole and first < 0 and step == 1)
    expect(fixed_length and count < x.shape[dim], "a slice along one of the item's sizes")
    return _along_a_size(call, view, dim, first + step * np.arange(count))


@rule("select")
def _select(call: Call, x: Tensor, dim: int, index: int) -> View:
    view, dim = call.view(x), dim % x.ndim
    if any(part.named for part in view.dims[dim]):
        return _along_a_size(call, view, dim, np.array([index])).with_dim(dim)
    return ar.sliced(view, dim, range(x.shape[dim])[index:][:1]).with_dim(dim)


def _along_a_size(call: Call, view: View, dim: int, chosen: np.ndarray) -> View:
    index = from_the_start(call, of_constant(numbers(chosen), {}), view.dims[dim])
    return looked_up(view, one_dimension(view, dim, index))


@rule("flip")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> View:
    view = call.view(x)
    for dim in dims_of(x, dims):
        if not any(part.named for part in view.dims[dim]):
            view = ar.joined([ar.sliced(view, dim, range(k, k + 1)) for k in range(x.shape[dim])[::-1]], dim)
            continue
        index = call.pointwise(lambda k: apply("subtract", -1, k), positions(view.dims[dim][0]))
        view = looked_up(view, one_dimension(view, dim, from_the_start(call, index, view.dims[dim])))
    return view


@rule("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(call: Call, x: Tensor, _: Any, dim: int = 0) -> list[View]:
    ends = list(accumulate((part.shape[dim] for part in call.result), initial=0))
    return [
        RULES["slice"](replace(call, result=part), x, dim, *run)
        for part, run in zip(call.result, pairwise(ends), strict=True)
    ]


@rule("unbind")
def _unbind(call: Call, x: Tensor, dim: int = 0) -> list[View]:
    return [RULES["select"](call, x, dim, k) for k in range(x.shape[dim])]


@rule("diagonal")
def _diagonal(call: Call, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    expect(not offset, "a diagonal with an offset")
    return ar.diagonal(call.view(x), dim1 % x.ndim, dim2 % x.ndim)


@rule("cat")
def _cat(call: Call, xs: Sequence[Tensor], dim: int = 0) -> View:
    try:
        return ar.joined([call.view(x) for x in xs if x.numel()], dim % call.result.ndim)
    except ar.Pieces as pieces:
        pieces.result = call.result
        raise


@rule("stack")
def _stack(call: Call, xs: Sequence[Tensor], dim: int = 0) -> View:
    k = dim % call.result.ndim
    return ar.joined([view.with_dims([*view.dims[:k], (), *view.dims[k:]]) for view in map(call.view, xs)], k)


@rule("constant_pad_nd")
def _pad(call: Call, x: Tensor, pads: Sequence[int], value: float = 0) -> View:
    expect(min(pads) >= 0, "a negative padding")
    view = call.view(x)
    for k, before, after in zip(range(x.ndim)[::-1], pads[::2], pads[1::2], strict=False):
        ends = [
            of_constant(np.broadcast_to(numbers(value), (1,) * k + (n,) + (1,) * (x.ndim - k - 1)), {}) if n else None
            for n in (before, after)
        ]
        view = ar.joined(list(filter(None, (ends[0], view, ends[1]))), k) if before or after else view
    return view


# Each gives the whole tensor, once one of its views has been written to.


@rule("slice_scatter")
def _into_a_slice(
    call: Call, x: Any, part: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> View:
    old, new, dim = call.view(x), call.view(part), dim % x.ndim
    if (chosen := range(x.shape[dim])[start:end:step]) == range(x.shape[dim]):
        return new
    pieces = []
    for inside, run in groupby(range(x.shape[dim]), chosen.__contains__):
        own = [chosen.index(k) if inside else k for k in run]
        pieces.append(ar.sliced(new if inside else old, dim, range(own[0], own[-1] + 1)))
    return ar.joined(pieces, dim)


@rule("select_scatter")
def _into_a_row(call: Call, x: Any, part: Any, dim: int, index: int) -> Any:
    old, new, dim = call.view(x), call.view(part), dim % x.ndim
    new = new.with_dims([*new.dims[:dim], (), *new.dims[dim:]])
    if not any(part.named for part in old.dims[dim]):
        return RULES["slice_scatter"](call, old, new, dim, index, index + 1 or None)
    return written(old, one_dimension(old, dim, from_the_start(call, call.view([index]), old.dims[dim])), new, "last")


@rule("diagonal_scatter")
def _into_a_diagonal(call: Call, x: Any, part: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    first, second = sorted((dim1 % x.ndim, dim2 % x.ndim))
    expect(not offset and x.shape[first] == x.shape[second], "a write to this diagonal")
    *dims, along = (new := call.view(part)).dims
    dims.insert(first, along)
    dims.insert(second, ())
    eye = np.eye(n := x.shape[first]).reshape([n if k in (first, second) else 1 for k in range(x.ndim)])
    return call.pointwise(partial(apply, "where"), eye, new.with_dims(dims), x)


def written_through(call: Call, name: str, whole: View, part: View, *args: Any, **kwargs: Any) -> Any:
    """`name` and the arguments are those of the operation that made the view."""
    if name in ("slice", "select", "diagonal"):
        return RULES[f"{name}_scatter"](call, whole, part, *args, **kwargs)
    if name == "permute":
        return part.with_dims(part.dims[k] for k in np.argsort([k % part.ndim for k in args[0]]))
    if name in ("t", "transpose"):
        return RULES[name](call, part, *args)
    reshapes = RULES.get(name) in (RULES["view"], RULES["alias"], RULES["expand"])
    expect(reshapes and math.prod(part.shape) == math.prod(whole.shape), f"a write through {name}")
    return part.reshaped(whole.shape)
