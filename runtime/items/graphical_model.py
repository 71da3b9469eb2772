"""A discrete graphical model, as tables of log-potentials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class GraphicalModel:
    """`tables[c]` has one axis for each variable of `scopes[c]`. Minus infinity forbids a configuration."""

    cardinalities: tuple[int, ...]
    scopes: tuple[tuple[int, ...], ...]
    tables: tuple[np.ndarray, ...]

    def log_value(self, assignment: Sequence[int]) -> float:
        return float(sum(t[tuple(assignment[i] for i in s)] for s, t in zip(self.scopes, self.tables, strict=True)))

    def observing(self, evidence: Mapping[int, int]) -> "GraphicalModel":
        """The model with the evidence as hard constraints, and otherwise as `reduced` leaves it."""
        unary, rest = self.reduced(evidence)
        fixed = {i: 0 for i, states in enumerate(self.cardinalities) if states == 1} | dict(evidence)
        pairs = zip(self.scopes, self.tables, strict=True)
        unary[0] += sum(table[tuple(fixed[i] for i in s)] for s, table in pairs if all(i in fixed for i in s))
        scopes = *((i,) for i in range(len(unary))), *rest.scopes
        return GraphicalModel(self.cardinalities, scopes, (*unary, *rest.tables))

    def reduced(self, evidence: Mapping[int, int]) -> tuple[list[np.ndarray], "GraphicalModel"]:
        """Each variable's own log-potential, and the factors over two or more variables that are still free.

        An observed variable, or one with a single state, is cut out of its factors, which can break their cycles.
        """
        fixed = {i: 0 for i, states in enumerate(self.cardinalities) if states == 1} | dict(evidence)
        unary = [np.zeros(states) for states in self.cardinalities]
        for i, state in fixed.items():
            unary[i][np.arange(len(unary[i])) != state] = -np.inf
        scopes, tables = [], []
        for scope, table in zip(self.scopes, self.tables, strict=True):
            free, cut = scope, table
            if not fixed.keys().isdisjoint(scope):
                free = tuple(i for i in scope if i not in fixed)
                cut = table[tuple(fixed.get(i, slice(None)) for i in scope)]
            if len(free) == 1:
                unary[free[0]] += cut
            elif free:
                scopes.append(free)
                tables.append(cut)
        return unary, GraphicalModel(self.cardinalities, tuple(scopes), tuple(tables))
