"""Dense PPGN as an ONNX graph that TensorRT fuses into few layers, written from the list of steps.

Features are (batch, channels, pairs), so the matrix product needs a reshape and no transpose. m1 and m2 run as one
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
    proto = helper.make_graph(graph.nodes, "ppgn", inputs, [output], graph.constants)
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
        rows, columns = (self.reshaped("node_mask", *shape) for shape in ((1, n, 1), (1, 1, n)))
        self.both = self.reshaped(self.op("Mul", rows, columns), 1, n * n)
        self.real = self.op("Greater", self.both, self.constant(0.0))

    def translate(self, step: s.Step) -> str:
        of, n, width = self.values.__getitem__, self.n, step.width
        match step:
            case s.Pairs():
                return self._input(step)
            case s.Twin():
                kind = self.low if step.layers[0].bulk else FLOAT
                weights = [self.weight(layer, kind) for layer in step.layers]
                weight = self.op("Transpose", self.op("Concat", *weights, axis=1))
                bias = self.op("Concat", *(self.bias([layer], kind) for layer in step.layers), axis=0)
                x = self.cast(of(step.x), kind)
                if isinstance(step.x, s.Twin):
                    weight, x = (
                        self.op("Reshape", weight, self.constant([2, width, -1])),
                        self.reshaped(x, 2, -1, n * n),
                    )
                shape = [2, width, 1] if isinstance(step.x, s.Twin) else [2 * width, 1]
                y = self.op("Add", self.op("MatMul", weight, x), self.op("Reshape", bias, self.constant(shape)))
                return self.op("Relu", y)
            case s.Product():
                # A bias has made the padding non-zero, and the product would sum it.
                x = self.cleared(self.reshaped(self.cast(of(step.x), self.low), 2 * width, n * n))
                left, right = self.op("Split", self.reshaped(x, 2 * width, n, n), axis=1, num_outputs=2, outputs=2)
                y = self.reshaped(self.op("MatMul", left, right), width, n * n)
                return y if step.scale == 1 else self.op("Mul", y, self.constant(step.scale, self.low))
            case s.Linear():
                # In a lower precision, the layer that reads the input stays apart, in fp32.
                kinds = [self.low if layer.bulk else FLOAT for layer in step.layers]
                total = self.op("Reshape", self.bias(step.layers, kinds[0]), self.constant([width, 1]))
                for kind in dict.fromkeys(kinds):
                    own = [k for k in range(len(kinds)) if kinds[k] == kind]
                    x = self.op("Concat", *(self.cast(of(step.inputs[k]), kind) for k in own), axis=1)
                    weight = self.op("Transpose", self.joined([step.layers[k] for k in own], kind))
                    total = self.op("Add", self.op("MatMul", weight, x), self.cast(total, kind))
                return self.op("Relu", total) if step.relu else total
            case s.Standardise():
                count = self.op("Max", self.sums(self.both, self.both), self.constant(1.0))
                x = self.cast(of(step.x), FLOAT)
                for _ in range(2):  # Again for the first mean's rounding, which a nearly constant channel magnifies.
                    x = self.op("Sub", x, self.op("Div", self.sums(x, self.both), count))
                variance = self.op("Div", self.sums(self.op("Mul", x, x), self.both), count)
                y = self.op("Div", x, self.op("Sqrt", self.op("Add", variance, self.constant(step.epsilon))))
                return self.cleared(self.op("Relu", y) if step.relu else y)
        raise NotImplementedError(type(step).__name__)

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
        return self.cleared(x)

    def pool(self, pools: Sequence[s.Pool]) -> str:
        """(batch, 2 channels): every block's diagonal, and then every block's rest."""
        n, how = self.n, pools[0].how
        kind = self.types[self.values[pools[0].x]] if how == "max" else FLOAT
        x = self.op("Concat", *(self.cast(self.values[pool.x], kind) for pool in pools[::2]), axis=1)
        nodes = np.arange(n, dtype=float)
        same = self.op("Cast", self.op("Equal", self.constant(nodes[:, None]), self.constant(nodes)), to=FLOAT)
        halves = self.op("Concat", same, self.op("Sub", self.constant(1.0), same), axis=0)
        parts = self.op("Mul", self.both, self.op("Reshape", halves, self.constant([2, n * n])))  # (batch, 2, pairs)
        if how == "max":
            taken = self.op("Greater", self.reshaped(parts, 2, 1, n * n), self.constant(0.0))
            x = self.op("Where", taken, self.reshaped(x, 1, -1, n * n), self.constant(-np.inf, kind))
            x = self.cast(self.op("ReduceMax", x, self.constant([3]), keepdims=0), FLOAT)
            some = self.op("Greater", self.op("ReduceMax", parts, self.constant([2])), self.constant(0.0))
            return self.reshaped(self.op("Where", some, x, self.constant(0.0)), -1)
        x = self.op("MatMul", parts, self.op("Transpose", x, perm=[0, 2, 1]))
        if how == "sum":
            return self.reshaped(self.op("Mul", x, self.constant([[float(pool.scale)] for pool in pools[:2]])), -1)
        count = self.op("Max", self.op("ReduceSum", parts, self.constant([2])), self.constant(1.0))
        return self.reshaped(self.op("Div", x, count), -1)

    def sums(self, x: str, weights: str) -> str:
        """A product adds in blocks; ONNX Runtime's ReduceSum adds in one run, and drifts on large graphs."""
        return self.op("MatMul", x, self.reshaped(weights, self.n * self.n, 1))

    def cleared(self, x: str) -> str:
        return self.op("Where", self.real, x, self.constant(0.0, self.types[x]))

    def weight(self, layer: s.Layer, kind: int) -> str:
        return self.constant(layer.weight.T, kind)

    def joined(self, layers: Sequence[s.Layer], kind: int) -> str:
        return self.op("Concat", *(self.weight(layer, kind) for layer in layers), axis=0)

    def bias(self, layers: Sequence[s.Layer], kind: int) -> str:
        return self.constant(np.sum([layer.bias for layer in layers if layer.bias is not None], axis=0), kind)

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
