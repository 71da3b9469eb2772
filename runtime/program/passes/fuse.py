"""Fuses into a linear layer the constant factors, the addends and the ReLU that follow it.

That covers batch norms, which are constant factors and addends. The pass needs a simplified program. It leaves alone
any value that a second operator reads.
"""

from typing import Any

import numpy as np

from graphkiln.runtime.program.operators import Constant, Gather, Linear, Op, Pick, Pointwise, Product
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.steps import derived


def fuse(program: Program) -> Program:
    alone: dict[Op, int] = {}  # The values with only one reader, each with its position in the program.

    def fused(op: Op, old: Op) -> Op:
        if isinstance(op, Pointwise):
            for x in sorted((x for x in op.xs if x in alone and x.type == op.type), key=lambda x: -alone[x]):
                if (one := _absorbing(x, op.function, [other for other in op.xs if other is not x])) is not None:
                    op = one
                    break
        elif isinstance(op, Pick) and isinstance(op.x, Gather) and {op.x, op.x.x} <= alone.keys():
            if layer := with_outputs(op.x.x, op.columns):
                op = op.x.changed(x=layer)
        elif isinstance(op, Linear) and not op.bulk and op.groups == 1:  # A lower precision needs the input's range.
            op = _with_its_factor(op)
        if program.uses[old] == 1:
            alone[op] = len(alone)
        return op

    return program.rewritten(fused)


def _absorbing(x: Op, function: str, others: list[Op]) -> Op | None:
    row = _row(others[0]) if others else None
    if isinstance(x, Product) and function == "multiply" and row is not None and row.size == 1:
        return x.changed(scale=x.scale * row.item())
    if not isinstance(x, Linear) or x.relu:
        return None
    if function == "relu":
        return x.changed(relu=True)
    if function == "add" and row is not None:
        return x.changed(bias=derived("add", x.bias, row))
    if function == "add" and others[0].width == x.width and len(x.addends) < 2:
        return x.changed(addends=(*x.addends, others[0]))
    if function == "multiply" and row is not None and not x.addends:
        return x.changed(weight=derived("multiply", x.weight, row[:, None]), bias=derived("multiply", x.bias, row))
    return None


def with_outputs(x: Op, columns: np.ndarray) -> Linear | None:
    """The layer cut down to those outputs, in that order. None if x is not a plain linear layer."""
    if not isinstance(x, Linear) or x.by or x.addends or x.groups > 1:
        return None
    weight, bias = (derived("take", each, positions=columns.tolist(), axis=0) for each in (x.weight, x.bias))
    return x.changed(weight=weight, bias=bias)


def _with_its_factor(op: Linear) -> Linear:
    if isinstance(op.x, Pointwise) and op.x.function == "multiply":
        for x, factor in (op.x.xs, op.x.xs[::-1]):
            if (row := _row(factor)) is not None and x.type == op.x.type:
                return op.changed(x=x, weight=derived("multiply", op.weight, row))
    return op


def _row(x: Op) -> Any:
    """The values of a constant that is one finite row, or else None."""
    return x.values if isinstance(x, Constant) and not x.axes and np.isfinite(x.values).all() else None
