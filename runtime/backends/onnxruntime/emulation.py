"""Runs an fp16 or bf16 ONNX file on any CPU, with the rounding and the overflow of the real thing.

ONNX Runtime has few CPU kernels for these types. Left to itself it refuses bf16, and for fp16 computes in
fp32 without rounding in between, which hides an overflow. Here each operator computes in fp32 and its
result is rounded, which is what a GPU does too, unless it fuses operators and rounds less.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.store.bundle import Bucket

_LOW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT = ir.DataType.FLOAT
_NEVER_ROUND = {"Reshape", "Transpose", "Gather", "Slice", "Concat", "Pad", "Relu", "Where", "ReduceMax", "Unsqueeze"}


class Emulation(OnnxRuntimeCpu):
    name = "emulation"

    def model_bytes(self, bucket: Bucket) -> bytes:
        return emulated(ir.load(self.bundle.onnx_file(bucket, self.precision)))


def emulated(model: ir.Model) -> bytes:
    for value in model.graph.initializers.values():
        if value.const_value is not None and value.dtype in _LOW:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
            value.type = ir.TensorType(_FLOAT)
    for node in list(model.graph):
        for value in node.outputs:
            if (low := value.dtype) in _LOW:
                value.type = ir.TensorType(_FLOAT)
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
                if node.op_type not in _NEVER_ROUND:
                    _round(node, value, low)
    return ir.to_proto(model).SerializeToString()


def _round(node: ir.Node, value: ir.Value, dtype: ir.DataType) -> None:
    """The rounded value takes over the name, since it may be a block's."""
    name, uses = value.name, list(value.uses())
    value.name = f"{name}.exact"
    down = ir.node("Cast", [value], {"to": dtype}, outputs=[ir.Value(name=f"{name}.low")])
    up = ir.node("Cast", down.outputs, {"to": _FLOAT}, outputs=[ir.Value(name=name)])
    node.append([down, up])
    for user, index in uses:
        user.replace_input_with(index, up.outputs[0])
