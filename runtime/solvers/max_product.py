"""Max-product belief propagation on tables, in the log domain.

A variable sends a factor its belief less that factor's own message. Equation 3 of the FGNN paper, as printed,
leaves that message in; only this form is exact on trees.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.schema import require

_TOLERANCE = 1e-9
_DECODE_EVERY = 10


@dataclass(frozen=True)
class Propagation:
    assignment: list[int]
    beliefs: list[np.ndarray]
    converged: bool
    iterations: int
    exact: bool  # The model has no cycle, given the evidence.


def propagate(
    model: GraphicalModel,
    evidence: Mapping[int, int],
    *,
    iterations: int = 200,
    damping: float = 0.5,
    deadline: float = math.inf,
) -> Propagation:
    """Exact on a forest, in one pass. With cycles, the best assignment met in `iterations` damped rounds."""
    require(iterations >= 1, "--iterations", iterations, "at least 1")
    require(0 <= damping < 1, "--damping", damping, "at least 0 and below 1")
    messages = Messages(*model.reduced(evidence))
    candidates, converged, done = [], messages.is_forest, 1
    if converged:
        messages.pass_to_roots()
        candidates.append(messages.decode())
    else:
        for done in range(1, iterations + 1):
            converged = messages.flood(damping) < _TOLERANCE
            last = converged or done == iterations or time.monotonic() > deadline
            if last or done % _DECODE_EVERY == 1:
                candidates.append(messages.decode())
            if last:
                break
    # Where nothing is possible, a decoded state is arbitrary; the evidence holds even so.
    best = max(([evidence.get(i, state) for i, state in enumerate(c)] for c in candidates), key=model.log_value)
    beliefs = [row[:states] for row, states in zip(messages.beliefs(), model.cardinalities, strict=True)]
    return Propagation(best, beliefs, converged, done, messages.is_forest)


class Messages:
    """`to_variable[e]` is the message on edge e, padded to the most states. Edges follow the scopes' order."""

    def __init__(self, unary: list[np.ndarray], model: GraphicalModel) -> None:
        self.model, states = model, max(model.cardinalities)
        self.unary = np.full((len(unary), states), -np.inf)
        for row, values in zip(self.unary, unary, strict=True):
            row[: len(values)] = values
        self.variable = np.array([i for scope in model.scopes for i in scope], np.int64)
        self.first_edge = np.cumsum([0, *map(len, model.scopes)])
        self.to_variable = np.zeros((len(self.variable), states))
        self.factors_of: list[list[int]] = [[] for _ in unary]
        by_shape = defaultdict(list)
        for c, (scope, table) in enumerate(zip(model.scopes, model.tables, strict=True)):
            by_shape[table.shape].append(c)
            for i in scope:
                self.factors_of[i].append(c)
        self.groups = [(self.first_edge[cs], np.stack([model.tables[c] for c in cs])) for cs in by_shape.values()]
        self.order = list(self._breadth_first())
        roots = sum(parent is None for _, parent in self.order)
        self.is_forest = len(self.variable) == len(unary) + len(model.scopes) - roots

    def beliefs(self) -> np.ndarray:
        total = self.unary.copy()
        np.add.at(total, self.variable, self.to_variable)
        return total

    def to_factors(self) -> np.ndarray:
        """Infinities cannot be subtracted, so they are counted apart from the finite sum."""
        forbids = np.isinf(self.to_variable).astype(np.int64)
        finite = np.where(forbids, 0, self.to_variable)
        total, vetoes = self.unary.copy(), np.zeros(self.unary.shape, np.int64)
        np.add.at(total, self.variable, finite)
        np.add.at(vetoes, self.variable, forbids)
        return np.where(vetoes[self.variable] > forbids, -np.inf, total[self.variable] - finite)

    def flood(self, damping: float) -> float:
        """Update every message at once, and return the largest change."""
        incoming, new = self.to_factors(), np.zeros_like(self.to_variable)
        for first, tables in self.groups:
            arriving = [incoming[first + p, :states] for p, states in enumerate(tables.shape[1:])]
            for p, states in enumerate(tables.shape[1:]):
                new[first + p, :states] = _normalised(_max_marginal(tables, arriving, p))
        if damping:
            new = damping * self.to_variable + (1 - damping) * new
        moved = new != self.to_variable
        change = float(np.abs(new[moved] - self.to_variable[moved]).max(initial=0))
        self.to_variable = new
        return change

    def pass_to_roots(self) -> None:
        """On a forest: the exact messages from the leaves inwards, which are all that `decode` reads."""
        below = self.unary.copy()
        for i, parent in reversed(self.order):
            for c in self.factors_of[i]:
                if c != parent:
                    scope, table = self.model.scopes[c], self.model.tables[c]
                    arriving = [below[None, j, :states] for j, states in zip(scope, table.shape, strict=True)]
                    message = _max_marginal(table[None], arriving, scope.index(i))[0]
                    self.to_variable[self.first_edge[c] + scope.index(i), : len(message)] = message
                    below[i, : len(message)] += message

    def decode(self) -> list[int]:
        """Fix one variable after another, each given those before it, so that ties are broken consistently."""
        incoming, fixed = self.to_factors(), dict[int, int]()
        for i, _ in self.order:
            score = self.unary[i, : self.model.cardinalities[i]].copy()
            for c in self.factors_of[i]:
                scope = self.model.scopes[c]
                table = self.model.tables[c][tuple(fixed.get(j, slice(None)) for j in scope)]
                free = [(p, j) for p, j in enumerate(scope) if j not in fixed]
                arriving = [incoming[None, self.first_edge[c] + p, : self.model.cardinalities[j]] for p, j in free]
                score += _max_marginal(table[None], arriving, [j for _, j in free].index(i))[0]
            fixed[i] = int(score.argmax())
        return [fixed[i] for i in range(len(fixed))]

    def _breadth_first(self) -> Iterator[tuple[int, int | None]]:
        """Each variable, with the factor through which it was reached."""
        seen = set()
        for root in range(len(self.unary)):
            queue: deque[tuple[int, int | None]] = deque([] if root in seen else [(root, None)])
            seen.add(root)
            while queue:
                yield (reached := queue.popleft())
                for c in self.factors_of[reached[0]]:
                    queue += [(j, c) for j in self.model.scopes[c] if j not in seen]
                    seen.update(self.model.scopes[c])


def _max_marginal(tables: np.ndarray, arriving: list[np.ndarray], position: int) -> np.ndarray:
    """tables (F, K1, ...) plus the messages (F, Kp) of all other positions, maximised over those: (F, K)."""
    others = [p for p in range(len(arriving)) if p != position]
    for p in others:
        tables = tables + np.expand_dims(arriving[p], [q + 1 for q in range(len(arriving)) if q != p])
    return tables.max(axis=tuple(p + 1 for p in others))


def _normalised(messages: np.ndarray) -> np.ndarray:
    """A message that forbids every state says nothing useful, and would spread; it becomes flat."""
    top = messages.max(axis=1, keepdims=True)
    return np.where(np.isfinite(top), messages - np.where(np.isfinite(top), top, 0), 0)
