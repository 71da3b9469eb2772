"""Writes the operators that mix rows, with the masks that keep the padding out."""

from functools import reduce

import numpy as np

from graphkiln.export.onnx.contractions import contracted, labelled
from graphkiln.export.onnx.graph import FLOAT
from graphkiln.export.onnx.padded import Tensor
from graphkiln.export.onnx.values import Values
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes.colours import PAIRS
from graphkiln.runtime.program.types import Axes, Declined, rows_of

_LARGEST_SCATTER = 2**29


class Reductions(Values):
    def _counts(self, axes: Axes, over: tuple[int, ...], counts: o.Op | None, place: str) -> Tensor | None:
        """With 0 for the padding along those axes."""
        if any(isinstance(axes[k], str) and not self.axis_mask(axes[k]) for k in over):
            raise Declined("a reduction along a size that has no mask", place)
        if isinstance(counts, o.Input) and counts.tensor.startswith("size"):
            return self.values[counts]
        parts = [x for x in (self.mask(axes, over), counts and self.as_type(self.bounded(counts), FLOAT)) if x]
        return reduce(lambda a, b: self.elementwise("Mul", a, b), parts) if parts else None

    def _reduce(self, op: o.Reduce) -> Tensor:
        if op.how == "mean" and op.x.axes == PAIRS and isinstance(op.counts, o.Diagonal) and not op.keep:
            # Counting the pairs one by one would take TensorRT two layers more.
            n, apply = self.made(self.op("ReduceSum", "node_mask", [1]), self.batch, (), 1), self.elementwise
            on, off = (self.of_values(each.repeat(op.x.width)) for each in np.eye(2))
            pairs = apply("Mul", n, apply("Add", on, apply("Mul", off, apply("Sub", n, 1))))
            return apply("Div", self._reduce(op.changed(how="sum")), apply("Max", pairs, 1))
        over = o.over(op.x, op.keep)
        x, counts = self.bounded(op.x), self._counts(op.x.axes, over, op.counts, op.place)
        if op.counts and op.counts.width == 1 and op.x in self.infinite and counts:
            x = self.where(counts, x, 0)
        if not op.keep and counts:
            x, counts, over = self.at(x, x.count), self.at(self.expanded(counts, counts.batch, x.rows), x.count), (0,)
        if not over:
            x, counts, over = self.at(x, *x.rows, 1), counts and self.at(counts, *counts.rows, 1), (len(x.rows),)
        return self._reduced(x if op.how == "max" else self.as_type(x, FLOAT), counts, over, op.how, 0)

    def _reduced(self, x: Tensor, counts: Tensor | None, over: tuple[int, ...], how: str, empty: float) -> Tensor:
        rows, width = [n for k, n in enumerate(x.rows) if k not in over], x.width or 0
        if not counts:
            name = self.op(f"Reduce{how.title()}", x.name, [self.first_row_axis + k for k in over], keepdims=0)
            return self.made(name, x.batch, rows, width)
        batch, parts, kind = max(x.batch, counts.batch), counts.width or 0, self.types[x.name]
        several = parts > 1  # Then the parts get an axis before the channels.
        axes = [self.first_row_axis + k + (several and self.channels_first) for k in over]
        wide = self.reshaped(x.name, *self.shape(x.batch, x.rows, *[1] * several, width))
        each = self.reshaped(counts.name, *self.shape(counts.batch, counts.rows, parts, *[1] * several))
        if how == "max":
            if (known := self.constants.get(each)) is None:
                away = self.op(
                    "Where", self.op("Greater", each, 0.0), *(self.constant(x, kind) for x in (0.0, -np.inf))
                )
                some = self.op("Greater", self.op("ReduceMax", each, axes, keepdims=0), 0.0)
            else:
                away = self.constant(np.where(known > 0, 0, -np.inf), kind)
                some = self.op("Greater", known.max(tuple(axes)), 0.0)
            name = self.op("ReduceMax", self.op("Add", wide, away), axes, keepdims=0)
            if empty > -np.inf and (known is None or not known.max(tuple(axes)).all()):
                name = self.op("Where", some, name, self.constant(float(empty), kind))
        else:
            if several and not rows and self.channels_first:
                name = self.op("MatMul", counts.name, self.op("Transpose", x.name, perm=[0, 2, 1]))
            else:
                name = self.op("ReduceSum", self.op("Mul", wide, self.cast(each, kind)), axes, keepdims=0)
            if how == "mean":
                name = self.op("Div", name, self.op("Max", self.op("ReduceSum", each, axes, keepdims=0), 1e-30))
        return Tensor(self.reshaped(name, *self.shape(batch, rows, parts * width)), batch, tuple(rows), parts * width)

    def _standardise(self, op: o.Standardise, *, relu: bool = False) -> Tensor:
        """TensorRT fuses a ReduceSum with its neighbours, and makes a product with the mask two layers of its own.

        Along the last axis ONNX Runtime adds as it does in that product. Along another it drifts on large graphs.
        """
        x, apply = self.as_type(self.bounded(op.x), FLOAT), self.elementwise
        counts = self._counts(op.axes, tuple(range(len(op.axes))), op.counts, op.place)
        counts = self.expanded(counts, counts.batch, x.rows) if counts else self.of_values(np.ones((x.count, 1)))
        x, counts = self.at(x, x.count), self.at(counts, x.count)

        def total(x: Tensor) -> Tensor:
            return self.made(self.op("ReduceSum", x.name, [self.first_row_axis]), x.batch, (1,), x.width)

        def mean(x: Tensor, *, cleared: bool = False) -> Tensor:
            if op.counts and self.channels_first:
                name = self.op("MatMul", x.name, self.reshaped(counts.name, counts.batch, x.count, 1))
                sums = self.made(name, max(x.batch, counts.batch), (1,), x.width)
            else:
                sums = total(x if cleared and not op.counts else apply("Mul", x, counts))
            return apply("Div", sums, apply("Max", total(counts), 1e-30))

        for _ in range(2):  # Again for the first mean's rounding, which a nearly constant channel magnifies.
            x = apply("Sub", x, mean(x))
        if mask := self.mask(op.axes):  # The padding is far from the mean, and would grow without bound.
            x = apply("Mul", x, self.at(self.expanded(mask, mask.batch, self.rows(op.axes)), x.count))
        variance = apply("Add", mean(apply("Mul", x, x), cleared=True), op.epsilon)
        scale = apply("Div", apply("Sqrt", variance), variance)  # NaN if that overflowed.
        return self.at(apply("Mul", apply("Relu", x) if relu else x, scale), *self.rows(op.axes))

    def _softmax(self, op: o.Softmax) -> Tensor:
        x, over = self.as_type(self.values[op.x], FLOAT), o.over(op.x, op.keep)
        x = self.where(mask, x, -np.inf) if (mask := self.mask(op.axes, over)) else x
        if len(axes := [self.first_row_axis + k for k in over]) == 1:
            return self.like(x, self.op("Softmax", x.name, axis=axes[0]))

        def reduced(operator: str, name: str) -> str:
            return self.op(operator, name, axes) if axes else name

        powers = self.op("Exp", self.op("Sub", x.name, reduced("ReduceMax", x.name)))
        return self.like(x, self.op("Div", powers, reduced("ReduceSum", powers)))

    def _contraction(self, op: o.Dot | o.Mix) -> Tensor:
        """It reads each operand from before its broadcast."""

        def source(x: o.Op) -> Tensor:
            if isinstance(x, o.Spread) and x.name != "on_diagonal":
                return self._spread(self.bounded(x.x), x, expand=False)
            return self.bounded(x)

        (a, b), axes = map(source, op.operands), range(len(op.a.axes))
        groups, keep = (op.groups, axes) if isinstance(op, o.Dot) else (op.a.width, op.keep)
        if mask := self.mask(op.a.axes, o.over(op.a, keep)):
            a = self.where(mask, a, 0)
        lengths = self.rows(op.a.axes)
        a = self.expanded(a, a.batch, [a.rows[k] if k in keep or b.rows[k] > 1 else lengths[k] for k in axes])
        both = (labelled(self, x, axes, {"group": groups, "in it": (x.width or 0) // groups}) for x in (a, b))
        y = contracted(self, *both, keep, ["group"] if isinstance(op, o.Dot) else ["group", "in it"])  # type: ignore[call-arg, arg-type]
        return self.expanded(y, y.batch, self.rows(op.axes))

    def _scatter(self, op: o.Scatter) -> Tensor:
        if not (groups := self.groups(op)):
            return self.at(self._scatter_by_comparing(op), *self.rows(op.axes))
        table, mask = groups
        # TensorRT unrolls a short reduction, and so fuses it, only in fp32.
        x, count = self.as_type(self.bounded(op.x), FLOAT), rows_of(op.axes, self.sizes)
        x = self.taken(x, table) if table else self.at(x, x.count // count, count)
        x = self.where(mask, x, 0) if mask and op.x in self.infinite else x
        y = self._reduced(x, mask, (0,), op.how, op.empty)
        return self.at(y, *self.rows(op.axes))

    def _scatter_by_comparing(self, op: o.Scatter) -> Tensor:
        """Each row of the result looks at every row of the index."""
        x, index, count = self.as_type(self.bounded(op.x), FLOAT), self.values[op.index], rows_of(op.axes, self.sizes)
        if count * x.count * (op.width if op.how == "max" else 1) > _LARGEST_SCATTER:
            what = f"a scatter of {x.count:,} rows into {count:,}"
            raise Declined(what, op.place, remedy="lower max_nodes, since with static shapes it needs their product")
        own = self.reshaped(index.name, *self.shape(index.batch, (x.count, 1), 1))
        names = self.op("Equal", own, np.arange(count, dtype=np.int32).reshape(self.shape(1, (1, count), 1)))
        counts = self.made(self.cast(names, FLOAT), index.batch, (x.count, count), 1)
        if mask := self.mask(op.x.axes):
            counts = self.elementwise("Mul", counts, self.at(self.expanded(mask, mask.batch, x.rows), x.count, 1))
        x = self.at(x, x.count, 1)
        apply, selected = self.elementwise, op.x in self.infinite
        if op.how == "max":
            x = self.where(counts, x, 0) if selected else self.expanded(x, x.batch, counts.rows)
            return self._reduced(x, counts, (0,), op.how, op.empty)

        def total(x: Tensor) -> Tensor:
            return contracted(
                self, labelled(self, counts, (0, 1), {}), labelled(self, x, (0, 1), {2: op.width}), [1], [2]
            )

        if not selected:
            return total(x)
        # 0 times infinity would spoil every row. So those are counted apart, and a NaN counts as one of each sign.
        y = total(apply("Where", apply("Less", apply("Abs", x), np.inf), x, 0))
        for test, limit in (("Less", np.inf), ("Greater", -np.inf)):
            y = apply("Add", y, self.where(total(apply("Where", apply(test, x, limit), 0, 1)), limit, 0))
        return y
