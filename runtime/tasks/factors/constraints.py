"""The search for an assignment that no zero in a table forbids."""

import heapq
import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from graphkiln.runtime.tasks.factors.model import GraphicalModel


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
        self._queue = sorted(map(self._key, range(len(leads))))
        constant = any(not scope for scope, _ in self._constraints)
        self.impossible = constant or not self._propagate(range(len(self._constraints)))  # True once that is proved.

    def run(self, dead_ends: int, deadline: float = math.inf) -> list[int] | None:
        """Search from the top, with what earlier runs have learned, and give up after so many dead ends."""
        decisions: list[tuple[int, int]] = []  # A variable, and the trail's length before it was fixed.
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


def _supports(allowed: np.ndarray) -> list[list[int]]:
    """For each position and state, an integer with a bit for each allowed entry that has that state there."""
    return [
        [int.from_bytes(np.packbits(column == state).tobytes()) for state in range(states)]
        for column, states in zip(np.argwhere(allowed).T, allowed.shape, strict=True)
    ]
