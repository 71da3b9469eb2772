"""The TUDataset format: NAME_A.txt, NAME_graph_indicator.txt and their optional companions.

Nodes and graphs count from 1 across the whole set. Each companion has a line per graph, per node or per
line of NAME_A.txt. A first pass checks and counts, and a second yields the graphs. Only a set whose graphs are
mixed up with one another is held in memory.

The companions are named in `ROLES`. Several columns of node or edge labels make one label, such as 0:2. The target is
in graph_labels, or else in graph_attributes. With both, the attributes become the columns attribute_0 and so on. A
graph without nodes is left out, with a warning.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, repeat
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.items.graph import NODE_PARTS, Graph
from graphkiln.runtime.readers.graphs.columns import Part, measure_targets, require_rows, targets
from graphkiln.runtime.readers.graphs.directions import require_undirected
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.matrices import blocks, read_table
from graphkiln.runtime.readers.text.records import Record, attempt

_PARTS = {
    "node_labels": "node_labels",
    "node_attributes": "node_features",
    "edge_labels": "edge_labels",
    "edge_attributes": "edge_features",
}
ROLES = ("a", "graph_indicator", "graph_labels", "graph_attributes", *_PARTS)
# A graph over the limit is one bad item, which can be skipped. At this size the file is not worth reading on.
_HOPELESS_NODES = 16 * limits.NODES


def set_name(file: File) -> str | None:
    """The path up to NAME, if the file is one of a TUDataset's."""
    key = str(file.key)
    return next((key.removesuffix(f"_{role}.txt") for role in ROLES if key.endswith(f"_{role}.txt")), None)


@dataclass(frozen=True)
class _Nodes:
    ids: np.ndarray  # The ids of the graphs that have nodes, in order.
    sizes: np.ndarray
    order: np.ndarray | None  # The order that sorts the nodes by graph; None if they are sorted.

    @cached_property
    def starts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.sizes)])

    @cached_property
    def _rank(self) -> np.ndarray | None:
        return None if self.order is None else np.argsort(self.order)

    def positions(self, nodes: np.ndarray) -> np.ndarray:
        """The nodes' positions, from 0, once they are sorted by graph."""
        return nodes - 1 if self._rank is None else self._rank[nodes - 1]

    def graphs_of(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, self.positions(nodes), "right") - 1


def read_tudataset(edge_file: File, beside: list[File], most_nodes: int | None) -> Iterator[Record]:
    """With `most_nodes`, a larger graph is refused before any edge is read. Otherwise it is one bad item."""
    name = set_name(edge_file)
    files = {role: file for role in ROLES for file in beside if str(file.key) == f"{name}_{role}.txt"}
    if "graph_indicator" not in files:
        raise InputError(f"{edge_file} has no _graph_indicator.txt beside it; give the whole data set")
    nodes = _read_indicator(files["graph_indicator"])
    if most_nodes and (over := nodes.sizes > min(most_nodes, limits.NODES)).any():
        with located(f"{edge_file}, graph {nodes.ids[over.argmax()]}"):
            limits.check_nodes(int(nodes.sizes[over.argmax()]), most_nodes)
    edge_counts, edge_order = _count_edges(edge_file, nodes)
    of_nodes = partial(Part, count=int(nodes.sizes.sum()), per="node", order=nodes.order)
    of_edges = partial(Part, count=int(edge_counts.sum()), per="edge", order=edge_order)
    edges = of_edges(edge_file, whole=True, width=2)
    parts = {
        part: (of_nodes if part in NODE_PARTS else of_edges)(files[role], whole=role.endswith("labels"))
        for role, part in _PARTS.items()
        if role in files
    }
    labels = _targets(files.get("graph_labels") or files.get("graph_attributes"), files["graph_indicator"], nodes.ids)
    if "graph_labels" in files and "graph_attributes" in files:
        labels = map(_with_attributes, labels, _rows_of_graphs(files["graph_attributes"], nodes.ids)[0])
    for number, start, n, m, label in zip(nodes.ids, nodes.starts, nodes.sizes, edge_counts, labels, strict=False):
        own: dict[str, Any] = {part: rows.take(n if part in NODE_PARTS else m) for part, rows in parts.items()}
        own |= {part: _one_label(rows) for part, rows in own.items() if part.endswith("labels")}
        graph = attempt(_graph, int(n), nodes.positions(edges.take(m)) - start, own)
        yield Record(graph, id=int(number) - 1, place=f"{edge_file}, graph {number}", **label)


def _graph(n: int, edges: np.ndarray, parts: dict[str, Any]) -> Graph:
    graph = Graph(n, edges, **parts)
    with located("counting its own nodes from 1"):
        require_undirected(edges, n, first=1)
    return graph


