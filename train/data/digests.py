"""Hashes that recognise an item when it turns up again, even in another file."""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from graphkiln.runtime.items.graph import Graph
from graphkiln.train.data.memo import once

DIGEST = np.dtype("<u8")
_ROUNDS = 3


def content_hash(values: Iterable[Any]) -> bytes:
    """Hash the numbers and texts in items, arrays and tuples, in order."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                add(getattr(value, field.name))
        elif isinstance(value, tuple | dict):
            for entry in value.items() if isinstance(value, dict) else value:
                add(entry)
        elif value is not None:
            digest.update(np.asarray(value).tobytes())

    for value in values:
        add(value)
    return digest.digest()


def digests(items: Iterable[Any]) -> np.ndarray:
    """One number for each. A graph's does not depend on the order of its nodes, nor a molecule's on its spelling."""
    return np.frombuffer(b"".join(once(item, "digest", partial(_digest, item)) for item in items), DIGEST)


def _digest(item: Any) -> bytes:
    return content_hash([_colours(item) if isinstance(item, Graph) else item])[: DIGEST.itemsize]


def _colours(graph: Graph) -> np.ndarray:
    """The pairs' sorted colours after some rounds of 3-WL. Graphs that share them are one graph to a PPGN as well."""
    n, (u, v) = graph.num_nodes, graph.edges.T
    pairs = np.zeros((n, n), np.uint64)
    pairs[u, v] = pairs[v, u] = _of_rows(len(u), graph.edge_labels, graph.edge_features)
    nodes = _of_rows(n, graph.node_labels, graph.node_features)
    if graph.positions is not None:
        radii = np.linalg.norm(graph.positions - graph.positions.mean(axis=0), axis=1, keepdims=True)
        nodes += _of_rows(n, None, (radii / (radii.max() or 1)).round(2))
    pairs.flat[:: n + 1] += _mixed(nodes)
    for _ in range(_ROUNDS):
        pairs = _mixed(pairs)
        left, right = ((pairs >> np.uint64(shift) & np.uint64(0xFFFFF)).astype(np.float64) for shift in (0, 32))
        pairs += (left @ right).astype(np.uint64)  # Exact, up to graphkiln's limit of nodes.
    return np.sort(pairs, axis=None)


def _of_rows(count: int, labels: np.ndarray | None, features: np.ndarray | None) -> np.ndarray:
    if labels is None and features is None:
        return np.full(count, zlib.crc32(b"0") + 1, np.uint64)
    names = [0] * count if labels is None else labels.tolist()
    rows = np.zeros((count, 0), "<f4") if features is None else features.astype("<f4") + 0.0  # No -0.
    found = [zlib.crc32(row.tobytes(), zlib.crc32(str(name).encode())) for name, row in zip(names, rows, strict=False)]
    return np.array(found, np.uint64) + np.uint64(1)


def _mixed(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(1)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
