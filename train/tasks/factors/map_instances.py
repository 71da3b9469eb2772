"""The FGNN paper's MAP problems (section 4.1), and their exact solutions.

D1 to D4 are chains of 30 binary variables with unary log-potentials from U[0, 1]. The paper speaks of budget
windows of 8; its code, which this follows, has 22 windows of 9. Each allows at most k ones.

    set   pairwise (00, 01, 10, 11)   k
    d1    0, 0.1, 0.2, 1              5
    d2    0, 0, 0, U[0, 2]            5
    d3    as d2                       uniform on 1 to 8, for each window
    d4    as d2                       no windows

"trees" are random trees of 8 to 40 variables, and "chains" have 30; all their log-potentials are from N(0, 1).
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

MapSet = Literal["d1", "d2", "d3", "d4", "trees", "chains"]
VARIABLES, WINDOW = 30, 9


@dataclass(frozen=True)
class Instances:
    """Problems that share one structure. Variable i + 1 has the pair i, with its parent, an earlier variable."""

    parents: np.ndarray  # (V - 1,)
    unary: np.ndarray  # (B, V, 2)
    pairwise: np.ndarray  # (B, V - 1, 2, 2): the parent's state, then the child's.
    budgets: np.ndarray  # (B, windows); there may be none.

    @property
    def pairs(self) -> np.ndarray:
        return np.column_stack([self.parents, np.arange(1, len(self.parents) + 1)])

    def windows(self, size: int = WINDOW) -> np.ndarray:
        """(windows, size): the first `size` variables of each."""
        return np.arange(self.budgets.shape[1])[:, None] + np.arange(size)

    def scaled(self, scale: float) -> "Instances":
        return Instances(self.parents, scale * self.unary, scale * self.pairwise, self.budgets)

    def breaks_a_budget(self, states: np.ndarray) -> np.ndarray:
        return np.asarray((states[:, self.windows()].sum(axis=2) > self.budgets).any(axis=1))


def draw(name: MapSet, count: int, rng: np.random.Generator) -> Instances:
    if name in ("trees", "chains"):
        n, reach = (int(rng.integers(8, 41)), 4) if name == "trees" else (VARIABLES, 1)
        parents = np.array([rng.integers(max(0, i - reach), i) for i in range(1, n)])
        return Instances(
            parents, rng.normal(size=(count, n, 2)), rng.normal(size=(count, n - 1, 2, 2)), np.zeros((count, 0), int)
        )
    pairwise = np.zeros((count, VARIABLES - 1, 2, 2))
    if name == "d1":
        pairwise[:] = [[0, 0.1], [0.2, 1]]
    else:
        pairwise[..., 1, 1] = rng.uniform(0, 2, (count, VARIABLES - 1))
    shape = count, 0 if name == "d4" else VARIABLES - WINDOW + 1
    budgets = rng.integers(1, WINDOW, shape) if name == "d3" else np.full(shape, 5)
    return Instances(np.arange(VARIABLES - 1), rng.random((count, VARIABLES, 2)), pairwise, budgets)


def exact_map(instances: Instances) -> np.ndarray:
    """(B, V), by dynamic programming."""
    return _along_the_chain(instances) if instances.budgets.size else _up_the_tree(instances)


def _up_the_tree(instances: Instances) -> np.ndarray:
    below, items = instances.unary.copy(), np.arange(len(instances.unary))
    for parent, child in instances.pairs[::-1]:
        below[:, parent] += (instances.pairwise[:, child - 1] + below[:, child, None]).max(axis=2)
    states = below.argmax(axis=2)
    for parent, child in instances.pairs:
        states[:, child] = (instances.pairwise[items, child - 1, states[:, parent]] + below[:, child]).argmax(axis=1)
    return states


def _along_the_chain(instances: Instances) -> np.ndarray:
    """The state is the last 8 variables, with the newest in the lowest bit."""
    count, n, _ = instances.unary.shape
    memory, items = 1 << WINDOW - 1, np.arange(count)
    ones = np.bitwise_count(np.arange(2 * memory))
    best, choices = np.full((count, memory), -np.inf), []
    best[:, :2] = instances.unary[:, 0]
    for i in range(1, n):
        step = instances.pairwise[:, i - 1] + instances.unary[:, i, None]
        extended = (best.reshape(count, -1, 2, 1) + step[:, None]).reshape(count, -1)  # The last 9 variables.
        if i >= WINDOW - 1:
            extended[ones > instances.budgets[:, i - WINDOW + 1, None]] = -np.inf
        choices.append(extended[:, memory:] > extended[:, :memory])
        best = np.maximum(extended[:, memory:], extended[:, :memory])
    state, states = best.argmax(axis=1), []
    for oldest in reversed(choices):
        states.append(state & 1)
        state = (state + memory * oldest[items, state]) >> 1
    return np.column_stack([state & 1, *reversed(states)])
