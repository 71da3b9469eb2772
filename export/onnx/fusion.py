"""Two rewrites of a traced graph with fixed shapes. Where one applies, TensorRT needs a layer fewer."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

_UNROLLED = range(5, 9)  # TensorRT unrolls a shorter maximum itself.
_MOST_COPIED = 2**15  # Up to this many values, splitting them is as quick as ReduceMax in ONNX Runtime on a CPU.


def merge_products(graph: ir.Graph) -> None:
    """Products of one input with several weights become one product.

    TensorRT does that itself, unless one of the weights is also used alone, as in the first and the last round of a
    network that repeats its layers. Only that case is merged here, since the Split is a copy on a CPU.
    """
    siblings: dict[Any, dict[ir.Node, np.ndarray]] = defaultdict(dict)
    for node in graph:
        weight = _constant(node.inputs[1]) if node.op_type == "MatMul" and _shape(node.inputs[0]) else None
        if weight is not None and weight.ndim == 2:
            siblings[node.inputs[0]][node] = weight
    alone = {hash(weight.tobytes()) for group in siblings.values() if len(group) == 1 for weight in group.values()}
    for x, group in siblings.items():
        nodes, weights = list(group), list(group.values())
        if len(nodes) > 1 and any(hash(weight.tobytes()) in alone for weight in weights):
            widths = [weight.shape[1] for weight in weights]
            joined, sizes = _literal(np.hstack(weights)), _literal(np.array(widths))
            whole = _like(x, [*_shape(x)[:-1], sum(widths)])
            product = ir.node("MatMul", [x, *joined.outputs], outputs=[whole], name=nodes[0].name)
            split = ir.node("Split", [whole, *sizes.outputs], {"axis": -1}, num_outputs=len(nodes))
            _replace(graph, nodes, [joined, sizes, product, split])


def unroll_maxima(graph: ir.Graph) -> None:
    """A maximum over a few rows becomes one of separate tensors, which TensorRT fuses with what follows it."""
    for node in list(graph):
        if node.op_type != "ReduceMax" or len(node.inputs) < 2 or node.attributes.get_int("keepdims") != 0:
            continue
        x, axes = node.inputs
        along = _constant(axes)
        shape = _shape(x) if along is not None and along.tolist() == [1] else ()
        if x is not None and shape and shape[1] in _UNROLLED and math.prod(shape) <= _MOST_COPIED:
            *rows, top = (_like(x, [shape[0], 1, *shape[2:]]) for _ in range(shape[1] + 1))
            split = ir.node("Split", [x], {"axis": 1, "num_outputs": len(rows)}, outputs=rows)
            largest = ir.node("Max", rows, outputs=[top], name=node.name)
            _replace(graph, [node], [split, largest, ir.node("Squeeze", [top, axes])])


def _shape(x: ir.Value | None) -> tuple[int, ...]:
    """Empty if it depends on the values."""
    return x.shape.numpy() if x is not None and x.shape is not None and x.shape.is_static() else ()


def _like(x: ir.Value, shape: list[int]) -> ir.Value:
    return ir.Value(type=x.type, shape=ir.Shape(shape))


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _literal(array: np.ndarray) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(array)})


def _replace(graph: ir.Graph, old: list[ir.Node], new: list[ir.Node]) -> None:
    """The last new node's results take the place, and the names, of the old nodes'."""
    results = [node.outputs[0] for node in old]
    ir.convenience.replace_nodes_and_values(graph, old[0], old, new, results, new[-1].outputs)
