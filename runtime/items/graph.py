"""The graph input type."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items import arrays

try:
    HOST: Any = import_module("graphkiln.runtime.tasks.graphs._host")
except ImportError:  # It was installed without a compiler.
    HOST = None

NODE_PARTS = ("node_labels", "node_features", "positions")
EDGE_PARTS = ("edge_labels", "edge_features")


@dataclass(frozen=True, eq=False)
class Graph:
    """An undirected graph on the nodes 0 to `num_nodes` - 1.

    An edge listed once, twice or in either direction is one edge, and a self-loop is kept. Labels are
    whole numbers or text, features are rows of reals; those of edges follow the order of `edges`.
    The fields are stored as read-only arrays, with each edge once, as (smaller, larger), sorted.
    """

    num_nodes: int
    edges: Any = ()
    node_labels: Any = None
    node_features: Any = None
    edge_labels: Any = None
    edge_features: Any = None
    positions: Any = None  # Each node's coordinates. A model reads only the distances between them.

    def __post_init__(self) -> None:
        if HOST and HOST.normalise(self, limits.NODES):
            return
        n: Any = self.num_nodes
        n = int(n) if isinstance(n, float) and n.is_integer() else n
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
            raise InputError(f"num_nodes is {n!r}, but a graph needs a whole number of nodes, at least 1")
        limits.check_limit("the number of nodes", int(n), limits.NODES)
        n = int(n)
        object.__setattr__(self, "num_nodes", n)

        edges = np.sort(_edges(self.edges, n), axis=1)
        _, first, same = np.unique(edges[:, 0] * n + edges[:, 1], return_index=True, return_inverse=True)
        self._store("edges", edges[first])
        for name in NODE_PARTS + EDGE_PARTS:
            if getattr(self, name) is None:
                continue
            read = arrays.labels if name.endswith("labels") else arrays.features
            if name in NODE_PARTS:
                self._store(name, read(name, getattr(self, name), n, "node"))
                continue
            values = read(name, getattr(self, name), len(edges), "listed edge")
            clashes = np.argwhere(values != values[first][same])
            if len(clashes):
                k = clashes[0, 0]
                raise InputError(
                    f"the edge {tuple(edges[k].tolist())} is listed with different {name}, "
                    f"{values[first][same][k]} and {values[k]}; graphs are undirected, so give it one value"
                )
            self._store(name, values[first])

    def _store(self, name: str, array: np.ndarray) -> None:
        array.flags.writeable = False
        object.__setattr__(self, name, array)


def _edges(value: Any, num_nodes: int) -> np.ndarray:
    unsized = not isinstance(value, np.ndarray | list | tuple) and not hasattr(value, "detach")
    edges = arrays.integers("edges", list(value) if unsized and hasattr(value, "__iter__") else value)
    if edges.size == 0:
        return edges.reshape(0, 2)
    if edges.ndim != 2 or edges.shape[1] != 2:
        raise InputError(f"edges has shape {edges.shape}, but must be a list of (node, node) pairs")
    outside = ((edges < 0) | (edges >= num_nodes)).any(axis=1)
    if outside.any():
        raise InputError(
            f"the edge {tuple(edges[outside][0].tolist())} is out of range; "
            f"a graph of {num_nodes} nodes numbers them 0 to {num_nodes - 1}"
        )
    return edges


def node_degrees(graph: Graph) -> np.ndarray:
    """A self-loop counts once."""
    u, v = graph.edges.T
    return np.bincount(np.concatenate([u, v[u != v]]), minlength=graph.num_nodes)


def select_nodes(graph: Graph, nodes: np.ndarray) -> Graph:
    """The subgraph on `nodes`, numbered in that order. A permutation relabels the graph."""
    position = np.full(graph.num_nodes, -1)
    position[nodes] = np.arange(len(nodes))
    edges = position[graph.edges]
    kept = (edges >= 0).all(axis=1)
    parts = {name: part[nodes if name in NODE_PARTS else kept] for name, part in parts_of(graph).items()}
    return Graph(len(nodes), edges[kept], **parts)


def parts_of(graph: Graph) -> dict[str, np.ndarray]:
    """The optional fields that the graph has."""
    return {name: part for name in NODE_PARTS + EDGE_PARTS if (part := getattr(graph, name)) is not None}
