"""A program's values at one bucket's shapes, and what the bucket's inputs say of the padding.

On pairs a value is (batch, channels, *rows): the matrix product then needs no transpose, and a layer's weights are
the left operand, which ONNX Runtime reads where they lie. Otherwise it is (batch, *rows, channels), so that a gather
moves whole rows. An index is (batch, *rows). What is the same for every item has a batch of 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from graphkiln.export.onnx.graph import FLOAT, Graph
from graphkiln.runtime.program.types import Axes, Axis, lengths
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import Layout


@dataclass(frozen=True)
class Tensor:
    name: str
    batch: int
    rows: tuple[int, ...]
    width: int | None  # None for an index.

    @property
    def count(self) -> int:
        return math.prod(self.rows)


class Padded(Graph):
    def __init__(self, layout: Layout, bucket: Bucket, *, channels_first: bool) -> None:
        super().__init__()
        self.layout, self.batch, self.sizes = layout, bucket.batch, dict(bucket.dims)
        self.channels_first = channels_first

    def rows(self, axes: Axes) -> tuple[int, ...]:
        return lengths(axes, self.sizes)

    def shape(self, batch: int, rows: Sequence[int], *channels: int) -> tuple[int, ...]:
        return (batch, *channels, *rows) if self.channels_first else (batch, *rows, *channels)

    @property
    def first_row_axis(self) -> int:
        return 2 if self.channels_first else 1

    @property
    def channel_axis(self) -> int:
        return 1 if self.channels_first else -1

    def made(self, name: str, batch: int, rows: Sequence[int], width: int | None) -> Tensor:
        """The result of an operator, which has that shape."""
        self.shapes[name] = self.shape(batch, rows, *([] if width is None else [width]))
        return Tensor(name, batch, tuple(rows), width)

    def like(self, x: Tensor, name: str, width: int | None = None) -> Tensor:
        return self.made(name, x.batch, x.rows, width or x.width)

    def at(self, x: Tensor, *rows: int) -> Tensor:
        """The same tensor, with its rows reshaped to `rows`."""
        channels = () if x.width is None else (x.width,)
        return replace(x, name=self.reshaped(x.name, *self.shape(x.batch, rows, *channels)), rows=rows)

    def as_type(self, x: Tensor, kind: int) -> Tensor:
        return self.like(x, self.cast(x.name, kind))

    def expanded(self, x: Tensor, batch: int, rows: Sequence[int] = ()) -> Tensor:
        if (batch, rows := tuple(rows or x.rows)) == (x.batch, x.rows):
            return x
        shape = self.shape(batch, rows, *(() if x.width is None else (x.width,)))
        return self.made(self.op("Expand", x.name, shape), batch, rows, x.width)

    def from_channels_last(self, name: str, batch: int, rows: Sequence[int], width: int) -> Tensor:
        if self.channels_first and width > 1 and math.prod(rows) > 1:
            name = self.op("Transpose", self.reshaped(name, batch, math.prod(rows), width), perm=[0, 2, 1])
        return Tensor(self.reshaped(name, *self.shape(batch, rows, width)), batch, tuple(rows), width)

    def channels_last(self, x: Tensor) -> str:
        """Its shape is left to the caller."""
        turned = self.channels_first and x.width != 1 and x.count > 1
        return self.op("Transpose", self.at(x, x.count).name, perm=[0, 2, 1]) if turned else x.name

    def of_values(self, values: np.ndarray) -> Tensor:
        """A constant (*rows, width); or of whole numbers, an index (*rows, 1)."""
        *rows, width = values.shape
        if values.dtype.kind == "i":
            return self.made(self.constant(values.astype(np.int32).reshape(1, *rows)), 1, rows, None)
        return self.made(
            self.constant((np.moveaxis(values, -1, 0) if self.channels_first else values)[None]), 1, rows, width
        )

    def elementwise(self, operator: str, *xs: Tensor | float, **attributes: Any) -> Tensor:
        """The tensors have the same rank and, but for a condition, the same type. Lengths of 1 are broadcast."""
        tensors = [x for x in xs if isinstance(x, Tensor)]
        kind = self.types[tensors[-1].name] if len(tensors) > 1 or operator != "Where" else FLOAT
        names = [x.name if isinstance(x, Tensor) else self.constant(float(x), kind) for x in xs]
        rows, widths = np.broadcast_shapes(*(x.rows for x in tensors)), [x.width for x in tensors if x.width]
        return self.made(
            self.op(operator, *names, **attributes), max(x.batch for x in tensors), rows, max(widths, default=None)
        )

    def where(self, counts: Tensor, x: Tensor | float, otherwise: Tensor | float) -> Tensor:
        return self.elementwise("Where", self.elementwise("Greater", counts, 0), x, otherwise)

    def taken(self, x: Tensor, index: Tensor) -> Tensor:
        """x at an index into all its rows."""
        x, batch = self.at(x, x.count), max(x.batch, index.batch)
        if x.width is None or self.channels_first:
            channels = () if x.width is None else (x.width,)
            places = self.reshaped(index.name, index.batch, *[1] * len(channels), index.count)
            places = self.op("Expand", places, (batch, *channels, index.count))
            name = self.op("GatherElements", self.expanded(x, batch).name, places, axis=-1)
            return self.at(self.made(name, batch, (index.count,), x.width), *index.rows)
        if index.batch == 1:
            name = self.op("Gather", x.name, self.reshaped(index.name, *index.rows), axis=1)
        else:
            starts = (x.count * np.arange(x.batch, dtype=np.int32)).reshape(-1, *[1] * len(index.rows))
            name = self.op(
                "Gather", self.reshaped(x.name, x.batch * x.count, x.width), self.op("Add", index.name, starts)
            )
        return self.made(name, batch, index.rows, x.width)

    def axis_mask(self, axis: Axis) -> Tensor | None:
        """A mask of 1 where the axis is not padding. None if the inputs do not tell."""
        raise NotImplementedError

    def mask(self, axes: Axes, along: Sequence[int] | None = None) -> Tensor | None:
        """The joint mask of the axes that have one. It has a length of 1 along the others."""
        parts = []
        for k in range(len(axes)) if along is None else along:
            if own := isinstance(axes[k], str) and self.axis_mask(axes[k]):
                parts.append(self.at(own, *(own.count if j == k else 1 for j in range(len(axes)))))
        return reduce(lambda a, b: self.elementwise("Mul", a, b), parts) if parts else None
