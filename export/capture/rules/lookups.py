"""Indexing, gathers and scatters."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphkiln.export.capture import indexing
from graphkiln.export.capture.indexing import Places, looked_up, written
from graphkiln.export.capture.rules.base import RULES, Call, rule
from graphkiln.export.capture.views import Dim, View, parts_of, size_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.types import expect


def from_the_start(call: Call, index: View, dim: Dim) -> View:
    """A negative one counts from the end."""
    expect(index.op.type.indexes is None, "an index from a factor graph's padded tables")
    if isinstance(index.op, o.Constant) and (index.op.values >= 0).all():
        return index
    length = o.size(dim[0].axis) if dim and dim[0].named else size_of(dim)
    return call.pointwise(lambda k: apply("where", apply("greater", 0, k), apply("add", k, length), k), index)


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
    given, view = {k: index for k, index in enumerate(indices) if index is not None}, call.view(x)
    expect(all(index.dtype not in (torch.bool, torch.uint8) for index in given.values()), "an index of truth values")
    own = {k: from_the_start(call, call.broadcast(index, index.shape), view.dims[k]) for k, index in given.items()}
    return _replacing(x, own, min(given) if max(given) - min(given) < len(given) else 0)


def _each(call: Call, x: Tensor, dim: int, index: Tensor) -> Places:
    """As in x.gather(dim, index)."""
    others = {k: k for k in range(x.ndim) if k != dim % x.ndim}
    expect(all(x.shape[k] == index.shape[k] for k in others), "an index that leaves out a part of the tensor")
    return Places({dim % x.ndim: call.view(index)}, others)


@rule("index_select")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> View:
    view, dim, own = call.view(x), dim % x.ndim, call.traced(index)
    sized = any(part.named for part in (*view.dims[dim], *parts_of(index.numel(), call.sizes)))
    if own.op.type.indexes is not None if own else not sized:
        return indexing.gathered(view, dim, call.index(index, x.shape[dim]).reshaped([index.numel()]))
    return looked_up(view, one_dimension(view, dim, call.view(index).reshaped([index.numel()])))


@rule("embedding")
def _embedding(call: Call, weight: Tensor, index: Tensor, *_: Any) -> View:
    return looked_up(call.view(weight), one_dimension(weight, 0, call.view(index)))


@rule("index", "_unsafe_index")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> View:
    return looked_up(call.view(x), _listed(call, x, indices))


@rule("gather")
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> View:
    return looked_up(call.view(x), _each(call, x, dim, index))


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
