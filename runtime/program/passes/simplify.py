"""Folds constants, and drops what changes nothing: masks of ones, broadcasts that can wait, work that is done twice.

It takes any program.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.interpreter import evaluate, interpret
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.steps import ARITHMETIC, computed, derived
from graphkiln.runtime.program.types import Axis, is_fixed, lengths

# The number that changes nothing, as the first and as the second operand.
_NEUTRAL = {"add": (0, 0), "subtract": (None, 0), "multiply": (1, 1), "divide": (None, 1)}


def simplify(program: Program) -> Program:
    simplest = _Simplest()
    return program.rewritten(lambda op, _: simplest(op))


class _Simplest:
    def __init__(self) -> None:
        self.known: dict[Any, list[o.Op]] = defaultdict(list)

    def __call__(self, op: o.Op) -> o.Op:
        """Simplify an operator whose operands are simplified already. Equal operators become one."""
        if (simpler := self._simpler(op)) is not None:
            return self(simpler)
        arrays = [value for value in op.fields.values() if isinstance(value, np.ndarray)]
        key = type(op), *(_key(value) for value in op.fields.values())
        for other in self.known[key]:
            theirs = [value for value in other.fields.values() if isinstance(value, np.ndarray)]
            if other is op or all(map(np.array_equal, arrays, theirs)):
                return other
        self.known[key].append(op)
        return op

    def _simpler(self, op: o.Op) -> o.Op | None:
        if isinstance(op, o.Spread):  # Not folded, since that would only make a larger constant.
            return self._spread(op)
        known = op.operands and all(isinstance(x, o.Constant) for x in op.operands) and not isinstance(op, o.Outputs)
        if (known or isinstance(op, o.Position)) and is_fixed((*op.axes, *(op.type.indexes or ()))):
            return o.Constant(_folded(op), op.type.indexes)
        match op:
            case o.Pointwise():
                return self._pointwise(op) or self._before_the_spread(op) or self._of_the_diagonal(op)
            case o.Pick(x=o.Pick() as inner):
                return op.changed(x=inner.x, columns=inner.columns[op.columns])
            case o.Pick() if op.start == 0 and op.width == op.x.width:
                return op.x
            case o.Pick(x=o.Join(xs=parts)):
                starts = np.cumsum([0, *(part.width for part in parts)], dtype=np.int32)
                k, *others = set(starts.searchsorted(op.columns, "right") - 1)
                return None if others else op.changed(x=parts[k], columns=op.columns - starts[k])
            case o.Join():
                return self._join(op) or self._before_the_spread(op)
            case o.Pick() | o.LayerNorm() | o.Dot() | o.Index() | o.Linear(by=None, addends=()):
                return self._before_the_spread(op)
            case o.Reshape(x=o.Reshape() as twice):
                return op.changed(x=twice.x)
            case o.Reshape() if op.type == op.x.type:
                return op.x
            case o.Reduce(counts=o.Op(width=1) as counts) | o.Standardise(counts=o.Op() as counts):
                return op.changed(counts=None) if _number(counts) == 1 else None
            case o.Reduce(counts=None):
                return self._reduce(op)
        return None

    def _spread(self, op: o.Spread) -> o.Op | None:
        if op.follows == tuple(range(len(op.to))):
            return op.x
        if isinstance(op.x, o.Spread):
            return op.changed(x=op.x.x, follows=tuple(op.follows[k] for k in op.x.follows))
        if _diagonal_of(op.x) is None:
            return None
        if op.follows[0] == op.follows[1]:
            return op.changed(x=self(o.constant(_two_cases(op.x)[0])), follows=())
        return op.changed(follows=op.follows[::-1]) if op.follows[0] > op.follows[1] else None

    def _pointwise(self, op: o.Pointwise) -> o.Op | None:
        narrow = op.changed(xs=tuple(map(self._least, op.xs)))
        if narrow.xs != op.xs:
            return self._like(op, self(narrow))
        if op.function == "equal" and all(isinstance(x, o.Spread) and x.operands == op.xs[0].operands for x in op.xs):
            (position,), follows = op.xs[0].operands, tuple(k for x in op.xs for k in x.follows)  # type: ignore[attr-defined]
            if isinstance(position, o.Position):
                return o.Spread(self(o.pick(self(o.Diagonal(position.axis)), [0])), op.axes, follows)
        if op.function == "where" and (condition := _number(op.xs[0])) is not None:
            return self._like(op, op.xs[1 if condition else 2])
        for k, neutral in enumerate(_NEUTRAL.get(op.function, ())):
            if neutral is not None and _number(op.xs[k]) == neutral:
                return self._like(op, op.xs[1 - k])
        return None

    def _least(self, x: o.Op) -> o.Op:
        """The operand without any broadcast that Pointwise would do anyway."""
        if isinstance(x, o.Spread) and not x.follows:
            return x.x
        if isinstance(x, o.Constant) and x.values.size > 1 and (number := _number(x)) is not None:
            return self(o.constant(number))
        if isinstance(x, o.Pick) and x.width > 1 and (x.columns == x.columns[0]).all():
            return self(x.changed(columns=x.columns[:1]))
        return x

    def _like(self, op: o.Op, x: o.Op) -> o.Op:
        """x, broadcast to the channels and rows of `op`."""
        x = x if x.width == op.width else self(o.pick(x, [0] * op.width, place=op.place))
        return x if x.axes == op.axes else o.Spread(x, op.axes, place=op.place)

    def _before_the_spread(self, op: o.Op) -> o.Op | None:
        """Work on each row is done before the rows are copied."""
        own = [x for x in op.operands if x.axes]
        spreads = [x for x in own if isinstance(x, o.Spread) and len(set(x.follows)) == len(x.follows)]
        if not own or len(spreads) < len(own) or len({x.follows for x in spreads}) > 1:
            return None
        return spreads[0].changed(x=self(op.reading(lambda x: x.x if isinstance(x, o.Spread) else x)))

    def _of_the_diagonal(self, op: o.Pointwise) -> o.Op | None:
        """Fold a function that depends only on i == j, if the result is a mask or a constant."""
        axes = {_diagonal_of(x) for x in op.xs if x.axes or not isinstance(x, o.Constant)}
        if len(axes) != 1 or (axis := axes.pop()) is None:
            return None
        on, off = _two_cases(op)
        if (on == off).all():
            return o.Spread(self(o.constant(on)), op.axes)
        masks = (on + off == 1).all() and (on * off == 0).all()
        return o.pick(self(o.Diagonal(axis, place=op.place)), off, place=op.place) if masks else None

    def _reduce(self, op: o.Reduce) -> o.Op | None:
        """Merge a pool that is written in several steps. As one step, it needs no round of colouring."""
        match op.x:
            case o.Reduce(counts=None) as first if first.how == op.how and not is_fixed(first.x.axes[-1:]):
                return op.changed(x=first.x, keep=tuple(first.keep[k] for k in op.keep))
            case o.Spread(to=(str() as axis,), follows=(0, 0)) as diagonal if not op.keep:
                return op.changed(x=diagonal.x, counts=self(o.pick(self(o.Diagonal(axis)), [0])))
        return None

    def _join(self, op: o.Join) -> o.Op | None:
        if len(op.xs) == 1:
            return op.xs[0]
        if any(isinstance(x, o.Join) for x in op.xs):
            return op.changed(xs=tuple(part for x in op.xs for part in (x.xs if isinstance(x, o.Join) else [x])))
        picks: Sequence[o.Pick] = [x if isinstance(x, o.Pick) else o.pick(x, range(x.width)) for x in op.xs]
        if len({each.x for each in picks}) == 1:
            return o.pick(picks[0].x, np.concatenate([each.columns for each in picks]), place=op.place)
        return None


def _folded(op: o.Op) -> np.ndarray:
    """The value of an operator on constants. It uses `derived` where it can, so that the weights' origins are known."""
    xs, shape = [x.values for x in op.operands if isinstance(x, o.Constant)], (*lengths(op.axes), op.width)
    match op:
        case o.Pointwise() if op.function in ARITHMETIC:
            return derived(op.function, *xs)
        case o.Pick():
            return derived("take", xs[0], positions=op.columns.tolist(), axis=-1)
        case o.Gather():
            return derived("take", xs[0].reshape(-1, op.width), positions=xs[1].ravel().tolist(), axis=0).reshape(shape)
        case o.Join():
            return derived("join", *xs, axis=-1)
    values = evaluate(op, {x: evaluate(x, {}, {}) for x in op.operands}, {})
    layers = [x for x in op.fields.values() if isinstance(x, np.ndarray)]
    return computed(values.astype(np.float32 if op.type.indexes is None else np.int32), *xs, *layers)


def _key(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.name, value.flat[:8].tobytes()
    return tuple(id(x) if isinstance(x, np.ndarray) else x for x in value) if type(value) is tuple else value


def _number(x: o.Op) -> float | None:
    """The number that x holds everywhere, or None."""
    x = x.x if isinstance(x, o.Spread) else x
    return float(x.values.flat[0]) if isinstance(x, o.Constant) and (x.values == x.values.flat[0]).all() else None


def _diagonal_of(x: o.Op) -> Axis | None:
    x = x.x if isinstance(x, o.Pick) else x
    return x.axis if isinstance(x, o.Diagonal) and isinstance(x.axis, str) else None


def _two_cases(op: o.Op) -> np.ndarray:
    """The value's row on the diagonal, and its row off it."""
    return np.asarray(interpret(Program(op), {}, {str(op.axes[0]): 2})[op][0])
