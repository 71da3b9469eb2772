"""A model's potentials, less all that does not change its optimum."""

from collections import defaultdict

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.tasks.factors.join_graph import JoinGraph, join_graph

FORBIDDEN = -100.0  # Stands for log 0. No table's finite entries span more than _WIDEST.
_WIDEST = 30
_NUDGE = 0.01


def normal_form(model: GraphicalModel) -> tuple[JoinGraph, np.ndarray, np.ndarray]:
    """The join graph, its clusters' tables end to end, and the variables' own potentials (variables, states).

    What a table without zeros says of one variable alone moves to that variable. Each table's best entry becomes 0,
    and the unit is the median table's range. A state that a variable lacks or forbids stays at minus infinity.
    """
    own, rest = model.reduced({})
    graph, unary = join_graph(rest.cardinalities, rest.scopes), np.full((len(own), max(rest.cardinalities)), -np.inf)
    for row, values in zip(unary, own, strict=True):
        row[: len(values)] = values if values.max() > -np.inf else 0
    by_shape, centred = defaultdict(list), list(rest.tables)
    for c, table in enumerate(rest.tables):
        if table.min() > -np.inf:
            by_shape[table.shape].append(c)
    for shape, factors in by_shape.items():
        tables, scopes = np.stack([rest.tables[c] for c in factors]), np.array([rest.scopes[c] for c in factors])
        for p, states in enumerate(shape):
            effect = tables.mean(axis=tuple(q + 1 for q in range(len(shape)) if q != p), keepdims=True)
            tables = tables - effect
            np.add.at(unary[:, :states], scopes[:, p], effect.reshape(-1, states))
        for c, table in zip(factors, tables, strict=True):
            centred[c] = table

    flat = np.concatenate([np.zeros(0), *(table.ravel() for table in centred)])
    entries = np.bincount(graph.targets, flat[graph.sources]).astype(float)
    tops = np.maximum.reduceat(entries, graph.starts[:-1])
    entries -= np.repeat(np.where(tops > -np.inf, tops, 0), np.diff(graph.starts))
    unary -= unary.max(axis=1, keepdims=True)
    ranges = -np.minimum.reduceat(np.nan_to_num(entries, neginf=0), graph.starts[:-1])
    ranges = np.concatenate([ranges, -np.nan_to_num(unary, neginf=0).min(axis=1)])
    ranges = ranges[ranges > 1e-9 * ranges.max()]
    unit = max(np.median(ranges), ranges.max() / _WIDEST) if len(ranges) else 1.0
    return graph, np.maximum(entries / unit, FORBIDDEN), _without_ties(unary / unit)


def _without_ties(unary: np.ndarray) -> np.ndarray:
    """Messages cannot choose among optima that mirror each other, so values that recur are nudged apart."""
    others = np.isfinite(unary) & (np.arange(unary.shape[1]) != unary.round(7).argmax(axis=1)[:, None])
    values, which, counts = np.unique(unary[others].round(7), return_inverse=True, return_counts=True)
    tied = (counts > 1) | (values == 0)
    if tied.any():  # Seeding takes as long as a small model's network.
        unary[others] += tied[which] * np.random.RandomState(0).uniform(-_NUDGE, _NUDGE, len(which))
    return unary
