"""A program as an ONNX graph with few layers, operator by operator. It inserts the masks that padding needs.

Every form stores each weight alike, so that the bundle holds one copy for all its files.
"""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from graphkiln.export.onnx.foreign import Converted
from graphkiln.export.onnx.graph import FLOAT, TYPES, described
from graphkiln.export.onnx.layers import Layers
from graphkiln.export.onnx.padded import Tensor
from graphkiln.export.onnx.reductions import Reductions
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes.colours import on_colours
from graphkiln.runtime.program.passes.join import join_inputs, join_layers, join_pools
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks.tensors import Layout, TensorSpec

_OPERATORS = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min"}


def for_onnx(program: Program, layout: Layout, precision: str) -> Program:
    """The program after the rewriting passes that suit this form."""
    if "index0" in layout and precision != "int8":
        program = on_colours(program, sum(name.startswith("pick") for name in layout))
        program = join_pools(join_layers(program))
    return program if precision == "int8" else join_inputs(program, lambda layer: layer.bulk and precision != "fp32")


def has_channels_first(program: Program, layout: Layout) -> bool:
    cubic = (isinstance(op, o.Product) or sum(isinstance(axis, str) for axis in op.axes) > 2 for op in program.ops)
    return "index0" in layout or any(cubic)


def lean_graph(
    program: Program,
    layout: Layout,
    output: TensorSpec,
    bucket: Bucket,
    precision: str,
    *,
    own: bool,
    met: dict[Any, Any],
) -> ir.Model:
    """`own` marks a user's module, in which even entries that are not padding may be NaN or infinite."""
    low = TYPES.get(precision, FLOAT)
    graph = _Translation(layout, bucket, low, channels_first=has_channels_first(program, layout), careful=own)
    graph.met = met
    for op in (op for op in program.ops if not isinstance(op, o.Outputs)):
        graph.add(op)
    names = {f"block{k}": graph.block(op) for k, op in enumerate(program.blocks)}
    answers = (graph.expanded(graph.values[op], bucket.batch) for op in program.results)
    flat = [graph.reshaped(graph.cast(graph.channels_last(x), FLOAT), bucket.batch, -1) for x in answers]
    shape = bucket.batch, *output.shape(bucket.dims)
    names[OUTPUT] = graph.reshaped(graph.op("Concat", *flat, axis=1), *shape)
    inputs = [described(name, spec.dtype, (bucket.batch, *spec.shape(bucket.dims))) for name, spec in layout.items()]
    return graph.model(bucket.form, inputs, described(OUTPUT, "float32", shape), names)


