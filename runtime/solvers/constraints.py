"""The search for an assignment that no zero in a table forbids."""

import heapq
import math
import random
import time
from collections.abc import Iterable, Sequence

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel

_UPHILL = 0.3  # The chance that repair keeps a harmful change is this, to the power of the extra constraints broken.
_STEPS = 1000  # So many steps of repair take about as long as one dead end.


def find_possible(
    model: GraphicalModel, scores: Sequence[np.ndarray], dead_ends: float = math.inf, deadline: float = math.inf
) -> tuple[list[int] | None, bool]:
    """A possible assignment, near the one that `scores` rank first; and whether it is proved that there is none.

    Decimation and repair take turns, each for longer every time.
    """
    decimation, repair, effort = Decimation(model, scores), None, 50
    while not (found := decimation.run(effort, deadline)) and not decimation.impossible:
        repair = repair or Repair(model, [int(own.argmax()) for own in scores])
        if (found := repair.run(_STEPS * effort, deadline)) or effort >= dead_ends or time.monotonic() > deadline:
            break
        dead_ends, effort = dead_ends - effort, effort + effort // 4
    return found, decimation.impossible


class Decimation:
    """Fix the surest variable at its best state, strike out the states that this forbids, and go back at a dead end.

    That is backtracking with generalised arc consistency. Variables that meet dead ends move to the front
    (Boussemart et al., 2004). Given enough dead ends, it finds an assignment or shows that there is none.
    """

    def __init__(self, model: GraphicalModel, scores: Sequence[np.ndarray]) -> None:
        """`scores` ranks each variable's states."""
        self.domains = [tuple(np.argsort(-own, kind="stable").tolist()) for own in scores]  # The best state first.
        leads = [own[d[0]] - own[d[1]] if len(d) > 1 else 0.0 for own, d in zip(scores, self.domains, strict=True)]
        self._leads, self._blame = list(map(float, leads)), [0] * len(leads)
        self._constraints = [
            (scope, _supports(allowed))
            for scope, table in zip(model.scopes, model.tables, strict=True)
            if not (allowed := table > -np.inf).all()
        ]
        self._watching: list[list[int]] = [[] for _ in leads]
        for c, (scope, _) in enumerate(self._constraints):
            for i in scope:
                self._watching[i].append(c)
        self._trail: list[tuple[int, tuple[int, ...]]] = []
        self._queue: list[tuple[float, float, int]] = []
        constant = any(not scope for scope, _ in self._constraints)
        self.impossible = constant or not self._propagate(range(len(self._constraints)))  # True once that is proved.

    def run(self, dead_ends: int, deadline: float = math.inf) -> list[int] | None:
        """Search from the top, with what earlier runs have learned, and give up after so many dead ends."""
        decisions: list[tuple[int, int]] = []  # A variable, and the trail's length before it was fixed.
        self._queue = sorted(map(self._key, range(len(self.domains))))
        while not self.impossible:
            if (i := self._next()) is None:
                return [domain[0] for domain in self.domains]
            decisions.append((i, len(self._trail)))
            self._set(i, self.domains[i][:1])
            while not self._propagate(self._watching[i]):
                if not decisions:
                    self.impossible = True
                    return None
                dead_ends = dead_ends - 1 if time.monotonic() < deadline else 0
                i, length = decisions.pop() if dead_ends > 0 else decisions[0]
                while len(self._trail) > length:
                    j, self.domains[j] = self._trail.pop()
                    heapq.heappush(self._queue, self._key(j))
                if dead_ends <= 0:
                    return None
                self._set(i, self.domains[i][1:])
        return None

    def _key(self, i: int) -> tuple[float, float, int]:
        return -self._blame[i] / len(self.domains[i]), -self._leads[i], i

    def _next(self) -> int | None:
        while self._queue:
            i = (top := heapq.heappop(self._queue))[-1]
            if len(self.domains[i]) > 1 and top == self._key(i):
                return i
        return None

    def _set(self, i: int, domain: tuple[int, ...]) -> None:
        self._trail.append((i, self.domains[i]))
        self.domains[i] = domain
        if len(domain) > 1:
            heapq.heappush(self._queue, self._key(i))

    def _propagate(self, changed: Iterable[int]) -> bool:
        pending = dict.fromkeys(changed)
        while pending:
            scope, supports = self._constraints[c := pending.popitem()[0]]
            alive = -1
            for i, masks in zip(scope, supports, strict=True):
                alive &= sum(masks[state] for state in self.domains[i])
            if not alive:
                for i in scope:
                    self._blame[i] += 1
                    heapq.heappush(self._queue, self._key(i))
                return False
            for i, masks in zip(scope, supports, strict=True):
                if len(kept := tuple(s for s in self.domains[i] if masks[s] & alive)) < len(self.domains[i]):
                    self._set(i, kept)
                    pending |= dict.fromkeys(other for other in self._watching[i] if other != c)
        return True


class Repair:
    """Change a random variable of a broken constraint, and keep a change that breaks more only now and then.

    That is focused Metropolis search (Seitz, Alava and Orponen, 2005). It mends large problems in which
    backtracking gets lost.
    """

    def __init__(self, model: GraphicalModel, assignment: Sequence[int]) -> None:
        self._states, self._assignment, self._chance = model.cardinalities, list(assignment), random.Random(0).random
        hard = [(s, t == -np.inf) for s, t in zip(model.scopes, model.tables, strict=True) if t.min() == -np.inf]
        self._scopes, self._forbids = [scope for scope, _ in hard], [table.tobytes() for _, table in hard]
        self._strides: list[list[tuple[int, int]]] = [[] for _ in assignment]
        self._entries = [0] * len(hard)
        for c, (scope, table) in enumerate(hard):
            for p, i in enumerate(scope):
                self._strides[i].append((c, stride := math.prod(table.shape[p + 1 :])))
                self._entries[c] += stride * assignment[i]
        self._broken, self._listed = list(range(len(hard))), [True] * len(hard)  # The constraints that may be broken.

    def run(self, steps: int, deadline: float = math.inf) -> list[int] | None:
        """Go on for so many steps; None if a constraint is still broken."""
        x, entries, forbids, broken, chance = self._assignment, self._entries, self._forbids, self._broken, self._chance
        while broken and (steps := steps - 1) >= 0 and (steps % 1024 or time.monotonic() < deadline):
            c = broken[k := int(chance() * len(broken))]
            if not forbids[c][entries[c]]:
                broken[k], self._listed[c] = broken[-1], False
                broken.pop()
                continue
            i = self._scopes[c][int(chance() * len(self._scopes[c]))]
            shift = (x[i] + 1 + int(chance() * (self._states[i] - 1))) % self._states[i] - x[i]
            harm = sum(forbids[c][entries[c] + shift * step] - forbids[c][entries[c]] for c, step in self._strides[i])
            if harm <= 0 or chance() < _UPHILL**harm:
                x[i] += shift
                for c, step in self._strides[i]:
                    entries[c] += shift * step
                    if forbids[c][entries[c]] and not self._listed[c]:
                        self._listed[c] = True
                        broken.append(c)
        return None if broken else list(x)


def _supports(allowed: np.ndarray) -> list[list[int]]:
    """For each position and state, an integer with a bit for each allowed entry that has that state there."""
    return [
        [int.from_bytes(np.packbits(column == state).tobytes()) for state in range(states)]
        for column, states in zip(np.argwhere(allowed).T, allowed.shape, strict=True)
    ]
