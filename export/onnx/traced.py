"""From a static network to ONNX: convert once with symbolic sizes, then fix them for each bucket."""

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from graphkiln.export.onnx.graph import OPSET
from graphkiln.export.onnx.submodules import name_nodes, origin
from graphkiln.export.static import StaticNetwork, capture, capture_at, quiet
from graphkiln.runtime.errors import WorkFailed
from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks.tensors import Layout


def convert(network: StaticNetwork, bucket: Bucket | None = None) -> ir.Model:
    """The network with symbolic sizes, or a bucket's. Its outputs are "output", then "block0", "block1" and so on."""
    captured = capture_at(network, network.layout, bucket) if bucket else capture(network, network.layout)
    blocks = [f"block{k}" for k in range(len(captured.graph_signature.user_outputs) - 1)]
    return to_onnx(captured, list(network.layout), [OUTPUT, *blocks])


def to_onnx(captured: torch.export.ExportedProgram, inputs: list[str], outputs: list[str] | None) -> ir.Model:
    from onnxscript import optimizer  # Slow to import, and only a traced network needs it.

    with quiet():
        program = torch.onnx.export(
            captured,
            input_names=inputs,
            output_names=outputs,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model
    optimizer.inline(model)
    name_nodes(model)
    # No size limit here: transposed weights are folded once, for all buckets to share.
    optimizer.fold_constants(model, input_size_limit=2**31, output_size_limit=2**31)
    common.RemoveUnusedNodesPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    # The exporter's notes hold stack traces, with the paths of this machine.
    common.ClearMetadataAndDocStringPass()(model)
    model.producer_name, model.producer_version = "graphkiln", None
    return model


def specialise(symbolic: ir.Model, layout: Layout, bucket: Bucket) -> ir.Model:
    """A copy in which every dimension is a constant. The blocks keep their names, but are no outputs."""
    from onnxscript import optimizer

    model = symbolic.clone()
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    for value, spec in zip(model.graph.inputs, layout.values(), strict=True):
        value.shape = ir.Shape((bucket.batch, *spec.shape(bucket.dims)))
    optimizer.fold_constants(model, onnx_shape_inference=True, output_size_limit=4096)
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    while len(model.graph.outputs) > 1:
        model.graph.outputs.pop()
    for node in model.graph:
        for value in node.outputs:
            value.metadata_props.clear()
            if value.shape is None or not value.shape.is_static():
                raise WorkFailed(
                    f"the operator {node.op_type}, in {origin(node.name or '')}, gives a shape that depends on the "
                    f"values ({value.shape} in {bucket.name}); use a mask and torch.where in place of a boolean index"
                )
    return model


def block_names(symbolic: ir.Model) -> tuple[str, ...]:
    return tuple(str(value.name) for value in symbolic.graph.outputs[1:])
