"""Data that needs no download."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.text.records import Record


def regular_graphs(count: int, nodes: int = 20) -> list[Record]:
    """3-regular graphs, which all look the same to 1-WL. Every second graph has a triangle, and so the class 1."""
    rng, records = np.random.default_rng(0), list[Record]()
    while len(records) < count:
        u, v = rng.permutation(np.arange(3 * nodes) // 3).reshape(2, -1)
        joined = np.zeros((nodes, nodes), bool)
        joined[u, v] = joined[v, u] = u != v
        if joined.sum() == 3 * nodes and (joined @ joined & joined).any() == len(records) % 2:
            records.append(Record(Graph(nodes, np.column_stack([u, v])), len(records) % 2))
    return records


def molecule_like_graphs(count: int, seed: int = 0) -> list[Record]:
    """Sparse labelled graphs of MUTAG's sizes, 10 to 28 nodes, with random classes."""
    rng, records = np.random.default_rng(seed), []
    for n in rng.triangular(10, 16, 29, count).astype(int):
        tree = [(node, node - rng.integers(1, min(node, 3) + 1)) for node in range(1, n)]
        rings = [(node, node + 5) for node in range(0, n - 5, 6)]
        records.append(Record(Graph(n, tree + rings, rng.choice(3, n, p=[0.7, 0.2, 0.1])), int(rng.integers(2))))
    return records


def write_graph_text(file: Path, records: Iterable[Record]) -> None:
    """Graphs with whole-number node labels and classes, in the authors' text format."""
    blocks = []
    for record in records:
        graph: Graph = record.item
        neighbours: list[set[int]] = [set() for _ in range(graph.num_nodes)]
        for u, v in graph.edges.tolist():
            neighbours[u].add(v)
            neighbours[v].add(u)
        labels = [0] * graph.num_nodes if graph.node_labels is None else graph.node_labels.tolist()
        lines = [(label, len(near), *sorted(near)) for label, near in zip(labels, neighbours, strict=True)]
        blocks.append("".join(" ".join(map(str, line)) + "\n" for line in [(graph.num_nodes, record.target), *lines]))
    file.write_text(f"{len(blocks)}\n" + "".join(blocks))
