"""Rewritings of a program. Each keeps its answers, up to rounding, and says what it needs."""

from graphkiln.runtime.program.passes.fuse import fuse
from graphkiln.runtime.program.passes.precisions import choose_precisions
from graphkiln.runtime.program.passes.simplify import simplify
from graphkiln.runtime.program.program import Program


def tidied(program: Program) -> Program:
    """As it is stored. The other passes are for a backend to choose."""
    return fuse(choose_precisions(simplify(program)))
