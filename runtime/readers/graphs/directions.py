"""A file of undirected graphs lists every edge both ways, or each once. A mixture is directed, or has lost lines."""

import numpy as np

from graphkiln.runtime.errors import InputError


def one_way_edges(edges: np.ndarray, n: int) -> np.ndarray:
    """The edges whose reverse is not listed."""
    forth, back = edges @ (n, 1), edges @ (1, n)
    return edges[:0] if np.array_equal(np.sort(forth), np.sort(back)) else edges[~np.isin(forth, back)]


def require_undirected(edges: np.ndarray, n: int, first: int = 0) -> None:
    """`first` is the file's number for node 0."""
    if 0 < len(lone := one_way_edges(edges, n)) < np.count_nonzero(edges[:, 0] != edges[:, 1]):
        raise InputError(
            f"the edge {tuple((lone[0] + first).tolist())} is listed one way, and others both ways, so the graph is "
            "directed or has lost an edge; list every edge both ways"
        )
