"""Sums of products along any axes, each as one MatMul: an attention's two, and a scatter's.

A scatter that adds is a product with a matrix of ones and zeros, since TensorRT has none of its own.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from graphkiln.export.onnx.graph import FLOAT
from graphkiln.export.onnx.padded import Padded, Tensor

BATCH = "batch"


class Labelled(NamedTuple):
    name: str
    axes: dict[Hashable, int]  # The label and the length of each, in order.


def labelled(graph: Padded, x: Tensor, rows: Sequence[Hashable], channels: Mapping[Hashable, int]) -> Labelled:
    """An axis of length 1 is broadcast, and so is left out."""
    own = dict(zip(rows, x.rows, strict=True))
    axes = {BATCH: x.batch, **channels, **own} if graph.channels_first else {BATCH: x.batch, **own, **channels}
    return Labelled(graph.as_type(x, FLOAT).name, {label: n for label, n in axes.items() if n > 1})


def contracted(
    graph: Padded, a: Labelled, b: Labelled, rows: Sequence[Hashable], channels: Sequence[Hashable]
) -> Tensor:
    """Over every axis that is not among those rows and channels. A row that neither has gets a length of 1."""
    kept = [BATCH, *channels, *rows] if graph.channels_first else [BATCH, *rows, *channels]
    a, b = _summed(graph, a, [*kept, *b.axes]), _summed(graph, b, [*kept, *a.axes])
    lengths = a.axes | b.axes
    shared, left, right = ([k for k in kept if (k in a.axes, k in b.axes) == side] for side in ((1, 1), (1, 0), (0, 1)))
    inner = [label for label in a.axes if label not in kept]
    name = graph.op("MatMul", _grouped(graph, a, shared, left, inner), _grouped(graph, b, shared, inner, right))
    result = Labelled(name, {label: lengths[label] for label in (*shared, *left, *right)})
    batch, own = lengths.get(BATCH, 1), [lengths.get(label, 1) for label in rows]
    width = math.prod(lengths.get(label, 1) for label in channels)
    name = _grouped(graph, result, [label for label in kept if label in lengths])
    return Tensor(graph.reshaped(name, *graph.shape(batch, own, width)), batch, tuple(own), width)


def _summed(graph: Padded, x: Labelled, kept: Sequence[Hashable]) -> Labelled:
    if not (over := [k for k, label in enumerate(x.axes) if label not in kept]):
        return x
    name = graph.op("ReduceSum", graph.reshaped(x.name, *x.axes.values()), over)
    return Labelled(name, {label: n for label, n in x.axes.items() if label in kept})


def _grouped(graph: Padded, x: Labelled, *groups: Sequence[Hashable]) -> str:
    """With one axis for each group of labels."""
    name, order = x.name, [list(x.axes).index(label) for group in groups for label in group]
    if order != sorted(order):
        name = graph.op("Transpose", graph.reshaped(name, *x.axes.values()), perm=order)
    return graph.reshaped(name, *(math.prod(x.axes[label] for label in group) for group in groups))
