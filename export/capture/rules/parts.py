"""A rule for each part of the stock networks that is marked as an `operator`. Each gets that part's own arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from graphkiln.export.capture import arithmetic as ar
from graphkiln.export.capture.indexing import scattered
from graphkiln.export.capture.rules.base import Call
from graphkiln.export.capture.views import View, fixed, placed
from graphkiln.runtime.program import operators as o


def _pool(call: Call, pairs: Any, x: Tensor, how: o.Pooling, sum_scale: float, *, each_node: bool = False) -> View:
    values, counts, view, rows = ar.with_counts(call.view(x), call.view(pairs.size))
    kept = view.dims[1][:each_node]
    op: o.Op = o.Reduce(values, how, tuple(map(rows.index, kept)), counts)
    if how == "sum":
        op = o.apply("multiply", op, o.constant(np.repeat(sum_scale ** (np.array([1, 2]) - each_node), values.width)))
    return placed(op, [(), *[kept] * each_node, channels := fixed(op.width)], kept, channels)


def _standardise(call: Call, pairs: Any, x: Tensor, epsilon: float) -> View:
    values, sides, view, rows = ar.with_counts(call.view(x), call.view(pairs.size))
    counts = o.apply("add", o.pick(sides, [0]), o.pick(sides, [1]))
    return placed(o.Standardise(values, epsilon, counts), view.dims, rows, view.dims[-1])


def _scatter(call: Call, x: Tensor, index: Tensor, count: int, how: str, empty: float = 0) -> View:
    return scattered(call.view(x), call.index(index, count), count, how, empty)


def _linear_by(call: Call, x: Tensor, matrices: Tensor, by: Tensor) -> View:
    which = call.index(by, len(matrices)) if len(matrices) > 1 else None
    weights = call.weights(matrices)
    return ar.linear(call.view(x), weights if which else weights[0], bulk=call.is_bulk(matrices), by=which)


RULES: dict[str, Callable[..., View]] = {
    "pool": _pool,
    "pool_nodes": partial(_pool, each_node=True),
    "standardise": _standardise,
    "scatter": _scatter,
    "linear_by": _linear_by,
}
