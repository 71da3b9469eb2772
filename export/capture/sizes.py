"""Finds the sizes that a module has used as numbers, as in `x / math.sqrt(x.shape[1])`.

Python does that arithmetic, so only its result is seen: a constant that differs from run to run. It is fitted as
a f + b, where f is a product of powers of the sizes. The fit is then tried against the module at every size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, product
from typing import Any

import numpy as np

from graphkiln.export.capture.views import Sizes
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program

_POWERS = 1, -1, 0.5, -0.5, 2, -2, 3, -3, 0.25, -0.25
_CLOSE = 4e-7  # A few roundings of float32.


@dataclass(frozen=True)
class _Factor:
    axis: str
    offset: int
    logarithm: bool
    power: float

    def at(self, sizes: Sizes) -> float:
        size = sizes[self.axis] + self.offset
        return float((math.log(size) if self.logarithm else size) ** self.power)

    def op(self) -> o.Op:
        x: o.Op = o.apply("add", o.size(self.axis), self.offset)
        x, power = o.apply("log", x) if self.logarithm else x, abs(self.power)
        while power < 1:
            x, power = o.apply("sqrt", x), 2 * power
        x = reduce(lambda a, b: o.apply("multiply", a, b), [x] * int(power))
        return x if self.power > 0 else o.apply("divide", 1, x)


def first_difference(programs: Sequence[Program], *, but_constants: bool = False) -> o.Op | None:
    """The first operator of the first program that differs in any of the others."""
    numbers = [{op: k for k, op in enumerate(program.ops)} for program in programs]

    def plain(value: Any, own: dict[o.Op, int]) -> Any:
        if isinstance(value, np.ndarray):
            return value.shape, value.tobytes()
        return (
            tuple(plain(x, own) for x in value)
            if type(value) is tuple
            else own[value]
            if isinstance(value, o.Op)
            else value
        )

    def described(op: o.Op, own: dict[o.Op, int]) -> Any:
        free = but_constants and isinstance(op, o.Constant) and op.indexes is None
        return type(op), op.type, free or plain(tuple(op.fields.values()), own)

    for ops in zip(*(program.ops for program in programs), strict=False):
        first, *rest = map(described, ops, numbers)
        if any(each != first for each in rest):
            return ops[0]
    return None if len(set(map(len, numbers))) == 1 else programs[0].output


def with_sizes(programs: Sequence[Program], sizes: Sequence[Sizes]) -> Program | o.Op:
    """One program that fits all the recordings, or else the operator that prevents it."""
    if op := first_difference(programs, but_constants=True):
        return op
    fitted = {}
    for first, *rest in zip(*(program.ops for program in programs), strict=True):
        if isinstance(first, o.Constant) and first_difference([Program(op) for op in (first, *rest)]):
            if not (found := _fitted(np.array([op.values for op in (first, *rest)], float), sizes)):
                return first
            fitted[first] = found
    return programs[0].rewritten(lambda op, old: _in(fitted[old], old.place) if old in fitted else op)


def with_sizes_of_one_at_least(program: Program) -> Program:
    """The variant for code such as `max(n - 1, 1)`, whose floor had no effect on the recorded items."""

    def rule(op: o.Op, _: o.Op) -> o.Op:
        match op:
            case o.Pointwise(function="add", xs=[size, o.Constant()]) if _is_a_size(size):
                return o.apply("maximum", op, 1, place=op.place)
            case o.Pointwise() if any(map(_is_a_size, op.xs)):
                return op.reading(lambda x: o.apply("maximum", x, 1, place=x.place) if _is_a_size(x) else x)
        return op

    return program.rewritten(rule)


def _is_a_size(x: o.Op) -> bool:
    return isinstance(x, o.Reduce) and isinstance(x.x, o.Spread) and isinstance(x.x.x, o.Constant)


def _in(op: o.Op, place: str) -> o.Op:
    return Program(op).rewritten(lambda op, _: op.changed(place=place)).output


def _fitted(values: np.ndarray, sizes: Sequence[Sizes]) -> o.Op | None:
    flat = values.reshape(len(values), -1)
    if not np.isfinite(flat).all():
        return None
    for shifted, factors in product((False, True), _formulas(list(sizes[0]))):
        terms = np.array([[math.prod(factor.at(own) for factor in factors), *[1] * shifted] for own in sizes])
        scale = np.abs(terms).max(axis=0)
        found = np.linalg.lstsq(terms / scale, flat)[0] / scale[:, None]
        if (np.abs(terms @ found - flat) <= _CLOSE * np.abs(flat)).all():
            a, *b = (o.constant(_nice(x).reshape(values.shape[1:])) for x in found)
            op = reduce(lambda x, factor: o.apply("multiply", x, factor.op()), factors[1:], factors[0].op())
            return o.apply("add", o.apply("multiply", op, a), b[0] if b else 0)
    return None


def _formulas(axes: Sequence[str]) -> Iterator[tuple[_Factor, ...]]:
    """The products of sizes that a constant may follow, the simplest first."""
    bases = [(axis, *base) for base in ((0, False), (-1, False), (1, False), (0, True), (1, True)) for axis in axes]
    yield from ((_Factor(*base, power),) for base in bases for power in _POWERS)
    for (one, other), powers in product(combinations(bases, 2), product(_POWERS[:4], repeat=2)):
        yield _Factor(*one, powers[0]), _Factor(*other, powers[1])


def _nice(x: np.ndarray) -> np.ndarray:
    """Remove the fit's rounding, since an integer may be an index, or be compared with one."""
    return np.where((np.abs(x) > 0.5) & (np.abs(x - x.round()) < 1e-9), x.round(), x)
