"""A model's join graph (Mateescu, Kask, Gogate and Dechter, 2010), as index tables for max-product without a scatter.

A factor whose scope lies within another's is added to that one; the rest are the clusters. Clusters that share
several variables pass one message on all of those, through a joint. Without that, each such overlap is a short cycle.
Every variable's clusters stay joined as a tree, so no evidence is counted twice. Where no two factors share more than
one variable, this is the factor graph.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec, corner

Scope = tuple[int, ...]
_PARTNERS = 16  # Of the clusters that share a pair of variables, each is compared with this many earlier ones.

# An entry is one of a cluster's table; an edge links a cluster and a variable. Both count from 1, and 0 is none.
LAYOUT: Layout = {
    "edge_variable": TensorSpec("int32", ("edges",)),  # From 0.
    "variable_edges": TensorSpec("int32", ("degree", "variables")),
    "edge_entries": TensorSpec("int32", ("width", "edges", "states")),  # The entries that each message maximises over.
    "entry_edges": TensorSpec("int32", ("arity", "entries", 2)),  # An edge, and the entry's state on it.
    "joint_entries": TensorSpec("int32", ("joint_width", "joints", 2, "joint_states")),
    "entry_joints": TensorSpec("int32", ("joint_arity", "entries", 2)),  # A joint's side, and the state.
    "edge_features": TensorSpec("float32", ("edges", 4)),  # On a cycle; the logarithms of degree, arity and states.
    "joint_on_cycle": TensorSpec("float32", ("joints",)),
}


@dataclass(frozen=True)
class JoinGraph:
    tensors: Tensors
    clusters: list[Scope]
    starts: np.ndarray  # Each cluster's first entry, and then the number of entries.
    sources: np.ndarray  # Entry `targets[k]` adds entry `sources[k]` of the factors' tables, laid end to end.
    targets: np.ndarray


@lru_cache(maxsize=16)
def join_graph(states: tuple[int, ...], scopes: tuple[Scope, ...]) -> JoinGraph:
    clusters, homes = _clusters(scopes)
    joints, edges = _links(clusters)
    shapes = [tuple(states[i] for i in cluster) for cluster in clusters]
    starts = np.cumsum([0, *map(math.prod, shapes)])

    def project(c: int, onto: Scope) -> tuple[np.ndarray, np.ndarray]:
        return _projection(shapes[c], tuple(map(clusters[c].index, onto)))

    def tables(links: Sequence[tuple[int, Scope]], least: int) -> tuple[np.ndarray, np.ndarray]:
        found = [project(c, onto) for c, onto in links]
        width, size = np.max([(1, least), *(rows.shape for _, rows in found)], axis=0).tolist()
        slots = np.bincount([c for c, _ in links], minlength=1)
        padded = max(width * len(links) * size, 2 * int(slots.max()) * int(starts[-1]))
        limits.check_limit("the size of the network's tables for this model", padded, limits.TABLE_ENTRIES)
        entries = np.zeros((width, len(links), size), np.int32)
        reads = np.zeros((max(1, slots.max()), starts[-1], 2), np.int32)
        for k, ((c, _), (state, rows)) in enumerate(zip(links, found, strict=True)):
            entries[:, k][corner(rows.shape)] = rows + starts[c] + 1
            slots[c] -= 1
            own = reads[slots[c], starts[c] : starts[c + 1]]
            own[:, 0], own[:, 1] = k + 1, state
        return entries, reads

    edge_entries, entry_edges = tables([(c, (i,)) for c, i in edges], max(states))
    joint_entries, entry_joints = tables([(c, shared) for *sides, shared in joints for c in sides], 1)
    variable = np.array([i for _, i in edges], np.int32)
    degrees = np.bincount(variable, minlength=len(states))
    limits.check_limit("the variable table's size", len(states) * int(degrees.max()), limits.TABLE_ENTRIES)
    variable_edges, filled = np.zeros((max(1, degrees.max()), len(states)), np.int32), [0] * len(states)
    for k, (_, i) in enumerate(edges):
        variable_edges[filled[i], i] = k + 1
        filled[i] += 1
    on_cycle = _on_cycles([*((c, -1 - i) for c, i in edges), *((a, b) for a, b, _ in joints)])
    sizes = np.array([(degrees[i], len(clusters[c]), states[i]) for c, i in edges], float).reshape(-1, 3)
    tensors = {
        "edge_variable": variable,
        "variable_edges": variable_edges,
        "edge_entries": edge_entries,
        "entry_edges": entry_edges,
        "joint_entries": joint_entries.reshape(len(joint_entries), len(joints), 2, joint_entries.shape[2]),
        "entry_joints": entry_joints,
        "edge_features": np.column_stack([on_cycle[: len(edges)], np.log(sizes.clip(max=16)) - 1]),
        "joint_on_cycle": on_cycle[len(edges) :],
    }
    firsts, none = np.cumsum([0, *(math.prod(states[i] for i in scope) for scope in scopes)]), np.zeros(0, int)
    sources = [first + project(c, scope)[0] for first, c, scope in zip(firsts, homes, scopes, strict=False)]
    targets = [np.arange(starts[c], starts[c + 1]) for c in homes]
    return JoinGraph(tensors, clusters, starts, np.concatenate([none, *sources]), np.concatenate([none, *targets]))


@lru_cache(maxsize=1024)
def _projection(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's state on those axes; and the entries of each state, as a column."""
    others = [p for p in range(len(shape)) if p not in axes]
    entries = np.arange(math.prod(shape), dtype=np.int32).reshape(shape).transpose(*others, *axes)
    rows = entries.reshape(-1, math.prod(shape[p] for p in axes))
    state = np.empty(rows.size, np.int32)
    state[rows] = np.arange(rows.shape[1])
    return state, rows


