"""A whole program, and its text."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from graphkiln.runtime.program.operators import Constant, Index, Input, Op, Outputs, Pick
from graphkiln.runtime.program.types import Type, expect

T = TypeVar("T", bound=Hashable)
# Fields that a listing leaves out. Most show in the operator's name or type.
_SHOWN = "function", "how", "declared", "to", "axis", "along", "indexes", "weights"


@dataclass(frozen=True)
class Program:
    output: Op
    blocks: tuple[Op, ...] = ()  # Intermediate values, which show where a failure of parity starts.

    @cached_property
    def ops(self) -> list[Op]:
        """All operators, each after its operands."""
        return in_order([*self.blocks, self.output], lambda op: op.operands)

    @property
    def results(self) -> tuple[Op, ...]:
        return self.output.xs if isinstance(self.output, Outputs) else (self.output,)

    @cached_property
    def uses(self) -> Counter[Op]:
        return Counter([self.output, *self.blocks, *(x for op in self.ops for x in op.operands)])

    def rewritten(self, rule: Callable[[Op, Op], Op]) -> "Program":
        """A new program, in which `rule(op, old)` replaces each operator.

        `old` is the operator as it was, and `op` is the same on its rewritten operands.
        """
        new: dict[Op, Op] = {}
        for op in self.ops:
            new[op] = rule(op.reading(new.__getitem__), op)
        return Program(new[self.output], tuple(new[block] for block in self.blocks))

    def require_of(self, inputs: Mapping[str, Type], outputs: Sequence[Type]) -> None:
        """Check that the program reads only these inputs, with these types, and gives these outputs."""
        sizes = {axis for kind in inputs.values() for axis in kind.axes}
        for op in self.ops:
            expect(not isinstance(op, Input) or inputs.get(op.tensor) == op.type, "it reads an input that there is not")
            axes = *op.axes, *([op.along] if isinstance(op, Index) else [])
            expect(all(isinstance(axis, int) or axis in sizes for axis in axes), "it has a size that no item has")
        gives, needs = (" and ".join(map(str, each)) for each in ([op.type for op in self.results], outputs))
        expect(gives == needs, f"it gives {gives}, and the task needs {needs}")

    def lines(self) -> Iterator[tuple[str, str, str]]:
        """Each operator as text, with its type and its submodule. A single number stands where it is used."""
        names: dict[Op, str] = {}
        for number, op in enumerate((op for op in self.ops if not _is_number(op)), start=1):
            names[op] = f"v{number}"
            yield f"{names[op]} = {op.name}({', '.join(_arguments(op, names))})", str(op.type), op.place


def in_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """Sort topologically all that the roots need. There is no recursion, since a network may be very deep."""
    done: dict[T, None] = {}
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        node, rest = stack[-1]
        if (first := next((each for each in rest if each not in done), None)) is not None:
            stack.append((first, iter(needs(first))))
        elif stack.pop() and node is not None:
            done[node] = None
    return list(done)


def _is_number(op: Op) -> bool:
    return isinstance(op, Constant) and op.values.shape == (1,)


def _arguments(op: Op, names: Mapping[Op, str]) -> Iterator[str]:
    """Its operands, and the settings that its name and its type do not show."""

    def text(value: Any) -> str:
        if isinstance(value, Constant) and _is_number(value):
            value = value.values.item()
        if isinstance(value, tuple):
            return f"({', '.join(map(text, value))})" if len(value) > 1 else text(value[0])
        return names[value] if isinstance(value, Op) else f"{value:.6g}" if isinstance(value, float) else str(value)

    for name, value in op.fields.items():
        if name in ("x", "a", "b", "index", "tensor"):
            yield text(value)
        elif name in ("xs", "inputs"):
            yield from map(text, value)
        elif isinstance(op, Pick):
            yield f"{op.start}:{op.start + op.width}" if op.start is not None else _listed(value)
        elif isinstance(op, Constant) and name == "values":
            yield _listed(value)
        elif name not in _SHOWN and not isinstance(value, np.ndarray) and value != getattr(type(op), name, None):
            yield name if value is True else f"{name}={text(value)}"


def _listed(values: np.ndarray) -> str:
    return f"[{', '.join(f'{x:.4g}' for x in values.flat[:4])}{', ...' * (values.size > 4)}]"