def _with_attributes(label: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    values = row["fields"].values() if "fields" in row else [row["target"]]
    return label | {"fields": label.get("fields", {}) | {f"attribute_{k}": value for k, value in enumerate(values)}}


def _one_label(rows: np.ndarray) -> Any:
    """Several columns make one label together, such as 0:2."""
    return rows[:, 0] if rows.shape[1] == 1 else np.array([":".join(map(str, row)) for row in rows.tolist()], str)


def _read_indicator(file: File) -> _Nodes:
    ids, sizes, in_order, last, large = [], [], True, 0, Counter[int]()
    for block, numbers in blocks(file, whole=True, width=1):
        if (graphs := block[:, 0]).min(initial=1) < 1:
            line = numbers[graphs.argmin()]
            raise InputError(f"{file}, line {line}: it has graph {graphs.min()}; number the graphs from 1")
        if not len(graphs):
            continue
        own, counts = np.unique(graphs, return_counts=True)
        ids.append(own)
        sizes.append(counts)
        in_order &= bool((np.diff(graphs, prepend=last) >= 0).all())
        last = graphs[-1]
        for graph, count in zip(own[counts > 100].tolist(), counts[counts > 100].tolist(), strict=True):
            large[graph] += count
            if large[graph] > _HOPELESS_NODES:
                with located(f"{file}, line {numbers[-1]}"):
                    limits.check_limit(f"graph {graph}'s number of nodes so far", large[graph], limits.NODES)
    if not ids:
        raise InputError(f"{file} is empty; it must give the graph of each node")
    found, same = np.unique(np.concatenate(ids), return_inverse=True)
    order = None if in_order else np.argsort(read_table(file, whole=True, width=1)[:, 0], kind="stable")
    return _Nodes(found, np.bincount(same, np.concatenate(sizes)).astype(np.int64), order)


def _count_edges(file: File, nodes: _Nodes) -> tuple[np.ndarray, np.ndarray | None]:
    """Each graph's number of lines, and the order that sorts the lines by graph, or None if they are sorted."""
    counts, in_order, last = np.zeros(len(nodes.ids), np.int64), True, 0
    for edges, numbers in blocks(file, whole=True, width=2):
        outside = ((edges < 1) | (edges > nodes.starts[-1])).any(axis=1)
        ends = nodes.graphs_of(np.where(outside[:, None], 1, edges))
        if (bad := outside | (ends[:, 0] != ends[:, 1])).any():
            k = int(bad.argmax())
            why = f"is out of range; the nodes are numbered 1 to {nodes.starts[-1]}"
            why = why if outside[k] else "joins two graphs; correct it, or the graph indicator"
            raise InputError(f"{file}, line {numbers[k]}: the edge {tuple(edges[k].tolist())} {why}")
        np.add.at(counts, ends[:, 0], 1)
        in_order &= bool((np.diff(ends[:, 0], prepend=last) >= 0).all())
        last = ends[-1, 0] if len(ends) else last
    reached = int(np.flatnonzero(counts).max(initial=-1)) + 1
    bare = (counts == 0) & (nodes.sizes > 1)
    if bare[reached:].sum() > bare[:reached].sum():
        where = f"after graph {nodes.ids[reached - 1]}" if reached else "at all"
        raise InputError(f"{file} lists no edges {where}; is it cut off? If not, give the graphs as JSON Lines")
    if in_order:
        return counts, None
    return counts, np.argsort(nodes.graphs_of(read_table(file, whole=True, width=2)[:, 0]), kind="stable")


def _targets(file: File | None, indicator: File, ids: np.ndarray) -> Iterator[dict[str, Any]]:
    rows, count = _rows_of_graphs(file, ids) if file else (repeat({}), 0)
    if empty := max(count, int(ids[-1])) - len(ids):
        first = np.argmax(ids != np.arange(1, len(ids) + 1)) + 1
        note = (
            f"{indicator}: leaving out {empty} of {empty + len(ids)} graphs, which have no nodes; the first is {first}"
        )
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    return rows


def _rows_of_graphs(file: File, ids: np.ndarray) -> tuple[Iterator[dict[str, Any]], int]:
    """The rows of the graphs that have nodes, and the file's number of rows.

    Row k belongs to graph k, unless the file has rows for just the graphs with nodes. If some graphs have no nodes, the
    file may also end with rows for a few such graphs.
    """
    count, width = measure_targets(file, empty=False)
    gaps = int(ids[-1]) - len(ids)
    if not gaps and count > len(ids):
        raise InputError(
            f"{file} has {count} rows for {len(ids)} graphs. If its first row is a header, or a row is repeated, "
            "remove that; if its last is for a graph without nodes, remove that"
        )
    if count != len(ids) and not 0 <= count - ids[-1] <= max(2, gaps):
        require_rows(file, count, int(ids[-1]), "graph")
    rows = targets(file, width, empty=False)
    by_id = (next(islice(rows, step - 1, None)) for step in np.diff(ids, prepend=0))
    return rows if count == len(ids) else by_id, count
