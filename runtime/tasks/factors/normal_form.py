"""A model's potentials, less all that does not change its optimum."""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.solvers.entries import end_to_end, entries_of
from graphkiln.runtime.tasks.factors.join_graph import JoinGraph, Scope, join_graph

FORBIDDEN = -100.0  # Stands for log 0. No table's finite entries span more than _WIDEST.
_WIDEST = 30
_NUDGE = 0.01


class _Plan:
    """What depends on the structure alone. A variable with one state is no part of any factor."""

    def __init__(self, states: tuple[int, ...], scopes: tuple[Scope, ...]) -> None:
        self.entries = entries_of(states, scopes)
        free = [tuple(i for i in scope if states[i] > 1) for scope in scopes]
        arities, sizes = np.array(list(map(len, free)), int), np.diff(self.entries.starts)
        self.graph = join_graph(states, tuple(scope for scope in free if len(scope) > 1))
        self.sources = np.flatnonzero(np.repeat(arities > 1, sizes))[self.graph.sources]
        self.own_entries = np.flatnonzero(np.repeat(arities == 1, sizes))
        slots = [scope[0] * max(states) + k for scope in free if len(scope) == 1 for k in range(states[scope[0]])]
        self.own_slots, by_shape = np.array(slots, int), defaultdict(list)
        for c in np.flatnonzero(arities > 1):
            by_shape[tuple(states[i] for i in free[c])].append(c)
        self.by_shape = {shape: (np.array(own), np.array([free[c] for c in own])) for shape, own in by_shape.items()}


_plan = lru_cache(maxsize=16)(_Plan)


def normal_form(model: GraphicalModel) -> tuple[JoinGraph, np.ndarray, np.ndarray]:
    """The join graph, its clusters' tables end to end, and the variables' own potentials (variables, states).

    What a table without zeros says of one variable alone moves to that variable. Each table's best entry becomes 0,
    and the unit is the median table's range. A state that a variable lacks or forbids stays at minus infinity.
    """
    plan, flat = _plan(model.cardinalities, model.scopes), end_to_end(model)
    graph, absent, starts = plan.graph, plan.entries.absent, plan.entries.starts
    whole = np.minimum.reduceat(flat, starts[:-1]) > -np.inf
    unary = np.bincount(plan.own_slots, flat[plan.own_entries], absent.size).reshape(absent.shape) + absent
    unary = np.where(unary.max(axis=1, keepdims=True) > -np.inf, unary, absent)
    for shape, (factors, scopes) in plan.by_shape.items():
        if not (kept := whole[factors]).any():
            continue
        places, variables = starts[factors[kept], None] + np.arange(math.prod(shape)), scopes[kept]
        tables = flat[places].reshape(-1, *shape)
        for p, states in enumerate(shape):
            others = tuple(q + 1 for q in range(len(shape)) if q != p)
            tables -= (effect := np.add.reduce(tables, others, keepdims=True) / (places.shape[1] // states))
            np.add.at(unary[:, :states], variables[:, p], effect.reshape(-1, states))
        flat[places] = tables.reshape(places.shape)

    entries = np.bincount(graph.targets, flat[plan.sources]).astype(float)
    tops = np.maximum.reduceat(entries, graph.starts[:-1])
    entries -= np.repeat(np.where(tops > -np.inf, tops, 0), np.diff(graph.starts))
    unary -= unary.max(axis=1, keepdims=True)
    ranges = -np.minimum.reduceat(np.where(entries > -np.inf, entries, 0), graph.starts[:-1])
    ranges = np.concatenate([ranges, -np.where(unary > -np.inf, unary, 0).min(axis=1)])
    count = len(ranges := np.sort(ranges[ranges > 1e-9 * ranges.max()]))
    unit = max((ranges[(count - 1) // 2] + ranges[count // 2]) / 2, ranges[-1] / _WIDEST) if count else 1.0
    return graph, np.maximum(entries / unit, FORBIDDEN), _without_ties(unary / unit)


def _without_ties(unary: np.ndarray) -> np.ndarray:
    """Messages cannot choose among optima that mirror each other, so values that recur are nudged apart."""
    others = np.isfinite(unary) & (np.arange(unary.shape[1]) != unary.round(7).argmax(axis=1)[:, None])
    if len({0.0, *(rounded := unary[others].round(7)).tolist()}) <= len(rounded):
        values, which, counts = np.unique(rounded, return_inverse=True, return_counts=True)
        tied = (counts > 1) | (values == 0)
        unary[others] += tied[which] * np.random.RandomState(0).uniform(-_NUDGE, _NUDGE, len(which))
    return unary
