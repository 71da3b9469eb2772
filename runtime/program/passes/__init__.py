"""Passes, which rewrite a program. Each keeps the answers up to rounding, and says what it needs of its input."""

from graphkiln.runtime.program.passes.fuse import fuse
from graphkiln.runtime.program.passes.precisions import choose_precisions
from graphkiln.runtime.program.passes.simplify import simplify
from graphkiln.runtime.program.program import Program


def tidied(program: Program) -> Program:
    """Run the passes that every stored program gets. Each backend chooses among the others."""
    return fuse(choose_precisions(simplify(program)))
