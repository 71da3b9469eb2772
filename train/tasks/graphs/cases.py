"""Graphs for the parity check. Corner cases are made from given graphs, so their labels are ones the model knows."""

from bisect import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from graphkiln.runtime.items.graph import NODE_PARTS, Graph, parts_of, select_nodes
from graphkiln.runtime.tasks.graphs.codec import GraphCodec
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.tensors import Dims, dims_of


def graph_edge_cases(
    graphs: Sequence[Graph], node_limits: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[str, Graph]]:
    by_size = sorted(graphs, key=lambda graph: graph.num_nodes)
    typical, most = by_size[len(by_size) // 2], node_limits[-1]
    if typical.num_nodes > most:
        typical = resized(typical, most)

    yield "one node", resized(typical, 1)
    yield "relabelled", select_nodes(typical, rng.permutation(typical.num_nodes))
    yield "isolated nodes", _with_edges(typical, (typical.edges >= 2).all(axis=1))
    yield "no edges", _with_edges(typical, np.zeros(len(typical.edges), bool))
    if len(typical.edges):
        looped = typical.edges.copy()
        looped[-1] = looped[-1, 1]
        if not (typical.edges[:, 0] == typical.edges[:, 1]).any():
            yield "self-loop", Graph(typical.num_nodes, looped, **parts_of(typical))
    for n in sorted({n for limit in node_limits for n in (limit, limit + 1) if n <= most}):
        yield f"{n} nodes", resized(min(by_size, key=lambda graph: abs(graph.num_nodes - n)), n)


def covering_graphs(
    encoding: GraphEncoding, n: int, most: int, rng: np.random.Generator
) -> Iterator[tuple[str, Graph]]:
    """A few invented graphs of n nodes that have every label, and one of up to `most` that has every degree."""
    for name in ("node_labels", "edge_labels"):
        labels = np.array(getattr(encoding, name))
        for start in range(0, len(labels), max(1, n - 1)):
            own = getattr(graph := invented_graph(encoding, n, rng), name)
            mixed = labels[(start + np.arange(len(own))) % len(labels)]
            yield f"{name[:4]} labels from {labels[start]} on", _with_part(graph, name, mixed)
    if (size := min(encoding.degrees, most)) > 1:
        edges = [(i, j) for i in range(size) for j in range(i) if i + j >= size - 1]
        parts = parts_of(invented_graph(encoding, size, rng)).items()
        rows = {name: np.arange(size if name in NODE_PARTS else len(edges)) % len(part) for name, part in parts}
        yield "every degree", Graph(size, edges, **{name: part[rows[name]] for name, part in parts})
    yield "one edge", invented_graph(encoding, 2, rng)


def invented_graph(encoding: GraphEncoding, n: int, rng: np.random.Generator) -> Graph:
    """A random tree with a few more edges, whose labels and features are like those of training."""
    parents = [int(rng.integers(max(0, k - 3), k)) for k in range(1, n)]
    pairs = [*zip(parents, range(1, n), strict=True), *rng.integers(0, n, (n // 6, 2)).tolist()]
    edges = Graph(n, [(u, v) for u, v in pairs if u != v]).edges
    parts: dict[str, np.ndarray] = {}
    for kind, count in (("node", n), ("edge", len(edges))):
        if labels := getattr(encoding, f"{kind}_labels"):
            weights = np.array((kind == "node" and encoding.node_label_counts) or [1] * len(labels))
            parts[f"{kind}_labels"] = rng.choice(labels, count, p=weights / weights.sum())
        if (scaling := getattr(encoding, f"{kind}_features")).width:
            parts[f"{kind}_features"] = scaling.invent(count, rng)
    if encoding.distances:
        parts["positions"] = np.zeros((n, 3))
        for k, (parent, step) in enumerate(zip(parents, rng.normal(size=(n - 1, 3)), strict=True), start=1):
            parts["positions"][k] = parts["positions"][parent] + 1.4 * step / np.linalg.norm(step)
    return Graph(n, edges, **parts)


def graph_of_colours(codec: GraphCodec, dims: Dims, rng: np.random.Generator) -> Graph | None:
    """A graph with all the nodes of a colour bucket, and nearly all its colours.

    It consists of copies of the largest invented graph that fits.
    """
    n = dims["nodes"]
    whole = invented_graph(codec.encoding, n, rng)

    def copies(size: int) -> Graph:
        return resized(resized(whole, size), n)

    def overflows(size: int) -> bool:
        own = dims_of(codec.forms["colour"], codec.convert(codec.encode(copies(size)), "colour"))
        return any(own[axis] > dims[axis] for axis in dims)

    size = bisect(range(1, n + 1), False, key=overflows)
    return copies(size) if size else None


def resized(graph: Graph, n: int) -> Graph:
    """The first n nodes of enough disjoint copies of the graph."""
    nodes = np.arange(n) % graph.num_nodes
    edges = np.concatenate([graph.edges + start for start in range(0, n, graph.num_nodes)])
    kept = np.flatnonzero(edges[:, 1] < n)
    rows = {True: nodes, False: kept % max(1, len(graph.edges))}
    return Graph(n, edges[kept], **{k: part[rows[k in NODE_PARTS]] for k, part in parts_of(graph).items()})


def _with_edges(graph: Graph, kept: np.ndarray) -> Graph:
    parts = {name: part if name in NODE_PARTS else part[kept] for name, part in parts_of(graph).items()}
    return Graph(graph.num_nodes, graph.edges[kept], **parts)


def _with_part(graph: Graph, name: str, values: np.ndarray) -> Graph:
    return Graph(graph.num_nodes, graph.edges, **parts_of(graph) | {name: values})
