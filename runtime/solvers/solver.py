"""The best assignment of a graphical model that can be found in the time given.

`solve` takes these steps, and stops at the first proof:

- Max-product, which is exact if there is no cycle.
- Elimination, which is exact. It runs if no table grows past 8 million entries: a treewidth of about 22 for binary
  variables.
- Decimation and repair, if the assignment so far is impossible. That can prove that none is possible.
- Improvement, which solves one region after another exactly, and proves nothing.
- With `exact`, toulbar2, for the time that is left.

A run that ends before its time limit gives the same answer every time.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.schema import require
from graphkiln.runtime.solvers import toulbar
from graphkiln.runtime.solvers.constraints import find_possible
from graphkiln.runtime.solvers.elimination import optimum
from graphkiln.runtime.solvers.local_search import improve
from graphkiln.runtime.solvers.max_product import propagate

_LARGEST_TABLE = 2**23  # The most entries in one table of the elimination, which then needs some 300 MB at most.
_PATIENCE = 24


@dataclass(frozen=True)
class Solution:
    assignment: list[int]
    log_value: float | None  # Scored from the tables; None if the assignment is impossible.
    converged: bool  # Whether max-product's messages stopped changing.
    iterations: int
    optimal: bool  # True only if that is proved.
    unsatisfiable: bool  # True only if it is proved that no assignment is possible.


def solve(
    model: GraphicalModel,
    evidence: Mapping[int, int],
    *,
    iterations: int = 200,
    damping: float = 0.5,
    exact: bool = False,
    seconds: float = 60,
) -> Solution:
    """Max-product; then elimination if the model is narrow enough, and otherwise search."""
    require(0 < seconds <= math.inf, "--time-limit", seconds, "a positive number of seconds")
    if exact:
        toulbar.require_toulbar2()
    started, given = time.monotonic(), model.observing(evidence)
    deadline, own_deadline = started + seconds, started + seconds / (2 if exact else 1)
    messages = propagate(model, evidence, iterations=iterations, damping=damping, deadline=started + seconds / 3)
    best, proved = messages.assignment, messages.exact
    if not proved and (eliminated := optimum(given, _LARGEST_TABLE, deadline)):
        best, proved = eliminated, True
    if not proved and given.log_value(best) == -np.inf:
        scores = [np.maximum(own, -1e9) for own in messages.beliefs]
        found, proved = find_possible(given, scores, deadline=own_deadline)
        best = found or best
    proved = proved or given.log_value(best) == float(sum(table.max() for table in given.tables))
    if not proved and given.log_value(best) > -np.inf:
        best = improve(given, best, _PATIENCE, own_deadline)
    if not proved and exact and (left := deadline - time.monotonic()) > 0:
        best, proved = toulbar.branch_and_bound(given, best, left)
    best = [evidence.get(i, state) for i, state in enumerate(best)]  # Even if nothing is possible, keep the evidence.
    possible = (value := model.log_value(best)) > -np.inf
    status = proved and possible, proved and not possible
    return Solution(best, value if possible else None, messages.converged, messages.iterations, *status)
