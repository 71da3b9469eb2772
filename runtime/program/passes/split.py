"""Cuts a linear layer where its input is joined or its output is cut apart, so that neither is ever copied.

Each part of an input is then multiplied before it is gathered or spread, when it has the fewest rows.
It needs a fused program.
"""

from collections import defaultdict

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes.fuse import with_outputs
from graphkiln.runtime.program.program import Program

_NARROW = 8  # Up to this width, a part costs less to copy than to give a layer of its own.


def split_inputs(program: Program) -> Program:
    def split(op: o.Op, old: o.Op) -> o.Op:
        if not (isinstance(op, o.Linear) and isinstance(op.x, o.Join) and op.axes and not op.by and op.groups == 1):
            return op
        weights = np.hsplit(op.weight, np.cumsum([x.width for x in op.x.xs[:-1]]))
        *parts, (last, own) = sorted(zip(op.x.xs, weights, strict=True), key=lambda x: not isinstance(x[0], o.Spread))
        if last.width <= _NARROW:
            return op
        terms = op.addends
        for x, weight in parts:
            part = {"weight": weight, "bias": np.zeros_like(op.bias), "relu": False}
            if isinstance(x, o.Spread) and len(terms) < 2:
                terms = *terms, x.changed(x=op.changed(x=x.x, addends=(), **part))
            else:
                terms = (op.changed(x=x, addends=terms, **part),)
        return op.changed(x=last, weight=own, addends=terms)

    return program.rewritten(split)


def split_outputs(program: Program) -> Program:
    """Give each Pick a layer of its own, if only Picks read a layer and that adds no outputs."""
    picked = defaultdict[o.Op, list[int]](list)
    for op in program.ops:
        if isinstance(op, o.Pick):
            picked[op.x].append(op.width)

    def split(op: o.Op, old: o.Op) -> o.Op:
        if not isinstance(op, o.Pick):
            return op
        widths = picked[old.operands[0]]
        if len(widths) < program.uses[old.operands[0]] or sum(widths) > op.x.width:
            return op
        return with_outputs(op.x, op.columns) or op

    return program.rewritten(split)
