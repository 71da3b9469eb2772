"""An ONNX graph in the making, for a network that is written from its list of steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

OPSET = 18  # The oldest that has all that is needed, and so the one with most CUDA kernels in ONNX Runtime.
FLOAT = TensorProto.FLOAT
TYPES = {"fp32": FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_LARGEST_SHAPE = 64  # Shape inference reads the values of a constant up to this size, which may be a shape.


class Graph:
    """Values are known by their names. `types` has the type of each one that is real."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.types: dict[str, int] = {}
        self._known: dict[Any, Any] = {}

    def op(self, operator: str, *inputs: str, outputs: int = 1, **attributes: Any) -> Any:
        """What has been computed before is not computed again."""
        if operator == "Concat" and len(inputs) == 1:
            return inputs[0]
        if (key := (operator, inputs, repr(attributes))) in self._known:
            return self._known[key]
        names = [f"{operator.lower()}{len(self.nodes)}.{k}" for k in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        like = inputs[1] if operator == "Where" else inputs[0]
        self.types |= dict.fromkeys(names, attributes.get("to", self.types.get(like, FLOAT)))
        return self._known.setdefault(key, names[0] if outputs == 1 else names)

    def constant(self, value: Any, kind: int = FLOAT) -> str:
        """Signed whole numbers keep their type. Small constants that are equal are one."""
        array, name = np.asarray(value), f"constant{len(self.constants)}"
        array = array if array.dtype.kind == "i" else array.astype(helper.tensor_dtype_to_np_dtype(kind), copy=False)
        if array.size <= _LARGEST_SHAPE:
            name = self._known.setdefault((array.dtype, array.shape, array.tobytes()), name)
        self.constants[name], self.types[name] = array, kind
        return name

    def cast(self, x: str, kind: int) -> str:
        return x if self.types[x] == kind else self.op("Cast", x, to=kind)

    def renamed(self, x: str, name: str) -> str:
        """The last operator's result."""
        self.nodes[-1].output[0], self.types[name] = name, self.types[x]
        return name

    def model(self, name: str, inputs: Sequence[Any], output: Any) -> ir.Model:
        """The weights join it after its shapes are inferred, which would copy them several times."""
        large = {key: array for key, array in self.constants.items() if array.size > _LARGEST_SHAPE}
        small = [onnx.numpy_helper.from_array(x, key) for key, x in self.constants.items() if key not in large]
        weights = [described(key, array.dtype, array.shape) for key, array in large.items()]
        model = as_model(helper.make_graph(self.nodes, name, [*inputs, *weights], [output], small))
        while len(model.graph.inputs) > len(inputs):
            value = model.graph.inputs.pop(len(inputs))
            value.const_value = ir.tensor(large[str(value.name)], name=value.name)
            model.graph.register_initializer(value)
        return model


def described(name: str, dtype: Any, shape: Sequence[int]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def as_model(proto: onnx.GraphProto) -> ir.Model:
    model = helper.make_model(
        proto, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10, producer_name="graphkiln"
    )
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))
