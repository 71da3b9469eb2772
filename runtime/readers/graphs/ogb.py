"""The raw folder of an Open Graph Benchmark set: edge.csv, num-node-list.csv, num-edge-list.csv and their companions.

Each graph numbers its nodes from 0. The files are usually gzipped.

node-feat and edge-feat are optional, and are read as real features. graph-label is optional too. The folders split/ and
mapping/ are not read.
"""

from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.graphs.columns import Part, measure_targets, require_rows, targets
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.matrices import read_table
from graphkiln.runtime.readers.text.records import Record, attempt

_NEEDED = ("num-node-list", "num-edge-list", "edge")
_ROLES = (*_NEEDED, "node-feat", "edge-feat", "graph-label")


def is_ogb(file: File, beside: list[File]) -> bool:
    return file.key.stem in _ROLES and any(other.key.name == "num-node-list.csv" for other in beside)


def read_ogb(member: File, beside: list[File]) -> Iterator[Record]:
    files = {f.key.stem: f for f in beside if f.key.parent == member.key.parent and f.key.suffix == ".csv"}
    for role in _NEEDED:
        if role not in files:
            raise InputError(f"{member} has no {role}.csv.gz beside it; give the whole data set")
    for role, file in files.items():
        if role.startswith(("node_", "edge_")):
            raise InputError(f"{file} would be dropped; join it to node-feat or edge-feat, or remove it")
    nodes, edges = _sizes(files["num-node-list"], "nodes"), _sizes(files["num-edge-list"], "edges")
    with located(files["num-node-list"]):
        limits.check_limit("a graph's number of nodes", int(nodes.max(initial=0)), limits.NODES)
    require_rows(files["num-edge-list"], len(edges), len(nodes), "graph")
    ends = Part(files["edge"], sum(edges.tolist()), "edge", whole=True, width=2)
    features = {
        f"{per}_features": (Part(files[f"{per}-feat"], int(sizes.sum()), per, whole=False), sizes)
        for per, sizes in (("node", nodes), ("edge", edges))
        if f"{per}-feat" in files
    }
    labels: Iterator[dict[str, Any]] = repeat({})
    if labelled := files.get("graph-label"):
        count, width = measure_targets(labelled, empty=False)
        if empty := count < len(nodes):  # A graph without any label is a row of commas.
            count, width = measure_targets(labelled, empty=True)
        require_rows(labelled, count, len(nodes), "graph")
        labels = targets(labelled, width, empty=empty)
    for index, label in zip(range(len(nodes)), labels, strict=False):
        own: dict[str, Any] = {name: part.take(sizes[index]) for name, (part, sizes) in features.items()}
        graph = attempt(partial(Graph, **own), int(nodes[index]), ends.take(edges[index]))
        yield Record(graph, id=index, place=f"{files['edge']}, graph {index}", **label)


def _sizes(file: File, what: str) -> np.ndarray:
    sizes = read_table(file, whole=True, width=1)[:, 0]
    if (sizes < 0).any():
        raise InputError(f"{file} gives a graph {sizes.min()} {what}; correct it")
    return sizes
