"""Makes a module's program answer NaN where PyTorch would refuse an index, or float32 could not hold an integer.

A kernel cannot raise an error, and would otherwise take the nearest row. An index that is an input is checked on the
host instead.
"""

from collections.abc import Collection

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.program import Program

_LARGEST_PRODUCT = 2**23  # A sum of two is still exact.


def guarded(program: Program, checked: Collection[str], products: Collection[o.Op]) -> Program:
    """Add the guards. `checked` names the inputs that the host checks. `products` are the products of integers."""
    faults = [
        apply("greater", apply("abs", op), _LARGEST_PRODUCT, place=op.place) for op in program.ops if op in products
    ]
    for op in program.ops:
        if isinstance(op, o.Index) and not _is_safe(op.x, op, checked):
            inside = apply("multiply", apply("greater", op.x, -1), apply("greater", o.size(op.along), op.x))
            faults.append(apply("subtract", 1, inside, place=op.place))
    if not faults:
        return program
    each = (o.Reduce(fault, "max") for fault in faults)
    totals = (
        o.Linear(x, np.ones((1, x.width), np.float32), np.zeros(1, np.float32)) if x.width > 1 else x for x in each
    )
    fault: o.Op = o.constant(0)
    for total in totals:
        fault = apply("add", fault, total)
    results = tuple(apply("where", fault, np.nan, op) for op in program.results)
    return Program(o.Outputs(results) if isinstance(program.output, o.Outputs) else results[0], program.blocks)


def _is_safe(x: o.Op, index: o.Index, checked: Collection[str]) -> bool:
    match x:
        case o.Spread() | o.Reshape() | o.Pick():
            return _is_safe(x.x, index, checked)
        case o.Pointwise(function="where", xs=[o.Pointwise(function="greater"), o.Pointwise(function="add"), own]):
            return _is_safe(own, index, checked)  # As from_the_start writes it.
        case o.Input():
            return x.tensor in checked
        case o.Position():
            return x.axis == index.along
        case o.Constant():
            return isinstance(index.along, int) or not x.values.any()
    return False
