"""A foreign operator as ONNX nodes, from PyTorch's exporter. One conversion serves all buckets."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from graphkiln.export.capture.foreign import Foreign, Operation
from graphkiln.export.onnx.traced import to_onnx
from graphkiln.export.static import quiet
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined, Type
from graphkiln.runtime.tasks.tensors import Dims


class _Alone(nn.Module):
    def __init__(self, operation: Operation) -> None:
        super().__init__()
        self.operation = operation

    def forward(self, *values: Tensor) -> Tensor:
        return self.operation(*values)


@dataclass(frozen=True, eq=False, repr=False)
class Converted(o.Op):
    """It takes each operand, and gives the result, as one item's (*sizes, channels)."""

    xs: tuple[o.Op, ...]
    fills: np.ndarray  # For each one's padding.
    nodes: np.ndarray  # The bytes of an ONNX model.
    to: Type

    def infer(self) -> Type:
        return self.to


def converted(program: Program) -> Program:
    def rule(op: o.Op, _: o.Op) -> o.Op:
        if not isinstance(op, Foreign):
            return op
        try:
            nodes = np.frombuffer(_converted(op.operation).SerializeToString(), np.uint8)
        except Exception as error:
            raise Declined(f"the operator {op.name}, which ONNX lacks", op.place, op.operation.line) from error
        fills = [op.operation.fill if leaf.dtype == "float32" else 0 for leaf in op.operation.inputs]
        return Converted(op.xs, np.array(fills, np.float32), nodes, op.type, place=op.place)

    return program.rewritten(rule)


@lru_cache(64)
def _converted(operation: Operation) -> onnx.ModelProto:
    specs = [leaf.spec for leaf in operation.inputs]
    sizes: Dims = {axis: 61 + 2 * k for k, axis in enumerate({str(a): 0 for spec in specs for a in spec.type.axes})}
    dynamic = tuple(dict.fromkeys(range(len(spec.type.axes)), torch.export.Dim.DYNAMIC) for spec in specs)
    with quiet():
        examples = tuple(torch.zeros(spec.shape(sizes)) for spec in specs)
        captured = torch.export.export(_Alone(operation).eval(), examples, dynamic_shapes=(dynamic,))
    model = ir.to_proto(to_onnx(captured, [f"operand{k}" for k in range(len(specs))], ["result"]))
    sequences = {name for node in model.graph.node if "Sequence" in node.op_type for name in node.output}
    for node in model.graph.node:  # Where ONNX has only the first of several results, PyTorch's exporter indexes that.
        if node.op_type == "SequenceAt" and node.input[0] not in sequences and operation.result == 0:
            node.op_type, node.input[:] = "Identity", node.input[:1]
    onnx.checker.check_model(model, full_check=True)
    return model
