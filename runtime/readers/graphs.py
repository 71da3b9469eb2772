"""Graphs from any supported format: find the one data set behind a path, and read it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.graphs.graph import EDGE_PARTS, NODE_PARTS, Graph
from graphkiln.runtime.readers.files import File, files_in
from graphkiln.runtime.readers.graph_text import is_graph_text, read_graph_text
from graphkiln.runtime.readers.tudataset import read_tudataset, set_name
from graphkiln.runtime.records import ReadOptions, Record
from graphkiln.runtime.schema import unknown


def read_graphs(path: Path, options: ReadOptions) -> Iterator[Record]:
    options.allow("graphs", "label_map", "ignore")
    parts = {part.replace("_", "-"): part for part in NODE_PARTS + EDGE_PARTS}
    for name in options.ignore:
        if name not in parts:
            raise unknown("--ignore value", name, parts)
    dropped = dict.fromkeys(parts[name] for name in options.ignore)

    record = None
    for record in _records(path):
        graph: Graph = record.item
        changes = _mapped_labels(graph, options.label_map) | dropped
        yield dataclasses.replace(record, item=dataclasses.replace(graph, **changes)) if changes else record
    if record is None:
        raise InputError(f"{path} holds no graphs; give a file with at least one")


def _mapped_labels(graph: Graph, label_map: dict[str, str]) -> dict[str, Any]:
    if not label_map or graph.node_labels is None:
        return {}
    labels = [label_map.get(str(label), str(label)) for label in graph.node_labels.tolist()]
    whole = all(label.removeprefix("-").isdecimal() for label in labels)
    return {"node_labels": list(map(int, labels)) if whole else labels}


def _records(path: Path) -> Iterator[Record]:
    files = files_in(path)
    if files == [File(path)]:
        name = set_name(files[0])
        beside = [File(file) for file in path.parent.iterdir() if name and set_name(File(file)) == name]
        if len(beside) < 2 and (name is None or is_graph_text(files[0])):
            return read_graph_text(files[0])
        files = beside

    found = [file for file in files if file.key.name.endswith("_a.txt") and not _alone(file, files)]
    if found:
        return read_tudataset(_only(path, found), files)
    return read_graph_text(_only(path, [f for f in files if f.key.suffix == ".txt" and is_graph_text(f)]))


def _alone(file: File, files: list[File]) -> bool:
    """A text-format file may happen to be called NAME_a.txt."""
    return sum(set_name(other) == set_name(file) for other in files) == 1 and is_graph_text(file)


def _only(path: Path, found: list[File]) -> File:
    if not found:
        raise InputError(
            f"{path} holds no graph data set; expected a TUDataset's NAME_A.txt and NAME_graph_indicator.txt, "
            "or a .txt file that starts with the number of graphs"
        )
    if len(found) > 1:
        raise InputError(f"{path} holds several data sets ({found[0]}, {found[1]}); give one of them")
    return found[0]
