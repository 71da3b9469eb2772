"""A program as an ONNX graph with few layers, operator by operator. It inserts the masks that padding needs.

Every form stores each weight alike, so that the bundle holds one copy for all its files.
"""

import math
from functools import reduce

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from graphkiln.export.onnx.contractions import contracted, labelled
from graphkiln.export.onnx.foreign import Converted
from graphkiln.export.onnx.graph import FLOAT, TYPES, described
from graphkiln.export.onnx.int8 import Quantised
from graphkiln.export.onnx.padded import Tensor
from graphkiln.export.onnx.tables import Tables
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes.colours import PAIRS, on_colours
from graphkiln.runtime.program.passes.join import join_inputs, join_layers, join_pools
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Axes, Declined, rows_of
from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks.tensors import Layout, TensorSpec

_OPERATORS = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min"}
_LARGEST_SCATTER = 2**29
_UNBOUNDED = "divide", "sqrt", "exp", "log", "log1p"  # They may make NaN or infinity of the padding.


def for_onnx(program: Program, layout: Layout, precision: str) -> Program:
    """With the passes that suit this form."""
    if "index0" in layout and precision != "int8":
        program = on_colours(program, sum(name.startswith("pick") for name in layout))
        program = join_pools(join_layers(program))
    return program if precision == "int8" else join_inputs(program, lambda layer: layer.bulk and precision != "fp32")


def has_channels_first(program: Program, layout: Layout) -> bool:
    cubic = (isinstance(op, o.Product) or sum(isinstance(axis, str) for axis in op.axes) > 2 for op in program.ops)
    return "index0" in layout or any(cubic)


def lean_graph(program: Program, layout: Layout, output: TensorSpec, bucket: Bucket, precision: str) -> ir.Model:
    graph = _Translation(layout, bucket, TYPES.get(precision, FLOAT), has_channels_first(program, layout))
    for op in (op for op in program.ops if not isinstance(op, o.Outputs)):
        graph.add(op)
    names = {f"block{k}": graph.block(op) for k, op in enumerate(program.blocks)}
    answers = (graph.expanded(graph.values[op], bucket.batch) for op in program.results)
    flat = [graph.reshaped(graph.cast(graph.channels_last(x), FLOAT), bucket.batch, -1) for x in answers]
    shape = bucket.batch, *output.shape(bucket.dims)
    names[OUTPUT] = graph.reshaped(graph.op("Concat", *flat, axis=1), *shape)
    inputs = [described(name, spec.dtype, (bucket.batch, *spec.shape(bucket.dims))) for name, spec in layout.items()]
    return graph.model(bucket.form, inputs, described(OUTPUT, "float32", shape), names)


