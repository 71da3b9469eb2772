"""Dense PPGN as an ONNX graph that TensorRT fuses into few layers, written from the list of steps.

Features are (batch, channels, n, n), so the matrix product needs no transpose. m1 and m2 run as one
product, m4 as one on its joined input, and all blocks share one pooling and one head. Each layer's weights are stored
as a trace stores them, and are joined by constant operators, so that the bundle holds one copy for all its files.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks import steps as s
from graphkiln.runtime.tasks.tensors import Layout

OPSET = 18  # The oldest that has all that is needed, and so the one with most CUDA kernels in ONNX Runtime.
FLOAT = TensorProto.FLOAT
TYPES = {"fp32": FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}


def lean_graph(network: s.Network, layout: Layout, bucket: Bucket, precision: str) -> ir.Model:
    graph = _Graph(bucket.batch, bucket.dims["nodes"], TYPES[precision])
    body, pools, head = s.split_at_pools(network.steps)
    names = {step: f"block{k}" for k, step in enumerate(network.blocks)}
    for step in body:
        value = graph.translate(step)
        graph.values[step] = graph.renamed(value, names[step]) if step in names else value
    x = graph.pool(pools)
    for step in head:
        layers = step.layers[::2] + step.layers[1::2]  # The diagonal's pools come first.
        x = graph.op("Gemm", x, graph.joined(layers, FLOAT), graph.bias(layers, FLOAT))
        x = graph.op("Relu", x) if step.relu else x
    graph.renamed(x, OUTPUT)

    def described(name: str, dtype: str, shape: Sequence[int]) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    inputs = [described(name, spec.dtype, (bucket.batch, *spec.shape(bucket.dims))) for name, spec in layout.items()]
    output = described(OUTPUT, "float32", (bucket.batch, head[-1].width))
    return as_model(helper.make_graph(graph.nodes, "ppgn", inputs, [output], graph.constants))


def as_model(proto: onnx.GraphProto) -> ir.Model:
    model = helper.make_model(
        proto, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10, producer_name="graphkiln"
    )
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))


class _Graph:
    def __init__(self, batch: int, n: int, low: int) -> None:
        self.batch, self.n, self.low = batch, n, low
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.values: dict[s.Step, str] = {}
        self.types: dict[str, int] = {}
        self.both = self.op("Mul", self.reshaped("node_mask", 1, n, 1), self.reshaped("node_mask", 1, 1, n))

    def translate(self, step: s.Step) -> str:
        of, width = self.values.__getitem__, step.width
        match step:
            case s.Pairs():
                return self._input(step)
            case s.Twin():
                kind = self.low if step.layers[0].bulk else FLOAT
                weight = self.op("Concat", *(self.weight(layer, kind) for layer in step.layers), axis=1)
                bias = self.op("Concat", *(self.bias([layer], kind) for layer in step.layers), axis=0)
                y = self.linear(self.cast(of(step.x), kind), weight, bias, 2 * width, 1 + isinstance(step.x, s.Twin))
                return self.op("Relu", y)
            case s.Product():
                left, right = self.op("Split", self.cast(of(step.x), self.low), axis=1, num_outputs=2, outputs=2)
                # A bias has made the padding non-zero, and the product would sum it.
                mask = self.cast(self.op("Mul", self.both, self.constant(float(step.scale))), self.low)
                return self.op("MatMul", left, self.op("Mul", right, mask))
            case s.Linear():
                # In a lower precision, the layer that reads the input stays apart, in fp32.
                kinds, parts = [self.low if layer.bulk else FLOAT for layer in step.layers], []
                for kind in dict.fromkeys(kinds):
                    inputs = [self.cast(of(x), kind) for x, own in zip(step.inputs, kinds, strict=True) if own == kind]
                    layers = [layer for layer, own in zip(step.layers, kinds, strict=True) if own == kind]
                    x, bias = self.op("Concat", *inputs, axis=1), self.bias(layers, kind)
                    parts.append(self.cast(self.linear(x, self.joined(layers, kind), bias, width), self.low))
                y = self.op("Add", *parts) if len(parts) > 1 else parts[0]
                return self.op("Relu", y) if step.relu else y
            case s.Standardise():
                x = self.reshaped(self.cast(of(step.x), FLOAT), width, -1)
                count = self.op("Max", self.sums(self.reshaped(self.both, 1, -1)), self.constant(1.0))
                for _ in range(2):  # Again for the first mean's rounding, which a nearly constant channel magnifies.
                    x = self.op("Sub", x, self.op("Div", self.sums(x), count))
                variance = self.op("Div", self.sums(self.op("Mul", x, x)), count)
                variance = self.op("Add", variance, self.constant(step.epsilon))
                y = self.op("Div", x, self.op("Div", variance, self.op("Sqrt", variance)))  # NaN if that overflowed.
                return self.cleared(self.reshaped(self.op("Relu", y) if step.relu else y, width, self.n, self.n))
        raise NotImplementedError(type(step).__name__)

    def linear(self, x: str, weight: str, bias: str, width: int, groups: int = 1) -> str:
        """ONNX Runtime fuses a convolution with its bias and ReLU, but in this opset that takes no bf16."""
        n, weight = self.n, self.op("Transpose", weight)
        if self.low == FLOAT:
            return self.op("Conv", x, self.op("Reshape", weight, self.constant([width, -1, 1, 1])), bias, group=groups)
        rows = [groups, width // groups] if groups > 1 else [width]
        weight, bias = (self.op("Reshape", each, self.constant([*rows, -1])) for each in (weight, bias))
        y = self.op("Add", self.op("MatMul", weight, self.reshaped(x, *rows[:-1], -1, n * n)), bias)
        return self.reshaped(y, width, n, n)

    def _input(self, step: s.Pairs) -> str:
        n = self.n
        index = self.op("Expand", self.reshaped("index0", 1, n * n), self.constant([self.batch, step.channels, n * n]))
        x = self.op("GatherElements", self.op("Transpose", "table", perm=[0, 2, 1]), index, axis=2)
        if step.distances:
            parts = [x, distance := self.reshaped("distance", 1, n * n)]
            if step.radial:
                logarithm = self.op("Log", self.op("Add", distance, self.constant(1e-3)))
                position = self.op(
                    "Mul", self.op("Sub", logarithm, self.constant(step.low)), self.constant(step.density)
                )
                away = self.op("Sub", position, self.constant(np.arange(step.radial, dtype=float)[:, None]))
                parts += [
                    self.op("Exp", self.op("Neg", self.op("Min", self.op("Mul", away, away), self.constant(30.0))))
                ]
            x = self.op("Concat", *parts, axis=1)
        return self.cleared(self.reshaped(x, -1, n, n))

    def pool(self, pools: Sequence[s.Pool]) -> str:
        """(batch, 2 channels): every block's diagonal, and then every block's rest."""
        n, how = self.n, pools[0].how
        kind = self.types[self.values[pools[0].x]] if how == "max" else FLOAT
        x = self.op("Concat", *(self.cast(self.values[pool.x], kind) for pool in pools[::2]), axis=1)
        nodes = np.arange(n, dtype=float)
        same = self.op("Cast", self.op("Equal", self.constant(nodes[:, None]), self.constant(nodes)), to=FLOAT)
        halves = self.op("Concat", same, self.op("Sub", self.constant(1.0), same), axis=0)
        parts = self.reshaped(self.op("Mul", self.both, self.op("Reshape", halves, self.constant([2, n, n]))), 2, -1)
        if how == "max":
            taken = self.op("Greater", self.reshaped(parts, 2, 1, n * n), self.constant(0.0))
            x = self.op("Where", taken, self.reshaped(x, 1, -1, n * n), self.constant(-np.inf, kind))
            x = self.cast(self.op("ReduceMax", x, self.constant([3]), keepdims=0), FLOAT)
            some = self.op("Greater", self.op("ReduceMax", parts, self.constant([2])), self.constant(0.0))
            return self.reshaped(self.op("Where", some, x, self.constant(0.0)), -1)
        x = self.op("MatMul", parts, self.op("Transpose", self.reshaped(x, -1, n * n), perm=[0, 2, 1]))
        if how == "sum":
            return self.reshaped(self.op("Mul", x, self.constant([[float(pool.scale)] for pool in pools[:2]])), -1)
        count = self.op("Max", self.op("ReduceSum", parts, self.constant([2])), self.constant(1.0))
        return self.reshaped(self.op("Div", x, count), -1)

    def sums(self, x: str) -> str:
        """A product adds in blocks; ONNX Runtime's ReduceSum adds in one run, and drifts on large graphs."""
        return self.op("MatMul", x, self.reshaped(self.both, -1, 1))

    def cleared(self, x: str) -> str:
        return self.op("Where", self.op("Greater", self.both, self.constant(0.0)), x, self.constant(0.0, self.types[x]))

    def weight(self, layer: s.Layer, kind: int) -> str:
        return self.constant(layer.weight.T, kind)

    def joined(self, layers: Sequence[s.Layer], kind: int) -> str:
        return self.op("Concat", *(self.weight(layer, kind) for layer in layers), axis=0)

    def bias(self, layers: Sequence[s.Layer], kind: int) -> str:
        biases = (layer.bias for layer in layers if layer.bias is not None)
        return self.constant(sum(biases, np.zeros(len(layers[0].weight), np.float32)), kind)

    def reshaped(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant([self.batch, *shape]))

    def cast(self, x: str, kind: int) -> str:
        return x if self.types[x] == kind else self.op("Cast", x, to=kind)

    def renamed(self, x: str, name: str) -> str:
        """The last operator's result."""
        self.nodes[-1].output[0], self.types[name] = name, self.types[x]
        return name

    def constant(self, value: Any, kind: int = FLOAT) -> str:
        """Whole numbers are int64."""
        array, name = np.asarray(value), f"constant{len(self.constants)}"
        array = array if array.dtype.kind == "i" else array.astype(helper.tensor_dtype_to_np_dtype(kind))
        self.constants.append(numpy_helper.from_array(array, name))
        self.types[name] = kind
        return name

    def op(self, operator: str, *inputs: str, outputs: int = 1, **attributes: Any) -> Any:
        if operator == "Concat" and len(inputs) == 1:
            return inputs[0]
        names = [f"{operator.lower()}{len(self.nodes)}.{k}" for k in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        like = inputs[1] if operator == "Where" else inputs[0]
        self.types |= dict.fromkeys(names, attributes.get("to", self.types.get(like, FLOAT)))
        return names[0] if outputs == 1 else names
