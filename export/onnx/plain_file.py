"""Wraps a network's ONNX graph in its input encoder and its output scaling, so that it needs none of our code."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from graphkiln.export.onnx.plain_inputs import encoded
from graphkiln.export.onnx.traced import to_onnx
from graphkiln.export.static import capture_at
from graphkiln.runtime.backends.onnxruntime.single_file import SCALED, UNSCALED
from graphkiln.runtime.program.types import lengths
from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.graphs.properties import AssayCodec, PropertyCodec
from graphkiln.runtime.tasks.plain import Plain, PlainTensors
from graphkiln.runtime.tasks.tensors import pad


class _Front(nn.Module):
    """Plain inputs -> the network's, and then the scale, the offset and the mask of its output."""

    def __init__(self, plain: Plain, bucket: Bucket) -> None:
        super().__init__()
        self.plain, self.bucket, self.inner = plain, bucket, plain.codec.forms[bucket.form]
        self.scale = nn.Buffer(torch.tensor(plain.codec.scale, dtype=torch.float32))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, offset, real = encoded(self.plain, dict(zip(self.plain.layout, tensors, strict=True)))
        absent = {name: spec for name, spec in self.inner.items() if name not in inputs}
        inputs |= {
            name: torch.from_numpy(x) for name, x in pad(absent, [], self.bucket.dims, self.bucket.batch).items()
        }
        last: Any = offset, torch.ones(1) > 0 if real is None else real
        return tuple(x.clone() for x in (*(inputs[name] for name in self.inner), self.scale, *last, torch.zeros(1)))


def with_plain_inputs(plain: Plain, network: ir.Model, bucket: Bucket) -> ir.Model:
    model = to_onnx(capture_at(_Front(plain, bucket).eval(), plain.layout, bucket), list(plain.layout), None)
    graph, inner = model.graph, network.graph
    for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        value.name = f"plain.{value.name}"
    for node in graph:
        node.name = f"plain.{node.name}"
    *inner_inputs, scale, offset, real, zero = graph.outputs
    for ours, theirs in zip(inner_inputs, inner.inputs, strict=True):
        theirs.replace_all_uses_with(ours)
    nodes, weights, raw = list(inner), list(inner.initializers.values()), inner.outputs.pop()
    inner.remove(nodes)
    inner.initializers.clear()
    raw.name = UNSCALED
    for value in weights:
        graph.register_initializer(value)
    tape = ir.tape.Tape(graph)
    graph.extend(nodes)
    scaled = tape.op("Add", [tape.op("Where", [real, tape.op("Mul", [raw, scale]), zero]), offset])
    scaled.name, scaled.shape, scaled.type = SCALED, raw.shape, raw.type
    if isinstance(plain, PlainTensors):
        outputs = list(_split(plain, tape, scaled, bucket.batch))
    else:
        outputs = [output := tape.op("Identity", [_results(plain.codec, tape, scaled)])]
        output.name, output.shape, output.type = OUTPUT, ir.Shape(_output_shape(plain, bucket.batch)), raw.type
    graph.outputs[:], graph.name = outputs, bucket.form
    common.NameFixPass()(model)
    common.RemoveUnusedNodesPass()(model)
    return model


def _results(codec: Codec, tape: ir.tape.Tape, outputs: ir.Value) -> ir.Value:
    """`codec.results`, as operators."""

    def constant(value: Any, dtype: str = "int64") -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, dtype))})

    if isinstance(codec, AssayCodec):  # A sigmoid may turn NaN into a probability, so that is added again.
        outputs = tape.op("Add", [tape.op("Sigmoid", [outputs]), tape.op("Sub", [outputs, outputs])])
    if not isinstance(codec, PropertyCodec) or codec.members == 1:
        return outputs
    each, axis = tape.op("Reshape", [outputs, constant([0, codec.members, len(codec.targets)])]), constant([1])
    mean = tape.op("ReduceMean", [each, axis])
    squares = tape.op("ReduceSumSquare", [tape.op("Sub", [each, mean]), axis])
    spread = tape.op("Sqrt", [tape.op("Div", [squares, constant(codec.members - 1, "float32")])])
    return tape.op("Flatten", [tape.op("Concat", [mean, spread], {"axis": 2})])


def _split(plain: PlainTensors, tape: ir.tape.Tape, flat: ir.Value, batch: int) -> Iterator[ir.Value]:
    """Split the network's flat output into the module's outputs. All are float32, so that they can be NaN."""

    def op(operator: str, x: ir.Value, *lists: Any, **attributes: Any) -> ir.Value:
        constants = (tape.op("Constant", [], {"value": ir.tensor(np.array(each, np.int64))}) for each in lists)
        return tape.op(operator, [x, *constants], attributes)

    end = 0
    for name, leaf in plain.outputs.items():
        own = lengths(leaf.axes, plain.dims)
        x = op("Slice", flat, [end], [end := end + math.prod(own)], [1])
        x = op(
            "Transpose",
            op("Reshape", x, [batch, *(own[k] for k in leaf.order)]),
            perm=[0, *(k + 1 for k in leaf.undone)],
        )
        x = op("Reshape", x, plain.shape_of(leaf, batch))
        x.name, x.shape, x.type = name, ir.Shape(plain.shape_of(leaf, batch)), flat.type
        yield x


def _output_shape(plain: Plain, batch: int) -> tuple[int, ...]:
    return tuple(plain.codec.results(np.zeros((batch, *plain.codec.output.shape(plain.dims)))).shape)
