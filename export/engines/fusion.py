"""Rewrites an ONNX file so that TensorRT makes fewer layers of it, and so fewer kernel launches.

Each rewrite would be slower on a CPU, so the bundle does not store the result. The rewrites read no weights, and need
the shapes that a traced file has.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

_UNROLLED = range(5, 9)  # TensorRT unrolls a shorter maximum itself.
_SMALL = 2**19  # Multiplications. That is about two for each thread of a large GPU.
_MIXTURE = 4  # A product that is mixed from so many is summed down again within the same layer.
# TensorRT unrolls a short sum too. A chain of unrolled steps takes minutes to build, unless long sums part them.
_SHORTEST_SUM = 16
_MOST_AXES = 8


def fusible(file: Path) -> bytes:
    model = ir.load(file)
    for rewrite in (_merge_products, _unroll_maxima, _spell_out_products):
        rewrite(model.graph)
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    return bytes(ir.to_proto(model).SerializeToString())


def _merge_products(graph: ir.Graph) -> None:
    """Products of one input become one. TensorRT does not see to that in a network that repeats its layers."""
    siblings = defaultdict(list)
    for node, x, weight in _products(graph):
        siblings[x].append((node, weight))
    for group in siblings.values():
        if len(group) > 1:
            (nodes, weights), new = zip(*group, strict=True), _Nodes()
            x = nodes[0].inputs[0]  # An earlier merge may have replaced it.
            joined, widths = new.add("Concat", *weights, axis=1), [_shape(weight)[1] for weight in weights]
            joined.type, joined.shape = x.type, ir.Shape([_shape(x)[-1], sum(widths)])
            new.add("Split", new.add("MatMul", x, joined), widths, axis=-1, results=len(nodes))
            new.replace(graph, *nodes)


def _unroll_maxima(graph: ir.Graph) -> None:
    """A maximum over a few rows of a product becomes one of separate tensors, which fuses with what follows it."""
    products = {node for node, _, weight in _products(graph) if _shape(weight)[0] >= _SHORTEST_SUM}
    for node in [node for node in graph if node.op_type == "ReduceMax" and len(node.inputs) == 2]:
        x, axes = cast(Any, node.inputs)
        along = axes and ir.convenience.get_const_tensor(axes)
        over_rows = along and along.numpy().tolist() == [1] and node.attributes.get_int("keepdims") == 0
        if over_rows and _source(x) in products and _shape(x) and _shape(x)[1] in _UNROLLED:
            new = _Nodes()
            new.add("Max", *(new.add("Gather", x, row, axis=1) for row in range(_shape(x)[1])))
            new.replace(graph, node)


def _spell_out_products(graph: ir.Graph) -> None:
    """A small product becomes a multiplication and a sum in fp32, which TensorRT fuses with what feeds them."""
    for node, x, weight in _products(graph):
        shape, (inner, width) = _shape(x), _shape(weight)
        mixed = all(user.op_type in ("Mul", "Cast") for user in node.outputs[0].consumers())
        if (
            math.prod(shape) * width <= _SMALL * (_MIXTURE if mixed else 1)
            and inner >= _SHORTEST_SUM
            and len(shape) < _MOST_AXES
        ):
            new = _Nodes()
            factors = _for_each_column(graph, new, x, width), new.add("Transpose", weight)
            new.add("Cast", new.dot(*(new.add("Cast", each, to=ir.DataType.FLOAT) for each in factors)), to=x.dtype)
            new.replace(graph, node)


def _for_each_column(graph: ir.Graph, new: "_Nodes", x: Any, width: int) -> ir.Value:
    """x, with an axis for the product's columns. A LayerNorm joins the product only if each column repeats it."""
    norm, inner = _source(x), _shape(x)[-1]
    is_norm = norm and (norm.op_type, len(norm.outputs)) == ("LayerNormalization", 1)
    if (
        not is_norm
        or norm.attributes.get_int("axis", -1) != -1
        or _shape(norm.outputs[0]) != _shape(x)
        or width < inner
    ):
        return new.add("Unsqueeze", x, [-2])
    before, *affine = norm.inputs
    repeated = new.add("Expand", new.add("Unsqueeze", before, [-2]), [width, inner])
    rows = new.add(norm.op_type, repeated, *affine, **norm.attributes)
    # Its other users read it through one more product, with the identity. A plain slice would split the layer.
    identity = new.add("Constant", value=ir.tensor(np.eye(width, inner, dtype=before.dtype.numpy())))
    new.add("Slice", new.dot(rows, identity), [0], [inner], [-1])
    new.replace(graph, norm)
    return new.add("Cast", rows, to=x.dtype)


def _products(graph: ir.Graph) -> Iterator[tuple[ir.Node, Any, Any]]:
    """Each product of floats with a matrix of weights, or with merged ones; and its two inputs."""
    for node in [node for node in graph if node.op_type == "MatMul"]:
        x, weight = cast(Any, node.inputs)
        parts = source.inputs if (source := weight.producer()) and source.op_type == "Concat" else [weight]
        is_weight = len(_shape(weight)) == 2 and all(part.is_initializer() for part in parts)
        if is_weight and _shape(x) and x.dtype.is_floating_point():
            yield node, x, weight


def _source(x: Any) -> Any:
    """The node that computes it, in whichever precision and shape."""
    node = x.producer()
    return _source(node.inputs[0]) if node and node.op_type in ("Cast", "Reshape") else node


def _shape(x: ir.Value | None) -> tuple[int, ...]:
    """Empty if the file does not say."""
    return x.shape.numpy() if x is not None and x.shape is not None and x.shape.is_static() else ()


class _Nodes(list[ir.Node]):
    def add(self, op: str, *inputs: Any, results: int = 1, **attributes: Any) -> ir.Value:
        """An input that is an integer, or a list of them, becomes a constant."""
        values = [
            self.add("Constant", value=ir.tensor(np.array(x, np.int64))) if isinstance(x, int | list) else x
            for x in inputs
        ]
        self.append(node := ir.node(op, values, attributes, num_outputs=results))
        return node.outputs[0]

    def dot(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.add("ReduceSum", self.add("Mul", a, b), [-1], keepdims=0)

    def replace(self, graph: ir.Graph, *old: ir.Node) -> None:
        """The last node's results take the place, the names and the shapes of the old nodes'."""
        results = [node.outputs[0] for node in old]
        ir.convenience.replace_nodes_and_values(graph, old[0], old, self, results, self[-1].outputs)
        self.clear()
