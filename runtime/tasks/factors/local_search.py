"""From one assignment to a better one nearby."""

import math
import random
import time
from collections.abc import Sequence

import numpy as np

from graphkiln.runtime.tasks.factors.elimination import eliminate, plan
from graphkiln.runtime.tasks.factors.model import GraphicalModel

_LARGEST_TABLE = 2**14
_REGIONS = 32, 128, 512, 2048  # The numbers of variables that one move may change.
_WALK = 0.02  # The share of a repair's steps that are random.


class Repair:
    """Change one variable of a broken constraint at a time. Where none helps, that constraint counts for more.

    That is Morris's breakout method (1993). It mends large loose problems that backtracking is lost in.
    """

    def __init__(self, model: GraphicalModel, assignment: Sequence[int]) -> None:
        self._states, self._assignment, self._rng = model.cardinalities, list(assignment), random.Random(0)
        hard = [(s, t == -np.inf) for s, t in zip(model.scopes, model.tables, strict=True) if t.min() == -np.inf]
        self._scopes, self._forbids = [scope for scope, _ in hard], [table.tobytes() for _, table in hard]
        self._strides: list[list[tuple[int, int]]] = [[] for _ in assignment]
        self._entries, self._weights = [0] * len(hard), [1] * len(hard)
        for c, (scope, table) in enumerate(hard):
            for p, i in enumerate(scope):
                self._strides[i].append((c, stride := math.prod(table.shape[p + 1 :])))
                self._entries[c] += stride * assignment[i]
        self._broken = [c for c, entry in enumerate(self._entries) if self._forbids[c][entry]]  # Or once were.

    def run(self, steps: int, deadline: float = math.inf) -> list[int] | None:
        """Go on for so many steps; None if a constraint is still broken."""
        x, entries, forbids, weights, broken = (
            self._assignment,
            self._entries,
            self._forbids,
            self._weights,
            self._broken,
        )

        def harm(move: tuple[int, int]) -> int:
            i, shift = move
            return sum(
                weights[c] * (forbids[c][entries[c] + shift * stride] - forbids[c][entries[c]])
                for c, stride in self._strides[i]
            )

        while broken and (steps := steps - 1) >= 0 and time.monotonic() < deadline:
            k = self._rng.randrange(len(broken))
            if not forbids[c := broken[k]][entries[c]]:
                broken[k] = broken[-1]
                broken.pop()
                continue
            moves = [(i, state - x[i]) for i in self._scopes[c] for state in range(self._states[i]) if state != x[i]]
            self._rng.shuffle(moves)
            walk = self._rng.random() < _WALK
            if not moves or (harm(move := moves[0] if walk else min(moves, key=harm)) > 0 and not walk):
                weights[c] += 1
                continue
            x[move[0]] += move[1]
            for c, stride in self._strides[move[0]]:
                before, entries[c] = forbids[c][entries[c]], entries[c] + move[1] * stride
                if forbids[c][entries[c]] > before:
                    broken.append(c)
        return None if broken else list(x)


def improve(model: GraphicalModel, assignment: Sequence[int], patience: int, deadline: float) -> list[int]:
    """Solve one region after another exactly, with the rest held as it is.

    In half of the moves a variable may only keep its state or take one other, as in alpha-expansion, so that the
    exact part is wider. It ends when each variable has been tried about `patience` times since the last gain.
    """
    best, states, rng = list(assignment), model.cardinalities, np.random.default_rng(0)
    factors_of: list[list[int]] = [[] for _ in best]
    for c, scope in enumerate(model.scopes):
        for i in scope:
            factors_of[i].append(c)
    tried = 0
    while tried < patience * len(best) and time.monotonic() < deadline:
        size, region = rng.choice(_REGIONS), [int(rng.integers(len(best)))]
        inside, touched = set(region), dict[int, None]()
        for i in region:
            touched |= dict.fromkeys(factors_of[i])
            if len(region) < size:
                region += (new := {j for c in factors_of[i] for j in model.scopes[c]} - inside)
                inside |= new
        other = rng.integers(max(states[i] for i in region)) if rng.random() < 0.5 else None
        choices = {
            i: np.arange(states[i]) if other is None else np.unique([best[i], other % states[i]]) for i in region
        }
        part, now = _within(model, list(touched), choices, best), [int((c < best[i]).sum()) for i, c in choices.items()]
        new_states = eliminate(part, plan(part, _LARGEST_TABLE, rng).order, now)
        tried = 0 if part.log_value(new_states) > part.log_value(now) + 1e-9 else tried + len(region)
        for (i, own), state in zip(choices.items(), new_states, strict=True):
            best[i] = int(own[state])
    return best


def _within(
    model: GraphicalModel, factors: list[int], choices: dict[int, np.ndarray], assignment: list[int]
) -> GraphicalModel:
    """Those factors as a model of the variables of `choices`, in its order and with its states alone."""
    position, scopes, tables = {i: k for k, (i, own) in enumerate(choices.items()) if len(own) > 1}, [], []
    for c in factors:
        if free := [i for i in model.scopes[c] if i in position]:
            table = model.tables[c][tuple(slice(None) if i in position else assignment[i] for i in model.scopes[c])]
            for p, i in enumerate(free):
                table = table if len(choices[i]) == table.shape[p] else table.take(choices[i], p)
            scopes.append(tuple(position[i] for i in free))
            tables.append(table)
    return GraphicalModel(tuple(map(len, choices.values())), tuple(scopes), tuple(tables))
