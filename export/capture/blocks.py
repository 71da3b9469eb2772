"""Marks the output of each of a module's main submodules, by which a failure of parity is located."""

from collections.abc import Iterator

from torch import nn

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program

_MOST = 32  # Each is an output of ONNX Runtime's sessions, and so stays in memory.
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def with_blocks(program: Program, module: nn.Module) -> tuple[Program, tuple[str, ...]]:
    """Return the marked program, and each block's submodule. One that was fused into another has no block."""
    paths, last = list(_main(module, "")), dict[str, o.Op]()
    for op in program.ops:
        path = next((path for path in paths if f"{op.place}.".startswith(f"{path}.")), None)
        if path and op.operands and op.type.indexes is None and not isinstance(op, o.Spread | o.Outputs):
            last.pop(path, None)
            last[path] = op
    chosen = list(last)[:: -(-len(last) // _MOST) or 1]
    return Program(program.output, tuple(last[path] for path in chosen)), tuple(chosen)


def _main(module: nn.Module, prefix: str) -> Iterator[str]:
    """The module's children. A mere container or wrapper is replaced by its own children."""
    for name, child in (children := list(module.named_children())):
        if isinstance(child, _CONTAINERS) or (len(children) == 1 and any(True for _ in child.children())):
            yield from _main(child, f"{prefix}{name}.")
        else:
            yield prefix + name
