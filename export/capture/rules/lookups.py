"""Indexing, gathers and scatters."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphkiln.export.capture import arithmetic as ar
from graphkiln.export.capture import indexing
from graphkiln.export.capture.indexing import Places, looked_up, written
from graphkiln.export.capture.rules.base import RULES, Call, rule
from graphkiln.export.capture.views import Dim, View, parts_of, size_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.types import Declined, expect


def from_the_start(call: Call, index: View, *dims: Dim) -> View:
    """Make an index count from the start. A negative one counts from the end of `dims`, taken together."""
    expect(index.op.type.indexes is None, "an index from a factor graph's padded tables")
    if isinstance(index.op, o.Constant) and (index.op.values >= 0).all():
        return index
    length = reduce(partial(apply, "add"), map(_length, dims))
    return call.pointwise(lambda k: apply("where", apply("greater", 0, k), apply("add", k, length), k), index)


def _length(dim: Dim) -> Any:
    return o.size(dim[0].axis) if dim and dim[0].named else o.constant(size_of(dim))


def _pieces(call: Call, x: Tensor, dim: int) -> Sequence[View]:
    """It may have been joined along that dimension."""
    try:
        return [call.view(x)]
    except Declined as declined:
        if isinstance(cause := declined.__cause__, ar.Pieces) and cause.dim == dim and cause.result is x:
            return cause.views
        raise


def _found(call: Call, x: Tensor, places: Places) -> View:
    dim = min(places.indices)
    *earlier, last = pieces = _pieces(call, x, dim)
    if not earlier:
        return looked_up(last, places)
    index, start, found = places.indices[dim], o.constant(0), None
    for view in pieces:
        own = call.pointwise(lambda k, start=start: apply("subtract", k, start), index)
        end = apply("subtract", _length(view.dims[dim]), 1)
        inside = own if found is None else call.pointwise(partial(apply, "relu"), own)
        inside = inside if view is last else call.pointwise(lambda k, end=end: apply("minimum", k, end), inside)
        new = looked_up(view, places._replace(indices={**places.indices, dim: inside}))
        found = (
            call.pointwise(lambda k, a, b: apply("where", apply("greater", 0, k), a, b), own, found, new)
            if found
            else new
        )
        start = apply("add", start, _length(view.dims[dim]))  # type: ignore[assignment]
    return found or last


def one_dimension(x: Tensor | View, dim: int, index: View) -> Places:
    """The index's dimensions take its place."""
    return _replacing(x, {dim: index}, dim)


def _replacing(x: Tensor | View, indices: dict[int, View], first: int) -> Places:
    """The indices are broadcast together, and their dimensions stand after the `first` of x's others."""
    rank, others = max(index.ndim for index in indices.values()), [k for k in range(x.ndim) if k not in indices]
    after = [()] * (len(others) - first)
    shaped = {
        k: view.with_dims([*[()] * (first + rank - view.ndim), *view.dims, *after]) for k, view in indices.items()
    }
    return Places(shaped, {k: j + rank * (j >= first) for j, k in enumerate(others)})


def _listed(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Places:
    """As in x[:, i, j]."""
    given = {k: index for k, index in enumerate(indices) if index is not None}
    expect(all(index.dtype not in (torch.bool, torch.uint8) for index in given.values()), "an index of truth values")
    pieces, own = _pieces(call, x, min(given)), {}
    for k, index in given.items():
        dims = (view.dims[k] for view in (pieces if k == min(given) else pieces[:1]))
        own[k] = from_the_start(call, call.view(index), *dims)
    return _replacing(x, own, min(given) if max(given) - min(given) < len(given) else 0)


def _each(call: Call, x: Tensor, dim: int, index: Tensor) -> Places:
    """As in x.gather(dim, index)."""
    others = {k: k for k in range(x.ndim) if k != dim % x.ndim}
    expect(all(x.shape[k] == index.shape[k] for k in others), "an index that leaves out a part of the tensor")
    return Places({dim % x.ndim: call.view(index)}, others)


@rule("index_select")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> View:
    dim, own = dim % x.ndim, call.traced(index)
    view, *more = _pieces(call, x, dim)
    sized = more or any(part.named for part in (*view.dims[dim], *parts_of(index.numel(), call.sizes)))
    if own.op.type.indexes is not None if own else not sized:
        return indexing.gathered(view, dim, call.index(index, x.shape[dim]).reshaped([index.numel()]))
    return _found(call, x, one_dimension(x, dim, call.view(index).reshaped([index.numel()])))


@rule("embedding")
def _embedding(call: Call, weight: Tensor, index: Tensor, *_: Any) -> View:
    return _found(call, weight, one_dimension(weight, 0, call.view(index)))


@rule("index", "_unsafe_index")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> View:
    return _found(call, x, _listed(call, x, indices))


@rule("gather")
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> View:
    return _found(call, x, _each(call, x, dim, index))


@rule("index_put", "_index_put_impl")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> View:
    (dim, mask), *more = ((k, index) for k, index in enumerate(indices) if index is not None)
    if mask.dtype == torch.bool and not more and values.numel() == 1 and not accumulate:
        chosen = (view := call.view(mask)).with_dims([*view.dims, *[()] * (x.ndim - dim - mask.ndim)])
        return call.pointwise(partial(apply, "where"), chosen, call.view(values).with_dims([]), x)
    places, new = _listed(call, x, indices), call.view(values)
    rank = next(iter(places.indices.values())).ndim
    return written(
        call.view(x),
        places,
        new.with_dims([*[()] * rank, *new.dims][-rank:] if rank else []),
        "sum" if accumulate else "last",
    )


@rule("index_reduce")
def _index_reduce(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str, include_self: bool = True
) -> View:
    places = one_dimension(x, dim % x.ndim, call.view(index).reshaped([index.numel()]))
    return written(call.view(x), places, call.view(source), reduce, with_own=include_self)


@rule("index_add")
def _index_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    return RULES["index_reduce"](call, x, dim, index, call.pointwise(partial(apply, "multiply"), source, alpha), "sum")


@rule("scatter", "scatter_reduce")
def _scatter(
    call: Call, x: Tensor, dim: int, index: Tensor, src: Any, reduce: str = "last", include_self: bool = True
) -> View:
    expect(np.shape(src) in ((), index.shape), "a scatter of a part of its source")
    expect(reduce != "mean" or x.is_floating_point(), "a mean of whole numbers")
    how, new = "sum" if reduce == "add" else reduce, call.view(src)
    new = new.with_dims(new.dims or [()] * index.ndim)
    return written(call.view(x), _each(call, x, dim, index), new, how, with_own=include_self)


RULES["scatter_add"] = partial(RULES["scatter"], reduce="sum")
