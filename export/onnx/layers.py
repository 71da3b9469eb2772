"""Linear layers and layer norms in ONNX."""

import numpy as np

from graphkiln.export.onnx.graph import FLOAT
from graphkiln.export.onnx.int8 import Quantised
from graphkiln.export.onnx.padded import Tensor
from graphkiln.export.onnx.values import Values
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.types import Declined


class Layers(Values):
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
        """Write the same nodes as Int8Linear."""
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
