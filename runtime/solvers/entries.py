"""A model's tables end to end, so that NumPy works on all of them at once."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel


class Entries:
    """Where each table's entries lie. Models of one structure share this. An edge links a factor and a variable."""

    def __init__(self, states: tuple[int, ...], scopes: tuple[tuple[int, ...], ...]) -> None:
        self.factors_of: list[list[int]] = [[] for _ in states]
        edges, starts = [], [0]
        for c, scope in enumerate(scopes):
            stride = math.prod(states[i] for i in scope)
            starts.append(starts[-1] + stride)
            for i in scope:
                edges.append((c, i, stride := stride // states[i]))
                self.factors_of[i].append(c)
        self.starts, self._shape = np.array(starts), (len(states), max(states, default=1))
        self._factor, self._variable, self._stride = np.array(edges, int).reshape(-1, 3).T.copy()
        has_state = np.arange(self._shape[1]) < np.array(states, int)[:, None]
        self._edge, state = has_state[self._variable].nonzero()
        self._step, self._slot = state * self._stride[self._edge], self._variable[self._edge] * self._shape[1] + state
        self.absent = np.where(has_state, 0, -np.inf)

    def chosen(self, assignment: Sequence[int]) -> np.ndarray:
        """The position of the entry that the assignment chooses in each table."""
        moved = np.array(assignment, int)[self._variable] * self._stride
        return self.starts[:-1] + np.bincount(self._factor, moved, len(self.starts) - 1).astype(int)

    def around(self, flat: np.ndarray, assignment: Sequence[int]) -> np.ndarray:
        """(variables, states): the sum of each variable's factors, if it alone were in that state."""
        first = self.chosen(assignment)[self._factor] - np.array(assignment, int)[self._variable] * self._stride
        values = flat[first[self._edge] + self._step]
        return np.bincount(self._slot, values, self.absent.size).reshape(self._shape) + self.absent


entries_of = lru_cache(maxsize=16)(Entries)


def end_to_end(model: GraphicalModel) -> np.ndarray:
    return np.concatenate([np.zeros(0), *model.tables], axis=None)
