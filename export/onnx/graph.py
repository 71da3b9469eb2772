"""An ONNX graph in the making."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from graphkiln.runtime.program.steps import derived
from graphkiln.runtime.program.stored import content_key

OPSET = 18  # The oldest that has all that is needed, and so the one with most CUDA kernels in ONNX Runtime.
FLOAT = TensorProto.FLOAT
TYPES = {"fp32": FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_LARGEST_SHAPE = 64  # Shape inference reads the values of a constant up to this size, which may be a shape.
_COMPARISONS = "Equal", "Greater", "Less"


class Graph:
    """Values are referred to by name. `types` has the type of each, and `shapes` the shapes that are known."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.types: dict[str, int] = _Floats()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.place = ""  # The submodule after which the next nodes are named.
        self.met: dict[Any, Any] = {}  # The arrays so far. The graphs of several buckets may share that.
        self._known: dict[Any, str] = {}
        self._unshaped: dict[str, str] = {}

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, unless an equal one exists. An input that is not a name becomes a constant."""
        names = tuple(x if isinstance(x, str) else self.constant(x) for x in inputs)
        if operator == "Concat" and len(names) == 1:
            return names[0]
        if (key := (operator, names, repr(attributes))) not in self._known:
            self._known[key] = name = f"{operator.lower()}{len(self.nodes)}"
            self.nodes.append(
                helper.make_node(operator, names, [name], f"{self.place or 'forward'}/{name}", **attributes)
            )
            like = TensorProto.BOOL if operator in _COMPARISONS else self.types[names[operator == "Where"]]
            self.types[name] = attributes.get("to", like)
        return self._known[key]

    def constant(self, value: Any, kind: int = FLOAT) -> str:
        """Signed whole numbers keep their type. Constants that are equal are one."""
        array = np.asarray(value)
        if (place := (array.ctypes.data, array.shape, array.strides, array.dtype, kind)) not in self.met:
            to = helper.tensor_dtype_to_np_dtype(kind).name
            own = array if array.dtype.kind == "i" else np.asarray(derived("round", array, to=to), order="C")
            self.met[place] = array, own, content_key(own)  # It is kept, so that no other gets its memory.
        _, array, key = self.met[place]
        name = self._known.setdefault(key, f"constant{len(self.constants)}")
        self.constants[name], self.types[name], self.shapes[name] = array, kind, array.shape
        return name

    def inlined(self, model: onnx.ModelProto, *inputs: str) -> str:
        """Copy another graph into this one, and return the name of its single output."""
        graph = onnx.compose.add_prefix(model, f"part{len(self.nodes)}_", rename_nodes=False).graph
        for tensor in graph.initializer:
            self.constants[tensor.name] = onnx.numpy_helper.to_array(tensor)
        given = zip(inputs, graph.input, strict=True)
        self.nodes += [helper.make_node("Identity", [name], [value.name]) for name, value in given]
        for node in graph.node:
            node.name = f"{self.place or 'forward'}/node_{node.op_type.lower()}{len(self.nodes)}"
            self.nodes.append(node)
        return str(graph.output[0].name)

    def cast(self, x: str, kind: int) -> str:
        if self.types[x] == kind:
            return x
        if x in self.constants:
            return self.constant(derived("round", self.constants[x], to="float32"), kind)
        return self.op("Cast", x, to=kind)

    def reshaped(self, x: str, *shape: int) -> str:
        if self.shapes.get(x) == shape:
            return x
        if x in self.constants:
            return self.constant(self.constants[x].reshape(shape), self.types[x])
        if self.shapes.get(x := self._unshaped.get(x, x)) == shape:
            return x
        self._unshaped[name := self.op("Reshape", x, np.array(shape, np.int64))] = x
        self.shapes[name] = shape
        return name

    def model(self, name: str, inputs: Sequence[Any], output: Any, named: Mapping[str, str]) -> ir.Model:
        """Only what the `named` values need is kept. The weights join last, since inferring shapes would copy them."""
        new, made = dict[str, str](), {name for node in self.nodes for name in node.output}
        for wanted, old in named.items():
            if old not in made or new.setdefault(old, wanted) != wanted:
                self.nodes.append(helper.make_node("Identity", [old], [wanted]))
        needed, nodes = set(named), []
        for node in reversed(self.nodes):
            node.output[:] = [new.get(x, x) for x in node.output]
            if not needed.isdisjoint(node.output):
                node.input[:] = [new.get(x, x) for x in node.input]
                needed.update(node.input)
                nodes.append(node)
        used = {key: array for key, array in self.constants.items() if key in needed}
        small = [onnx.numpy_helper.from_array(x, key) for key, x in used.items() if x.size <= _LARGEST_SHAPE]
        weights = [described(key, x.dtype, x.shape) for key, x in used.items() if x.size > _LARGEST_SHAPE]
        proto = helper.make_graph(nodes[::-1], name, [*inputs, *weights], [output], small)
        opsets = [helper.make_opsetid("", OPSET)]
        proto = helper.make_model(proto, opset_imports=opsets, ir_version=10, producer_name="graphkiln")
        model = ir.from_proto(onnx.shape_inference.infer_shapes(proto, strict_mode=True))
        while len(model.graph.inputs) > len(inputs):
            value = model.graph.inputs.pop(len(inputs))
            value.const_value = ir.tensor(np.ascontiguousarray(used[str(value.name)]), name=value.name)
            model.graph.register_initializer(value)
        return model


class _Floats(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return FLOAT


def described(name: str, dtype: Any, shape: Sequence[int]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
