"""What each operator computes, in plain NumPy and float64. It folds constants, and the backends are tested against it.

A value is an array (*axes, width).
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.functions import FUNCTIONS
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined, lengths, rows_of


def interpret(program: Program, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> dict[o.Op, np.ndarray]:
    """Every operator's value."""
    values: dict[o.Op, np.ndarray] = {}
    for op in (op for op in program.ops if not isinstance(op, o.Outputs)):
        values[op] = _shaped(op, inputs[op.tensor], sizes) if isinstance(op, o.Input) else evaluate(op, values, sizes)
    return values


def answer(program: Program, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
    """The program's results, flattened and joined."""
    values = interpret(program, inputs, sizes)
    return np.concatenate([values[op] for op in program.results], axis=None)


def evaluate(op: o.Op, values: Mapping[o.Op, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _shaped(op, _computed(op, values.__getitem__, sizes), sizes)


def _shaped(op: o.Op, array: Any, sizes: Mapping[str, int]) -> np.ndarray:
    dtype = np.float64 if op.type.indexes is None else np.int64
    return np.asarray(array, dtype).reshape(*lengths(op.axes, sizes), op.width)


def _computed(op: o.Op, of: Callable[[o.Op], np.ndarray], sizes: Mapping[str, int]) -> Any:
    shape = lengths(op.axes, sizes)

    def rows(x: o.Op) -> np.ndarray:
        return of(x).reshape(-1, x.width)

    if (own := op.by_itself(of, sizes)) is not None:
        return own
    match op:
        case o.Constant():
            return op.values
        case o.Diagonal():
            return np.stack([np.eye(shape[0]), 1 - np.eye(shape[0])], axis=-1)
        case o.Position():
            return np.arange(shape[0])
        case o.Linear():
            if op.by:
                which = rows(op.by)[:, 0]
                y = np.einsum("ri,roi->ro", rows(op.x), op.weight[which]) + op.bias[which]
            else:
                parts = zip(np.hsplit(rows(op.x), op.groups), np.vsplit(op.weight, op.groups), strict=True)
                y = np.hstack([x @ weight.T for x, weight in parts]) + op.bias
            y = sum(map(rows, op.addends), y)
            return np.maximum(y, 0) if op.relu else y
        case o.Pointwise():
            return FUNCTIONS[op.function].compute(*map(of, op.xs))
        case o.LayerNorm():
            x = of(op.x) - of(op.x).mean(-1, keepdims=True)
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + op.epsilon) * op.weight + op.bias
        case o.Pick():
            return of(op.x)[..., op.columns]
        case o.Join():
            return np.concatenate([of(x) for x in op.xs], axis=-1)
        case o.Dot():
            return np.einsum(
                "...c,...c->...", *(of(x).reshape(*shape, op.groups, x.width // op.groups) for x in op.operands)
            )
        case o.Index():
            count = rows_of((op.along,), sizes)
            return np.nan_to_num(of(op.x)).clip(0, max(0, count - 1)) + (of(op.within) * count if op.within else 0)
        case o.Spread():
            along = np.indices(shape, sparse=True)
            return np.broadcast_to(of(op.x)[tuple(along[k] for k in op.follows)], (*shape, op.width))
        case o.Reshape():
            return of(op.x)
        case o.Gather():
            return rows(op.x)[rows(op.index)[:, 0]]
        case o.Scatter():
            which, count = rows(op.index)[:, 0], rows_of(op.axes, sizes)
            y = np.full((count, op.width), 0.0 if op.how == "sum" else -np.inf)
            (np.add if op.how == "sum" else np.maximum).at(y, which, rows(op.x))
            return y if op.how == "sum" else np.where(np.isin(range(count), which)[:, None], y, op.empty)
        case o.Reduce():
            counts = of(op.counts) if op.counts else np.ones_like(of(op.x)[..., :1])
            each = np.split(counts, counts.shape[-1], axis=-1)
            return np.concatenate([_reduced(of(op.x), part, op.how, o.over(op.x, op.keep)) for part in each], axis=-1)
        case o.Softmax():
            powers = np.exp(of(op.x) - of(op.x).max(o.over(op.x, op.keep), keepdims=True, initial=-np.inf))
            return powers / powers.sum(o.over(op.x, op.keep), keepdims=True)
        case o.Mix():
            x, axes = of(op.x).reshape(*of(op.a).shape, op.width // op.a.width), range(len(op.x.axes) + 2)
            return np.einsum(of(op.a), axes[:-1], x, axes, [*op.keep, *axes[-2:]])
        case o.Standardise():
            counts = rows(op.counts) if op.counts else np.ones_like(rows(op.x))
            x = rows(op.x) - _reduced(rows(op.x), counts, "mean", (0,))
            return x / np.sqrt(_reduced(x * x, counts, "mean", (0,)) + op.epsilon)
        case o.Product():
            return np.einsum("ikc,kjc->ijc", of(op.a), of(op.b), optimize=True) * op.scale
    raise Declined(op.name, op.place)


def _reduced(x: np.ndarray, counts: np.ndarray, how: o.Pooling, over: tuple[int, ...]) -> np.ndarray:
    total = counts.clip(min=0).sum(over)
    if how == "max":
        return np.where(total > 0, np.where(counts > 0, x, -np.inf).max(over, initial=-np.inf), 0)
    sums = np.where(counts > 0, x * counts, 0).sum(over)
    return np.asarray(sums if how == "sum" else np.where(total > 0, sums / total, 0))
