"""Data that needs no download."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.text.records import Record

# With 41 nodes these skips give all ten circular skip-link graphs (Murphy et al., ICML 2019).
SKIPS = (2, 3, 4, 5, 6, 9, 11, 12, 13, 16)


def skip_link_graphs(copies: int, seed: int = 0, nodes: int = 41) -> list[Record]:
    """Rings with one chord length each, randomly relabelled. All are 4-regular, so 1-WL sees one graph."""
    rng, ring, records = np.random.default_rng(seed), np.arange(nodes), []
    for skip in SKIPS * copies:
        edges = np.concatenate([np.column_stack([ring, (ring + step) % nodes]) for step in (1, skip)])
        records.append(Record(Graph(nodes, rng.permutation(nodes)[edges]), skip))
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
