"""Which input columns a set of cases reaches. The weights of a column that is always zero could be anything."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.tasks.encoder import Encoder
from graphkiln.runtime.tasks.graphs.codec import GraphCodec

Column: TypeAlias = tuple[str, int]  # A label, a feature, a factor type or a position in a factor: (tensor, index).


def all_columns(codec: Encoder) -> set[Column]:
    return {(name, k) for name, width in _tables(codec).items() for k in range(width)}


def columns_of(item: Forms) -> set[Column]:
    """Those in which the item is not all zeros."""
    tensors, tables = item[item.first][0], _tables(item.codec).items()
    return {(name, int(k)) for name, width in tables for k in np.flatnonzero(tensors[name].reshape(-1, width).any(0))}


def covering(items: Mapping[int, Forms], chosen: Sequence[int]) -> list[int]:
    """A few more of `items` that, with the `chosen` ones, reach every column that any of them does."""
    columns, more = {k: columns_of(item) for k, item in items.items()}, []
    missing = set().union(*columns.values()).difference(*(columns[k] for k in chosen))
    while missing:
        more.append(max(columns, key=lambda k: len(columns[k] & missing)))
        missing -= columns[more[-1]]
    return more


def unreached(codec: Encoder, items: Sequence[Forms]) -> list[str]:
    missing = sorted(all_columns(codec).difference(*map(columns_of, items)))
    if isinstance(codec, GraphCodec):
        return [codec.encoding.channel_names[column] for _, column in missing]
    return [f"column {column} of {tensor}" for tensor, column in missing]


def _tables(codec: Encoder) -> dict[str, int]:
    """The width of each real input that has a row for each part of an item."""
    layout = next(iter(codec.forms.values())).items()
    return {
        name: width
        for name, spec in layout
        if spec.dtype == "float32" and spec.varies and isinstance(width := spec.axes[-1], int)
    }
