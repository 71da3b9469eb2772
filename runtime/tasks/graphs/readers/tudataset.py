"""The TUDataset format: NAME_A.txt, NAME_graph_indicator.txt and their optional companions.

Nodes and graphs count from 1 across the whole set. Each companion has a line per graph, per node or per
line of NAME_A.txt.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.graphs.graph import NODE_PARTS, Graph
from graphkiln.runtime.text.files import File
from graphkiln.runtime.text.numbers import read_table
from graphkiln.runtime.text.records import Record, attempt

_PARTS = {
    "node_labels": "node_labels",
    "node_attributes": "node_features",
    "edge_labels": "edge_labels",
    "edge_attributes": "edge_features",
}
ROLES = ("a", "graph_indicator", "graph_labels", "graph_attributes", *_PARTS)


def set_name(file: File) -> str | None:
    """The path up to NAME, if the file is one of a TUDataset's."""
    key = str(file.key)
    return next((key.removesuffix(f"_{role}.txt") for role in ROLES if key.endswith(f"_{role}.txt")), None)


def read_tudataset(edge_file: File, beside: list[File]) -> Iterator[Record]:
    name = set_name(edge_file)
    files = {role: file for role in ROLES for file in beside if str(file.key) == f"{name}_{role}.txt"}
    if "graph_indicator" not in files:
        raise InputError(f"{edge_file} has no _graph_indicator.txt beside it; give the whole data set")
    graph_of = _read_indicator(files["graph_indicator"])
    edges = _read_edges(edge_file, graph_of)
    count = int(graph_of.max()) + 1

    def companion(role: str, lines: int, per: str) -> np.ndarray:
        whole = role.endswith("labels")
        table, _ = read_table(files[role], whole=whole, width=1 if whole else None)
        if len(table) != lines:
            raise InputError(f"{files[role]} has {len(table)} rows, but needs one per {per}: {lines}")
        return table[:, 0] if whole else table

    parts = {
        part: companion(role, *((len(graph_of), "node") if part in NODE_PARTS else (len(edges), "edge")))
        for role, part in _PARTS.items()
        if role in files
    }
    targets = [companion(role, count, "graph").tolist() for role in ROLES[2:4] if role in files]

    local = np.empty_like(graph_of)
    groups = zip(_groups(graph_of, count), _groups(graph_of[edges[:, 0]], count), strict=True)
    for index, (nodes, lines) in enumerate(groups):
        local[nodes] = np.arange(len(nodes))
        own = {part: values[nodes if part in NODE_PARTS else lines] for part, values in parts.items()}
        place = f"{edge_file}, graph {index + 1}"
        graph = attempt(partial(Graph, **own), len(nodes), local[edges[lines]])
        yield Record(graph, targets[0][index] if targets else None, index, place)


def _read_indicator(file: File) -> np.ndarray:
    table, _ = read_table(file, whole=True, width=1)
    if not len(table):
        raise InputError(f"{file} is empty; it must give the graph of each node")
    found = np.unique(table)
    wrong = np.flatnonzero(found != np.arange(1, len(found) + 1))
    if len(wrong):
        raise InputError(
            f"{file} has graph {found[wrong[0]]} where graph {wrong[0] + 1} should be; "
            "number the graphs from 1, without gaps"
        )
    return table[:, 0] - 1


def _read_edges(file: File, graph_of: np.ndarray) -> np.ndarray:
    edges, numbers = read_table(file, whole=True, width=2)

    def refuse(bad: np.ndarray | np.bool_, why: str) -> None:
        if bad.any():
            k = int(bad.argmax())
            raise InputError(f"{file}, line {numbers[k]}: the edge {tuple(edges[k].tolist())} {why}")

    outside = ((edges < 1) | (edges > len(graph_of))).any(axis=1)
    refuse(outside, f"is out of range; the nodes are numbered 1 to {len(graph_of)}")
    ends = graph_of[edges - 1]
    refuse(ends[:, 0] != ends[:, 1], "joins two graphs; correct it, or the graph indicator")
    return edges - 1


def _groups(owner: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(owner, kind="stable"), np.cumsum(np.bincount(owner, minlength=count))[:-1])
