"""What a PyG `Data` holds. PyG is not imported: its objects are known by their attributes.

The edges come from `edge_index`, or from `adj_t` or `adj` with its weights. `_NAMES` lists the other attributes that
are read. `y`, masks, ids, `z` beside `x`, and the graph's own attributes are ignored. Any other attribute of the nodes
or edges is refused, since it would be dropped.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items import arrays
from graphkiln.runtime.readers.graphs.directions import one_way_edges

# The parts of a graph by their names in PyG. The later ones are what `from_networkx` makes of the names that we read.
_NAMES = {
    "x": ("x",),
    "edge_attr": ("edge_attr", "edge_weight", "weight", "edge_features"),
    "node_features": ("node_features",),
    "node_labels": ("node_label",),
    "edge_labels": ("edge_label",),
    "positions": ("pos", "position"),
}
_EITHER = {"label": "labels", "features": "features"}  # Of the nodes or of the edges, as their length shows.
_ADJACENCY = ("adj_t", "adj")
_BOOKKEEPING = ("y", "num_nodes", "edge_index", *_ADJACENCY, "ptr", "idx", "id")
_USUAL = ("edge_index", *_ADJACENCY, "x", "edge_attr", "edge_weight", "pos")  # Any of these may be a property.
_STRUCTURE = {"adj", "adjacency", "edge", "edges", "face", "hyperedge", "index"}


def geometric_parts(data: Any, labelled: set[str]) -> tuple[int, np.ndarray, dict[str, Any]]:
    """The number of nodes, the edges, and the other parts by the keys of _NAMES; "weights" are a matrix's values.

    `labelled` has "node" and "edge" if the model has such labels, which can settle whose a `label` is.
    """
    held = data.to_dict() if hasattr(data, "to_dict") else getattr(data, "__dict__", {})
    held = held | {name: getattr(data, name, None) for name in _USUAL}
    held = {key: value for key, value in held.items() if value is not None and not key.startswith("_")}
    if getattr(data, "num_graphs", 1) != 1 or ("batch" in held and arrays.integers("batch", held.pop("batch")).any()):
        raise InputError("got a PyG Batch; pass batch.to_data_list()")
    if (n := getattr(data, "num_nodes", None)) is None:
        raise InputError("the graph does not say how many nodes it has; set its num_nodes")
    limits.check_limit("the number of nodes", int(n), limits.NODES)
    edges, parts = _edges(held, n)
    if len(one_way_edges(edges, n)) and 0 <= edges.min() <= edges.max() < n:  # `Graph` names one out of range.
        raise InputError("the graph is directed, and its directions would be lost; apply ToUndirected() first")
    sources: dict[str, str] = {}
    for key, value in held.items():
        part = next((part for part, names in _NAMES.items() if key in names), None)
        if key in ("weight", *_EITHER) and _length(value) in {None, 1} - {n, len(edges)}:
            continue  # It belongs to the whole graph, as its class does.
        if key in _EITHER:
            part = _whose(key, _length(value), n, len(edges), held, labelled)
        if part is None:
            _refuse_structure(key, value, n, len(edges), held)
        elif sources.setdefault(part, key) != key:
            raise InputError(f"the graph has both {sources[part]} and {key}; join them in {sources[part]}")
        else:
            parts[part] = value
    return n, edges, parts


def _edges(held: dict[str, Any], n: int) -> tuple[np.ndarray, dict[str, Any]]:
    edges, parts = arrays.integers("edge_index", held.get("edge_index", [[], []])).T, {}
    if edges.size and (edges.ndim != 2 or edges.shape[1] != 2):
        raise InputError(f"edge_index has shape {edges.T.shape}, but must be (2, edges)")
    edges = edges.reshape(-1, 2)
    for name in (name for name in _ADJACENCY if name in held):
        found, values = _entries(name, held[name], n)
        if "edge_label" in held:  # ToSparseTensor sorts the edges, and all that goes with them but this.
            raise InputError(f"edge_label may not be in the order of {name}; give the labels in edge_attr")
        if not len(edges):
            edges, parts = found, {"weights": values}
        elif {*map(frozenset, found.tolist())} != {*map(frozenset, edges.tolist())}:
            raise InputError(f"{name} and the graph's other edges differ; keep one of them")
    return edges, parts


def _entries(name: str, matrix: Any, n: int) -> tuple[np.ndarray, Any]:
    """An adjacency matrix's pairs, row by row as ToSparseTensor leaves edge_attr, and their values."""
    shape = _shape(matrix)
    if hasattr(matrix, "coo"):  # torch_sparse.
        *pairs, values = matrix.coo()
    elif hasattr(matrix, "tocoo"):  # SciPy.
        pairs, values = list((found := matrix.tocsr().tocoo()).nonzero()), found.data[found.data != 0]
    elif "sparse" in str(getattr(matrix, "layout", "")):
        pairs, values = list((found := matrix.to_sparse_coo().coalesce()).indices()), found.values()
    else:
        shape = (dense := arrays.reals(name, matrix)).shape
        pairs, values = list(dense.nonzero()) if dense.ndim == 2 else [], dense[dense != 0]
    if shape[:2] != (n, n) or len(pairs) != 2:
        raise InputError(f"{name} has shape {shape}, but must be ({n}, {n}); or give edge_index and edge_attr")
    edges = np.column_stack([arrays.integers(name, each) for each in pairs])
    return edges, np.ones(len(edges)) if values is None else arrays.reals(name, values)


def _whose(key: str, length: int | None, n: int, m: int, held: dict[str, Any], labelled: set[str]) -> str:
    owners = {owner for owner, count in (("node", n), ("edge", m)) if count == length and f"{owner}_{key}" not in held}
    if len(owners) > 1 and key == "label" and labelled:
        owners &= labelled
    if len(owners) != 1:
        raise InputError(f"{key} may be the nodes' or the edges'; rename it to node_{key} or edge_{key}")
    part = f"{owners.pop()}_{_EITHER[key]}"
    return "edge_attr" if part == "edge_features" else part


def _refuse_structure(key: str, value: Any, n: int, m: int, held: dict[str, Any]) -> None:
    """Refuse an unread attribute that has an entry for each node or edge, or lists some of them."""
    shape, length = _shape(value), _length(value)
    if key in _BOOKKEEPING or (key.endswith(("_mask", "_id", "_idx")) and len(shape) < 2):
        return
    if (key == "z" and "x" in held) or (key == "mask" and arrays.reals(key, value).all()):
        return
    several = math.prod(shape) > 1
    named = bool(_STRUCTURE.intersection(key.lower().split("_"))) and (several or length == m)
    square = several and shape[-2:] == (n, n)
    if length and (named or square or length in {n, m} - {1} or (length == n and "x" not in held and key == "z")):
        raise InputError(
            f"the attribute {key!r} would be dropped; join it to x or edge_attr if the model was trained on it, "
            f"or remove it with `del data.{key}`"
        )
    nested = isinstance(value, Mapping) or hasattr(value, "is_directed")
    if (several or nested) and held.keys().isdisjoint(("edge_index", *_ADJACENCY)):
        raise InputError(
            f"the graph has no edge_index, and its edges may be in {key!r}; "
            "give them as edge_index, or an empty edge_index if there are none"
        )


def _length(value: Any) -> int | None:
    return next(iter(_shape(value)), None)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(value.sizes() if hasattr(value, "sizes") else getattr(value, "shape", ()))
