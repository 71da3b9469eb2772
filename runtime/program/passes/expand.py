"""Writes Softmax and Mix as reductions and pointwise functions, for a backend that fuses those by itself."""

from typing import Any

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program


def expand_attention(program: Program) -> Program:
    def expanded(op: o.Op, _: o.Op) -> o.Op:
        at: dict[str, Any] = {"place": op.place}
        if isinstance(op, o.Mix):
            shares = np.arange(op.width) // (op.width // op.a.width)
            a = op.a if op.a.width in (1, op.width) else o.pick(op.a, shares, **at)
            return o.Reduce(o.apply("multiply", a, op.x, **at), "sum", op.keep, **at)
        if isinstance(op, o.Softmax):
            top = o.Spread(o.Reduce(op.x, "max", op.keep, **at), op.axes, op.keep, **at)
            powers = o.apply("exp", o.apply("subtract", op.x, top, **at), **at)
            return o.apply("divide", powers, top.changed(x=o.Reduce(powers, "sum", op.keep, **at)), **at)
        return op

    return program.rewritten(expanded)