class _Translation(Layers, Reductions):
    def add(self, op: o.Op) -> None:
        self.place = op.place
        if any(isinstance(axis, str) and axis not in self.sizes for axis in op.axes):
            raise Declined("messages between the variables of a factor", op.place)
        self.values[op] = self._translate(op)
        self.note(op)

    def block(self, op: o.Op) -> str:
        x = self.bounded(op)
        return (self.at(x, *self._image(x)) if self.channels_first else x).name

    def _translate(self, op: o.Op) -> Tensor:
        of = self.values.__getitem__
        match op:
            case o.Input():
                return self.input(op)
            case o.Constant():
                return self.of_values(op.values)
            case o.Diagonal():
                nodes = self.of_values(np.arange(n := self.rows(op.axes)[0], dtype=float)[:, None])
                same = self.elementwise("Equal", self.at(nodes, n, 1), self.at(nodes, 1, n))
                same = self.as_type(same, FLOAT)
                return self._joined([same, self.elementwise("Sub", 1, same)])
            case o.Position():
                return self.of_values(np.arange(self.rows(op.axes)[0], dtype=float)[:, None])
            case o.Index():
                return self._index(op)
            case o.Dot() | o.Mix():
                return self._contraction(op)
            case o.Softmax():
                return self._softmax(op)
            case Converted():
                return self._foreign(op)
            case o.Linear():
                return self._linear(op)
            case o.Pointwise(function="relu", xs=[o.Standardise() as x]):
                return self._standardise(x, relu=True)
            case o.Pointwise():
                return self._pointwise(op)
            case o.LayerNorm():
                return self._layer_norm(op)
            case o.Pick() if op.start is not None:
                name = self.op("Slice", of(op.x).name, [op.start], [op.start + op.width], [self.channel_axis])
                return self.like(of(op.x), name, op.width)
            case o.Pick():
                name = self.op("Gather", of(op.x).name, op.columns, axis=self.channel_axis)
                return self.like(of(op.x), name, op.width)
            case o.Join():
                return self._joined(list(map(of, op.xs)))
            case o.Spread():
                return self._spread(of(op.x), op)
            case o.Reshape():
                name = self.channels_last(of(op.x))
                return self.from_channels_last(name, of(op.x).batch, self.rows(op.axes), op.width)
            case o.Gather(x=o.Pick() as part) if self.dense:  # One lookup for m1 and m2 is a layer less in TensorRT.
                self.values[whole := op.changed(x=part.x)] = self.taken(self.bounded(part.x), of(op.index))
                return self._translate(part.changed(x=whole))
            case o.Gather():
                return self.taken(self.bounded(op.x), of(op.index))
            case o.Scatter():
                return self._scatter(op)
            case o.Reduce():
                return self._reduce(op)
            case o.Standardise():
                return self._standardise(op)
            case o.Product() if self.channels_first:
                # A bias has made the padding non-zero, and the product would sum it.
                a, b = (self.expanded(self.as_type(self.bounded(x), self.low), self.batch) for x in (op.a, op.b))
                mask = self._counts(op.axes, (0, 1), None, op.place) or self.of_values(np.ones((1, 1, 1)))
                b = self.elementwise("Mul", b, self.as_type(self.elementwise("Mul", mask, op.scale), self.low))
                return self.like(a, self.op("MatMul", a.name, b.name))
        raise Declined(op.name, op.place)

    def _pointwise(self, op: o.Pointwise) -> Tensor:
        xs, apply = [self._on_rows_of(op, x) for x in op.xs], self.elementwise
        if op.function == "where":
            if truth := self.truths.get(xs[0].name):
                return apply("Where", truth, *self._alike(xs[1:]))
            return apply("Where", apply("Equal", xs[0], 0), *self._alike(xs[:0:-1]))
        x, *rest = self._alike(xs)
        if op.function == "log1p":  # With a term for what the sum has rounded away.
            lost = apply("Div", apply("Sub", x, apply("Sub", total := apply("Add", x, 1), 1)), total)
            return apply("Add", apply("Log", total), apply("Where", apply("Less", apply("Abs", x), 0.5), lost, 0))
        if op.function == "silu":
            return apply("Mul", x, apply("Sigmoid", x))
        if op.function == "leaky_relu":
            if (slope := self.constants.get(rest[0].name)) is not None and slope.size == 1:
                return apply("LeakyRelu", x, alpha=float(slope.item()))
            return self.where(x, x, apply("Mul", x, *rest))
        if op.function == "gelu":
            return apply("Mul", apply("Mul", x, apply("Add", apply("Erf", apply("Div", x, math.sqrt(2))), 1)), 0.5)
        y = apply(_OPERATORS.get(op.function, op.function.title()), x, *rest)
        if op.function in ("greater", "equal"):
            self.truths[(number := self.as_type(y, self.types[x.name])).name] = y
            return number
        return y

    def _index(self, op: o.Index) -> Tensor:
        """Convert to an index that is valid in the padding too."""
        x, [length], apply = self.as_type(self.bounded(op.x), FLOAT), self.rows((op.along,)), self.elementwise
        name = self.op("Cast", apply("Min", self.where(x, x, 0), length - 1).name, to=TensorProto.INT32)
        name, batch = self.reshaped(name, x.batch, *x.rows), x.batch
        if op.within:
            name = self.op("Add", self.op("Mul", self.values[op.within].name, np.int32(length)), name)
            batch = max(batch, self.values[op.within].batch)
        return self.made(name, batch, x.rows, None)

    def _foreign(self, op: Converted) -> Tensor:
        """A foreign operator runs on each item of the batch separately."""
        operands, results = [], []
        for x, fill in zip(op.xs, op.fills.tolist(), strict=True):
            value = self.as_type(self.values[x], FLOAT)
            value = self.expanded(self.where(mask, value, fill) if (mask := self.mask(x.axes)) else value, self.batch)
            operands.append(self.reshaped(self.channels_last(value), self.batch, *value.rows, x.width))
        for k in range(self.batch):
            name = self.inlined(onnx.load_from_string(op.nodes.tobytes()), *(self.op("Gather", x, k) for x in operands))
            results.append(self.op("Reshape", name, (1, *self.rows(op.axes), op.width)))
        return self.from_channels_last(self.op("Concat", *results, axis=0), self.batch, self.rows(op.axes), op.width)