class _Translation(Tables):
    def __init__(self, layout: Layout, bucket: Bucket, low: int, channels_first: bool) -> None:
        super().__init__(layout, bucket, channels_first=channels_first)
        self.low, self.dense = low, bucket.form == "dense" and "index0" in layout
        self.values: dict[o.Op, Tensor] = {}
        self.truths: dict[str, Tensor] = {}  # From a comparison's number to its truth value.
        self.unbounded: set[o.Op] = set()
        self.infinite: set[o.Op] = (
            set()
        )  # Even in real rows, as an attention's mask is. A broadcast brings that to the padding.

    def add(self, op: o.Op) -> None:
        self.place = op.place
        if any(isinstance(axis, str) and axis not in self.sizes for axis in op.axes):
            raise Declined("messages between the variables of a factor", op.place)
        self.values[op] = self._translate(op)
        inherits = not isinstance(op, o.Reduce | o.Scatter) and not self.unbounded.isdisjoint(op.operands)
        infinite = isinstance(op, o.Constant) and not np.isfinite(op.values).all()
        infinite |= isinstance(op, o.Input) and op.tensor.startswith("input")  # A module's own tensors hold anything.
        if infinite := infinite or (
            not isinstance(op, o.Linear | o.Softmax | o.Index) and not self.infinite.isdisjoint(op.operands)
        ):
            self.infinite.add(op)
        # Clearing the input's padding by a selection, and not by a product, is a layer less in TensorRT.
        looked_up = isinstance(op, o.Gather) and isinstance(op.x, o.Input) and op.axes == PAIRS and self.dense
        makes = isinstance(op, o.Softmax | Converted) or (isinstance(op, o.Pointwise) and op.function in _UNBOUNDED)
        if (infinite or inherits or looked_up or makes) and op.type.indexes is None:
            self.unbounded.add(op)

    def bounded(self, op: o.Op) -> Tensor:
        """Its padding is then finite, so that a product with a mask clears it."""
        if op in self.unbounded and (mask := self.mask(op.axes)):
            self.values[op] = self.where(mask, self.values[op], 0)
            self.unbounded.remove(op)
        return self.values[op]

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

    def _image(self, x: Tensor) -> tuple[int, int]:
        """Its rows along two axes."""
        return math.prod(x.rows[:-1]), math.prod(x.rows[-1:])

    def _linear(self, op: o.Linear) -> Tensor:
        kind = self.low if op.bulk else FLOAT
        if isinstance(op.x, o.Join) and op.x not in self.unbounded:
            x = self._joined([self.values[part] for part in op.x.xs], kind)
        else:
            x = self.as_type(self.bounded(op.x), kind)
        if isinstance(op, Quantised):
            y = self._quantised(op, x)
        elif op.by:
            y = self._stacked(op, x, kind)
        elif self.channels_first and op.axes:
            y = self._convolved(op, x, kind)
        else:
            weight, bias = (self.constant(each, kind) for each in (op.whole_weight.T, op.bias))
            name = self.op("MatMul", x.name, weight) if op.axes else self.op("Gemm", x.name, weight, bias)
            y = self.like(x, self.op("Add", name, bias) if op.axes and op.bias.any() else name, op.width)
        for addend in (
            self.at(self.values[each], *(y.rows if each.axes else [1] * len(y.rows))) for each in op.addends
        ):
            both = [y, self.as_type(addend, kind)] if self.channels_first and op.bulk else self._alike([y, addend])
            y = self.elementwise("Add", *both)
        return self.at(self.elementwise("Relu", y) if op.relu else y, *x.rows)

    def _convolved(self, op: o.Linear, x: Tensor, kind: int) -> Tensor:
        """ONNX Runtime fuses a convolution with its bias and ReLU, but in this opset that takes no bf16."""
        # A joined layer is stored in its parts, as the colour form has them.
        joined = op.x.xs if isinstance(op.x, o.Join) and op.groups == 1 else [op.x]
        parts = np.hsplit(op.weight, np.cumsum([x.width for x in joined[:-1]], dtype=int))
        weight = self.op("Concat", *(self.constant(part[..., None, None], kind) for part in parts), axis=1)
        bias = self.constant(op.bias, kind)
        if self.low == FLOAT:
            image = self.at(x, *self._image(x))
            name = self.op("Conv", image.name, weight, *[bias] * bool(op.bias.any()), group=op.groups)
            return self.like(image, name, op.width)
        rows = [op.groups, op.width // op.groups] if op.groups > 1 else [op.width]
        weight, bias = (self.op("Reshape", each, [*rows, -1]) for each in (weight, bias))
        name = self.op("MatMul", weight, self.reshaped(x.name, x.batch, *rows[:-1], op.weight.shape[1], x.count))
        return self.like(x, self.reshaped(self.op("Add", name, bias), x.batch, op.width, *x.rows), op.width)

    def _quantised(self, op: Quantised, x: Tensor) -> Tensor:
        """As Int8Linear does."""
        name = self.reshaped(self.channels_last(x), x.batch * x.count, op.x.width)
        name = self.op("Add", self.op("Mul", name, op.factor), op.shift)
        for operator in ("QuantizeLinear", "DequantizeLinear"):
            name = self.op(operator, name, 1.0, np.int8(0))
        weight = self.op("DequantizeLinear", op.whole, op.scale, np.zeros(op.width, np.int8), axis=1)
        name = self.op("Add", self.op("MatMul", name, weight), op.offset)
        return self.from_channels_last(name, x.batch, x.rows, op.width)

    def _stacked(self, op: o.Linear, x: Tensor, kind: int) -> Tensor:
        """As one product for each layer of the stack, which must take its rows in turn."""
        count, by = len(op.weight), self.constants.get(self.values[op.by or op].name)
        if by is None or x.count % count or not np.array_equal(by.ravel(), np.arange(count).repeat(x.count // count)):
            raise Declined("this stack of layers", op.place)
        runs = self.reshaped(self.channels_last(x), x.batch, count, x.count // count, op.x.width)
        runs = self.op("Transpose", runs, perm=[1, 0, 2, 3]) if x.batch > 1 else runs
        y = self.op("MatMul", self.reshaped(runs, count, -1, op.x.width), self.constant(op.weight.swapaxes(1, 2), kind))
        y = self.op("Add", y, self.constant(op.bias[:, None], kind)) if op.bias.any() else y
        if x.batch > 1:
            y = self.op("Transpose", self.reshaped(y, count, x.batch, -1, op.width), perm=[1, 0, 2, 3])
        return self.from_channels_last(y, x.batch, x.rows, op.width)

    def _layer_norm(self, op: o.LayerNorm) -> Tensor:
        x, apply = self.as_type(self.bounded(op.x), FLOAT), self.elementwise
        if not self.channels_first:
            return self.like(x, self.op("LayerNormalization", x.name, op.weight, op.bias, axis=-1, epsilon=op.epsilon))
        x = apply("Sub", x, self.like(x, self.op("ReduceMean", x.name, [1]), 1))
        variance = self.like(x, self.op("ReduceMean", apply("Mul", x, x).name, [1]), 1)
        gain, bias = (self.of_values(each.reshape(*[1] * len(x.rows), -1)) for each in (op.weight, op.bias))
        standard = apply("Div", x, apply("Sqrt", apply("Add", variance, op.epsilon)))
        return apply("Add", apply("Mul", standard, gain), bias)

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

    def _index(self, op: o.Index) -> Tensor:
        """What stands in the padding is a valid index too."""
        x, [length], apply = self.as_type(self.bounded(op.x), FLOAT), self.rows((op.along,)), self.elementwise
        name = self.op("Cast", apply("Min", self.where(x, x, 0), length - 1).name, to=TensorProto.INT32)
        name, batch = self.reshaped(name, x.batch, *x.rows), x.batch
        if op.within:
            name = self.op("Add", self.op("Mul", self.values[op.within].name, np.int32(length)), name)
            batch = max(batch, self.values[op.within].batch)
        return self.made(name, batch, x.rows, None)

    def _contraction(self, op: o.Dot | o.Mix) -> Tensor:
        """It reads each operand from before its broadcast."""

        def source(x: o.Op) -> Tensor:
            if isinstance(x, o.Spread) and x.name != "on_diagonal":
                return self._spread(self.bounded(x.x), x, expand=False)
            return self.bounded(x)

        (a, b), axes = map(source, op.operands), range(len(op.a.axes))
        groups, keep = (op.groups, axes) if isinstance(op, o.Dot) else (op.a.width, op.keep)
        if mask := self.mask(op.a.axes, [k for k in axes if k not in keep]):
            a = self.where(mask, a, 0)
        lengths = self.rows(op.a.axes)
        a = self.expanded(a, a.batch, [a.rows[k] if k in keep or b.rows[k] > 1 else lengths[k] for k in axes])
        both = (labelled(self, x, axes, {"group": groups, "in it": (x.width or 0) // groups}) for x in (a, b))
        y = contracted(self, *both, keep, ["group"] if isinstance(op, o.Dot) else ["group", "in it"])  # type: ignore[call-arg, arg-type]
        return self.expanded(y, y.batch, self.rows(op.axes))

    def _softmax(self, op: o.Softmax) -> Tensor:
        x, over = self.as_type(self.values[op.x], FLOAT), [k for k in range(len(op.axes)) if k not in op.keep]
        x = self.where(mask, x, -np.inf) if (mask := self.mask(op.axes, over)) else x
        if len(axes := [self.first_row_axis + k for k in over]) == 1:
            return self.like(x, self.op("Softmax", x.name, axis=axes[0]))

        def reduced(operator: str, name: str) -> str:
            return self.op(operator, name, axes) if axes else name

        powers = self.op("Exp", self.op("Sub", x.name, reduced("ReduceMax", x.name)))
        return self.like(x, self.op("Div", powers, reduced("ReduceSum", powers)))

    def _foreign(self, op: Converted) -> Tensor:
        """Item by item."""
        operands, results = [], []
        for x, fill in zip(op.xs, op.fills.tolist(), strict=True):
            value = self.as_type(self.values[x], FLOAT)
            value = self.expanded(self.where(mask, value, fill) if (mask := self.mask(x.axes)) else value, self.batch)
            operands.append(self.reshaped(self.channels_last(value), self.batch, *value.rows, x.width))
        for k in range(self.batch):
            name = self.inlined(onnx.load_from_string(op.nodes.tobytes()), *(self.op("Gather", x, k) for x in operands))
            results.append(self.op("Reshape", name, (1, *self.rows(op.axes), op.width)))
        return self.from_channels_last(self.op("Concat", *results, axis=0), self.batch, self.rows(op.axes), op.width)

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
        if op.how == "max":
            return self._reduced(self.expanded(x, x.batch, counts.rows), counts, (0,), op.how, op.empty)
        return contracted(self, labelled(self, counts, (0, 1), {}), labelled(self, x, (0, 1), {2: op.width}), [1], [2])

    def _scatter(self, op: o.Scatter) -> Tensor:
        if not (groups := self.groups(op)):
            return self.at(self._scatter_by_comparing(op), *self.rows(op.axes))
        table, mask = groups
        # TensorRT unrolls a short reduction, and so fuses it, only in fp32.
        x, count = self.as_type(self.bounded(op.x), FLOAT), rows_of(op.axes, self.sizes)
        x = self.taken(x, table) if table else self.at(x, x.count // count, count)
        y = self._reduced(x, mask, (0,), op.how, op.empty)
        return self.at(y, *self.rows(op.axes))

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
        over = tuple(k for k in range(len(op.x.axes)) if k not in op.keep)
        x, counts = self.bounded(op.x), self._counts(op.x.axes, over, op.counts, op.place)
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
