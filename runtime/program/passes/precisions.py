"""Keeps in fp32 the layers where a lower precision saves little and costs most: the first ones, and a graph's head.

It needs the candidates marked as `bulk`, and changes nothing else.
"""

from graphkiln.runtime.program.operators import Linear, Op
from graphkiln.runtime.program.program import Program


def choose_precisions(program: Program) -> Program:
    learnt: set[Op] = set()  # The values that depend on a linear layer.

    def chosen(op: Op, old: Op) -> Op:
        if isinstance(old, Linear) or not learnt.isdisjoint(old.operands):
            learnt.add(old)
        if isinstance(op, Linear) and op.bulk and not (op.axes and old.operands[0] in learnt):
            return op.changed(bulk=False)
        return op

    return program.rewritten(chosen)
