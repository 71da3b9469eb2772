"""Graphs from any supported format: find the one data set behind a path, and read it."""

import dataclasses
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from graphkiln.runtime import limits
from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.graph import EDGE_PARTS, NODE_PARTS, Graph
from graphkiln.runtime.readers.graphs import molecules
from graphkiln.runtime.readers.graphs.downloads import locate
from graphkiln.runtime.readers.graphs.graph6 import read_graph6
from graphkiln.runtime.readers.graphs.graph_text import is_graph_text, read_graph_text
from graphkiln.runtime.readers.graphs.molecules import GraphOptions
from graphkiln.runtime.readers.graphs.ogb import is_ogb, read_ogb
from graphkiln.runtime.readers.graphs.row_choice import chosen_rows
from graphkiln.runtime.readers.graphs.tudataset import read_tudataset, set_name
from graphkiln.runtime.readers.text.files import File, files_in
from graphkiln.runtime.readers.text.json_lines import read_json_lines
from graphkiln.runtime.readers.text.records import ReadOptions, Record, checked, field_name
from graphkiln.runtime.schema import unknown

_SUFFIXES = {
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".smi", ".smiles", ".cxsmiles", ".cxsmi"], "smi"),
    **dict.fromkeys([".sdf", ".sd", ".mol"], "sdf"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".g6", ".graph6", ".s6", ".sparse6", ".d6"], "graph6"),
    ".npz": "arrays",
}
_MOLECULES = ("table", "smi", "sdf", "arrays")


def new_style(path: Path, hydrogens: bool, coordinates: bool) -> MoleculeStyle | None:
    """How a new model reads the molecules at `path`; None if that holds other graphs."""
    molecules = _find(locate(path))[0] in _MOLECULES
    return MoleculeStyle("basic", hydrogens, coordinates, drawn_hydrogens=False) if molecules else None


def read_graphs(
    path: Path, options: ReadOptions, style: MoleculeStyle | None = None, usual_column: str = ""
) -> Iterator[Record]:
    """`style` says how molecules become graphs; without it they are refused.

    `usual_column` is taken for the SMILES if a table has it and `options` name none.
    """
    chosen = options.chosen(GraphOptions, "graphs")
    parts = {part.replace("_", "-"): part for part in NODE_PARTS + EDGE_PARTS}
    for name in chosen.ignore:
        if name not in parts:
            raise unknown("--ignore value", name, parts)
    dropped = dict.fromkeys(parts[name] for name in chosen.ignore)

    records = _records(locate(path), chosen, style, usual_column, options)
    if (chosen.where or chosen.usual_where) and (rows := list(records)):
        with located(path):
            records = iter(chosen_rows(rows, chosen.where, chosen.usual_where))
    for record in checked(records, path, options):
        graph = record.item
        changes = _mapped_labels(graph, chosen.label_map) | dropped if isinstance(graph, Graph) else {}
        yield dataclasses.replace(record, item=dataclasses.replace(graph, **changes)) if changes else record


def _mapped_labels(graph: Graph, label_map: dict[str, str]) -> dict[str, Any]:
    if not label_map or graph.node_labels is None:
        return {}
    labels = [label_map.get(str(label), str(label)) for label in graph.node_labels.tolist()]
    whole = all(label.removeprefix("-").isdecimal() for label in labels)
    return {"node_labels": list(map(int, labels)) if whole else labels}


def _records(
    path: Path, options: GraphOptions, style: MoleculeStyle | None, usual_column: str, general: ReadOptions
) -> Iterator[Record]:
    kind, file, beside = _find(path)
    most_nodes = general.largest.get("nodes", limits.NODES)
    if (options.smiles_column and kind != "table") or (options.id_column and kind not in ("table", "sdf", "json")):
        raise InputError(f"{file} has no such columns to choose from; leave out --smiles-column and --id-column")
    match kind:
        case "text":
            return read_graph_text(file, most_nodes)
        case "tu":
            return read_tudataset(file, beside, None if general.keep_bad else most_nodes)
        case "ogb":
            return read_ogb(file, beside)
        case "graph6":
            return read_graph6(file, most_nodes)
        case "json":
            return map(_undirected, read_json_lines(file, Graph, options.id_column))
    if style is None:
        raise InputError(
            f"a file like {file} is read as molecules, and the model was not trained on any; "
            "give graphs as JSON Lines, graph6 or a TUDataset"
        )
    if kind == "sdf":
        table = next((other for other in beside if str(other.key) == f"{file.key}.csv"), None)
        return molecules.read_sdf(file, table, style, options)
    if kind == "table":
        return molecules.read_smiles_table(file, style, options, usual_column)
    return (molecules.read_smi if kind == "smi" else molecules.read_qm9_arrays)(file, style, options)


def _undirected(record: Record) -> Record:
    if record.fields.get(field_name(record.fields, "directed") or "") in (True, "true", "True"):
        error = InputError("the graph is directed, and its directions would be lost; to allow that, remove `directed`")
        return dataclasses.replace(record, item=error)
    return record


def _find(path: Path) -> tuple[str, File, list[File]]:
    """The format, the main file, and the files beside it."""
    files = files_in(path)
    if files == [File(path)]:
        [file], beside = files, [File(other) for other in path.parent.iterdir()]
        if is_ogb(file, beside):
            return "ogb", file, beside
        if file.key.suffix not in _SUFFIXES and not path.is_file():  # To look at a pipe's start would use it up.
            raise InputError(f"{path} is a pipe or a device, whose format cannot be told; save it as a file")
        own = [other for other in beside if set_name(file) and set_name(other) == set_name(file)]
        if len(own) < 2 and (not own or is_graph_text(file)):
            if file.key.suffix in (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".pt", ".pkl"):
                raise InputError(
                    f"{path} is not in a format for graphs; save graphs as JSON Lines or graph6, and molecules as CSV "
                    "or SDF"
                )
            return _SUFFIXES.get(file.key.suffix) or ("table" if _names_smiles(file) else "text"), file, beside
        files = own

    tu = [file for file in files if file.key.name.endswith("_a.txt") and not _alone(file, files)]
    others = [f for f in files if f.key.suffix in _SUFFIXES and not f.key.name.endswith((".sdf.csv", ".json"))]
    ogb = [file for file in files if file.key.name == "num-node-list.csv"]
    found = tu or ogb or [file for file in files if file.key.suffix == ".txt" and is_graph_text(file)] + others
    if not found:
        for file in (file for file in files if file.key.suffix == ".txt"):
            list(islice(file.lines(), 2))  # One that is UTF-16, or damaged, has a better message.
        raise InputError(
            f"{path} holds no graph data set; expected a TUDataset's NAME_A.txt and NAME_graph_indicator.txt, "
            "OGB's raw folder, a .txt file that starts with the number of graphs, or a .csv, .sdf, .jsonl or .g6 file"
        )
    if len(found) > 1:
        raise InputError(f"{path} holds several data sets ({found[0]}, {found[1]}); give one of them")
    return "tu" if tu else "ogb" if ogb else _SUFFIXES.get(found[0].key.suffix, "text"), found[0], files


def _names_smiles(file: File) -> bool:
    """Spreadsheets save a tab-separated table as .txt."""
    return any("smiles" in line.lower() for _, line in islice(file.lines(), 5)) and not is_graph_text(file)


def _alone(file: File, files: list[File]) -> bool:
    """A text-format file may happen to be called NAME_a.txt."""
    return sum(set_name(other) == set_name(file) for other in files) == 1 and is_graph_text(file)
