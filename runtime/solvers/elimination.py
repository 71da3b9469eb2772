"""Bucket elimination (Dechter, 1999): the exact optimum, at a cost that is exponential in the treewidth."""

import heapq
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel


@dataclass(frozen=True)
class Plan:
    order: list[int]
    entries: int  # The total size of the tables that the elimination makes.


def plan(
    model: GraphicalModel, largest: int, rng: np.random.Generator | None = None, deadline: float = math.inf
) -> Plan:
    """Order the variables for elimination by min-fill, so that no table has over `largest` entries.

    Without `rng`, the order ends where that becomes impossible. With `rng`, a variable with many neighbours is left out
    at each such point, and the order goes on.
    """
    states, neighbours = model.cardinalities, dict[int, set[int]]()
    for scope in model.scopes:
        for i in scope:
            neighbours.setdefault(i, set()).update(scope)
    luck = dict(zip(neighbours, rng.random(len(neighbours)).tolist() if rng else neighbours, strict=True))

    def key(i: int) -> tuple[float, int, float, int]:
        near = neighbours[i]
        size = math.prod(states[j] for j in near) if len(near) <= 32 else largest + 1
        return math.inf if size > largest else sum(len(near - neighbours[j]) for j in near), size, luck[i], i

    keys = {i: key(i) for i in neighbours}
    heap, order, entries = sorted(keys.values()), [], 0
    while keys and time.monotonic() < deadline:
        fill, size, _, i = top = heapq.heappop(heap)
        if keys.get(i) != top:
            continue
        if fill < math.inf:
            order.append(i)
            entries += size
        elif rng is None:
            break
        else:
            heapq.heappush(heap, top)
            i = max(neighbours[i], key=lambda j: len(neighbours[j]) * luck[j])
        del keys[i]
        near = neighbours.pop(i) - {i}
        for j in near:
            neighbours[j].discard(i)
            if fill < math.inf:
                neighbours[j] |= near
        for j in near:
            keys[j] = key(j)
            heapq.heappush(heap, keys[j])
    return Plan(order, entries)


def eliminate(model: GraphicalModel, order: Sequence[int], assignment: Sequence[int]) -> list[int]:
    """The best assignment that differs from the given one only in the variables of `order`."""
    rank, states = {i: k for k, i in enumerate(order)}, model.cardinalities
    buckets: dict[int, list[tuple[list[int], np.ndarray]]] = {i: [] for i in order}
    for scope, table in zip(model.scopes, model.tables, strict=True):
        if free := [i for i in scope if i in rank]:
            axes = sorted(range(len(free)), key=lambda p: rank[free[p]])
            cut = table[tuple(slice(None) if i in rank else assignment[i] for i in scope)]
            buckets[free[axes[0]]].append(([free[p] for p in axes], cut.transpose(axes)))
    choices = []
    for i in order:
        bucket = sorted(buckets.pop(i), key=lambda pair: pair[1].size)
        joined = sorted({j for own, _ in bucket for j in own}, key=rank.__getitem__)
        first, *others = (table.reshape([states[j] if j in own else 1 for j in joined]) for own, table in bucket)
        total = sum(others, first)
        choices.append((i, joined[1:], total.argmax(axis=0).astype(np.min_scalar_type(states[i]))))
        if joined[1:]:
            buckets[joined[1]].append((joined[1:], total.max(axis=0)))
    best = list(assignment)
    for i, later, choice in reversed(choices):
        best[i] = int(choice[tuple(best[j] for j in later)])
    return best


def optimum(model: GraphicalModel, largest: int, deadline: float = math.inf) -> list[int] | None:
    """The best assignment, unless that takes a table of over `largest` entries, or sixteen such in all."""
    found = plan(model, largest, deadline=deadline)
    if len(found.order) < len({i for scope in model.scopes for i in scope}) or found.entries > 16 * largest:
        return None
    return eliminate(model, found.order, [0] * len(model.cardinalities))