def _clusters(scopes: Sequence[Scope]) -> tuple[list[Scope], list[int]]:
    """The scopes that lie within no other, and for each scope a cluster that holds it."""
    clusters: list[Scope] = []
    homes, holding = [0] * len(scopes), defaultdict[int, set[int]](set)
    for f in sorted(range(len(scopes)), key=lambda f: -len(scopes[f])):
        homes[f] = min(set.intersection(*sorted((holding[i] for i in scopes[f]), key=len)), default=len(clusters))
        if homes[f] == len(clusters):
            clusters.append(scopes[f])
            for i in scopes[f]:
                holding[i].add(homes[f])
    return clusters, homes


def _links(clusters: Sequence[Scope]) -> tuple[list[tuple[int, int, Scope]], list[tuple[int, int]]]:
    """The joints (cluster, cluster, variables) and the edges (cluster, variable).

    Kruskal's algorithm for each variable, with the widest overlaps first. If there is a junction tree, this is one.
    """
    by_pair, overlaps = defaultdict[Scope, list[int]](list), set[tuple[int, int]]()
    for c, cluster in enumerate(clusters):
        for pair in itertools.combinations(sorted(cluster), 2):
            overlaps.update((other, c) for other in by_pair[pair][-_PARTNERS:])
            by_pair[pair].append(c)
    parents = {(c, i): c for c, cluster in enumerate(clusters) for i in cluster}

    def root(c: int, i: int) -> int:
        while parents[c, i] != c:
            parents[c, i] = c = parents[parents[c, i], i]
        return c

    joints, shared = [], {(a, b): sorted({*clusters[a]} & {*clusters[b]}) for a, b in sorted(overlaps)}
    for a, b in sorted(shared, key=lambda pair: -len(shared[pair])):
        if len(apart := tuple(i for i in shared[a, b] if root(a, i) != root(b, i))) > 1:
            joints.append((a, b, apart))
            for i in apart:
                parents[root(a, i), i] = root(b, i)
    groups, load, edges = defaultdict[tuple[int, int], list[int]](list), [0] * len(clusters), []
    for c, i in list(parents):
        groups[root(c, i), i].append(c)
    for (_, i), members in sorted(groups.items(), key=lambda group: len(group[1])):
        load[c := min(members, key=load.__getitem__)] += 1
        edges.append((c, i))
    return joints, edges


def _on_cycles(links: Sequence[tuple[int, int]]) -> np.ndarray:
    """1 for each link that is left when leaves are cut off again and again: those on cycles, or between them."""
    at, left = defaultdict[int, set[int]](set), np.ones(len(links))
    for k, link in enumerate(links):
        for node in link:
            at[node].add(k)
    leaves = [node for node, own in at.items() if len(own) == 1]
    for leaf in leaves:
        for k in list(at[leaf]):
            left[k] = 0
            for node in links[k]:
                at[node].discard(k)
                if len(at[node]) == 1:
                    leaves.append(node)
    return left
