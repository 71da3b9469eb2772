"""The values of a program that have been written so far, and what is known of their padding."""

import math

import numpy as np

from graphkiln.export.onnx.foreign import Converted
from graphkiln.export.onnx.graph import FLOAT
from graphkiln.export.onnx.padded import Tensor
from graphkiln.export.onnx.tables import Tables
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes.colours import PAIRS
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import Layout

_UNBOUNDED = "divide", "sqrt", "exp", "log", "log1p"  # They may make NaN or infinity of the padding.


class Values(Tables):
    def __init__(self, layout: Layout, bucket: Bucket, low: int, *, channels_first: bool, careful: bool) -> None:
        super().__init__(layout, bucket, channels_first=channels_first)
        self.low, self.dense = low, bucket.form == "dense" and "index0" in layout
        self.values: dict[o.Op, Tensor] = {}
        self.truths: dict[str, Tensor] = {}  # From a comparison's number to its truth value.
        self.unbounded: set[o.Op] = set()
        self.careful = careful
        self.infinite: set[o.Op] = set()  # May be infinite or NaN even in real rows, so no mask may multiply them.

    def note(self, op: o.Op) -> None:
        """Whether its padding may be NaN or infinite; and in a user's module, whether its real rows may."""
        inherits = not isinstance(op, o.Reduce | o.Scatter) and not self.unbounded.isdisjoint(op.operands)
        infinite = isinstance(op, o.Constant) and not np.isfinite(op.values).all()
        match op:
            case o.Input() if op.tensor in self.layout:
                infinite = self.layout[op.tensor].infinite
            case o.Pointwise(function="divide" | "sqrt" | "log" | "log1p") if self.careful:
                infinite = bool(op.xs[-1].axes)
        if self.careful and (infinite or isinstance(op, Converted) or not self.infinite.isdisjoint(op.operands)):
            self.infinite.add(op)
        infinite |= op in self.infinite
        # Clearing the input's padding by a selection, and not by a product, is a layer less in TensorRT.
        looked_up = isinstance(op, o.Gather) and isinstance(op.x, o.Input) and op.axes == PAIRS and self.dense
        makes = isinstance(op, o.Softmax | Converted) or (isinstance(op, o.Pointwise) and op.function in _UNBOUNDED)
        if (infinite or inherits or looked_up or makes) and op.type.indexes is None:
            self.unbounded.add(op)

    def bounded(self, op: o.Op) -> Tensor:
        """The value with finite padding, so that multiplying by a mask clears it."""
        if op in self.unbounded and (mask := self.mask(op.axes)):
            self.values[op] = self.where(mask, self.values[op], 0)
            self.unbounded.remove(op)
        return self.values[op]

    def _alike(self, xs: list[Tensor]) -> list[Tensor]:
        """In the lower type if all are, but for constants; and otherwise in fp32."""
        kinds = {self.types[x.name] for x in xs if x.name not in self.constants}
        return [self.as_type(x, self.low if kinds == {self.low} else FLOAT) for x in xs]

    def _on_rows_of(self, op: o.Op, x: o.Op) -> Tensor:
        value = self.values[x]
        return value if x.axes == op.axes else self.at(value, *[1] * len(op.axes))

    def _joined(self, xs: list[Tensor], kind: int | None = None) -> Tensor:
        xs = [self.as_type(x, kind) for x in xs] if kind else self._alike(xs)
        xs = [self.expanded(x, max(x.batch for x in xs)) for x in xs]
        name = self.op("Concat", *(x.name for x in xs), axis=self.channel_axis)
        return self.like(xs[0], name, sum(x.width or 0 for x in xs))

    def _image(self, x: Tensor) -> tuple[int, int]:
        """Its rows along two axes."""
        return math.prod(x.rows[:-1]), math.prod(x.rows[-1:])

    def _spread(self, x: Tensor, op: o.Spread, *, expand: bool = True) -> Tensor:
        rows = self.rows(op.axes)
        if len(set(op.follows)) < len(op.follows):
            kept = sorted(set(op.follows))
            positions = np.indices([rows[k] for k in kept])
            places = np.ravel_multi_index([positions[kept.index(k)] for k in op.follows], x.rows)
            x = self.taken(x, self.of_values(places[..., None]))
        elif (order := np.argsort(op.follows).tolist()) != sorted(order):
            first = self.first_row_axis if x.width else 1
            rest = range(first + len(order), len(self.shapes[x.name]))
            name = self.op("Transpose", x.name, perm=[*range(first), *(first + k for k in order), *rest])
            x = self.made(name, x.batch, [x.rows[k] for k in order], x.width)
        x = self.at(x, *(n if k in op.follows else 1 for k, n in enumerate(rows)))
        return self.expanded(x, x.batch, rows) if expand else x
