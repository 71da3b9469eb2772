"""Other libraries' graphs as ours. Neither library is imported: both are known by their attributes."""

from typing import Any, Protocol

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items import arrays
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.tasks.graphs.geometric import geometric_parts
from graphkiln.runtime.tasks.scaling import Scaling

_NODE_ATTRIBUTES = {"label": "node_labels", "features": "node_features", "position": "positions"}
_EDGE_ATTRIBUTES = {"label": "edge_labels", "features": "edge_features", "weight": "edge_features"}


class Columns(Protocol):
    """What a model's encoding says about how another library's columns are to be read."""

    @property
    def node_labels(self) -> tuple[int | str, ...]: ...
    @property
    def edge_labels(self) -> tuple[int | str, ...]: ...
    @property
    def node_features(self) -> Scaling: ...
    @property
    def edge_features(self) -> Scaling: ...


def as_graph(item: Any, encoding: Columns) -> Graph:
    if isinstance(item, Graph):
        return item
    if hasattr(item, "is_multigraph") and hasattr(item, "is_directed"):
        return _from_networkx(item, encoding)
    if is_dataset(item):
        raise InputError(f"got a whole {type(item).__name__} as one graph; pass it without brackets around it")
    if hasattr(item, "edge_index"):
        return _from_geometric(item, encoding)
    raise InputError(f"got a {type(item).__name__}; give a Graph, a networkx graph or a PyG Data")


def is_dataset(value: Any) -> bool:
    """A PyG data set passes on the attributes of all its graphs joined, and so looks like one."""
    return hasattr(type(value), "index_select") and hasattr(type(value), "indices") and hasattr(type(value), "len")


def _from_networkx(graph: Any, encoding: Columns) -> Graph:
    if graph.is_directed():
        raise InputError("the graph is directed, and its directions would be lost; call to_undirected() first")
    if graph.is_multigraph():
        raise InputError("the graph is a multigraph, and parallel edges would be lost; use networkx.Graph")
    edges = {(u, v): dict(data) for u, v, data in graph.edges(data=True)}
    for data in edges.values():
        if not encoding.edge_features.width and np.array_equal(data.get("weight", 0), 1):
            del data["weight"]  # To networkx, a weight of 1 is no weight.
    position = {node: i for i, node in enumerate(graph.nodes)}
    return Graph(
        len(position),
        [(position[u], position[v]) for u, v in edges],
        **_attributes("node", dict(graph.nodes(data=True)), _NODE_ATTRIBUTES),
        **_attributes("edge", edges, _EDGE_ATTRIBUTES),
    )


def _attributes(what: str, owners: dict[Any, dict[str, Any]], known: dict[str, str]) -> dict[str, list[Any]]:
    parts: dict[str, list[Any]] = {}
    for key in sorted({key for data in owners.values() for key in data}, key=str):
        if key not in known or known[key] in parts:
            raise InputError(
                f"the {what} attribute {key!r} would be dropped; "
                "rename it to 'label' or 'features' if the model was trained on it, or remove it"
            )
        for owner, data in owners.items():
            if key not in data:
                raise InputError(f"the {what} {owner!r} has no {key!r}, while others do; give it one")
        parts[known[key]] = [data[key] for data in owners.values()]
    return parts


def _from_geometric(data: Any, encoding: Columns) -> Graph:
    labelled = {owner for owner, own in (("node", encoding.node_labels), ("edge", encoding.edge_labels)) if own}
    n, edges, parts = geometric_parts(data, labelled)
    weights = parts.pop("weights", None)
    if weights is not None and "edge_attr" not in parts and (encoding.edge_features.width or (weights != 1).any()):
        parts["edge_features"] = weights
    elif weights is not None and (weights != 1).any():
        repeats = np.array_equal(arrays.reals("edge_attr", parts["edge_attr"]).ravel(), weights.ravel())
        if not repeats:
            raise InputError("the graph has both edge_attr and weights in its adjacency; join them in edge_attr")
    for name, owner in (("x", "node"), ("edge_attr", "edge")):
        keys = f"{owner}_labels", f"{owner}_features"
        holds_labels = keys[0] not in parts and getattr(data, name, None) is not None  # A weight is never a label.
        vocabulary = getattr(encoding, keys[0]) if holds_labels else ()
        found = _split(name, parts.pop(name, None), vocabulary, getattr(encoding, keys[1]).width)
        for key, value in zip(keys, found, strict=True):
            if value is not None and parts.setdefault(key, value) is not value:
                raise InputError(f"the graph has {key} both in {name} and beside it; join them in {name}")
    return Graph(n, edges, **parts)


def _split(name: str, value: Any, vocabulary: tuple[int | str, ...], width: int) -> tuple[Any, Any]:
    """(labels, features) from PyG's columns: the features, then the labels as one column or one-hot."""
    if value is None or len(value) == 0:
        return None, None
    columns = arrays.features(name, value, len(value), "row")
    features, rest = columns[:, :width] if width else None, columns[:, width:]
    if not vocabulary:
        # PyG's Constant transform marks unlabelled nodes by a column of ones.
        blank = rest.shape[1] == 1 and (not rest.any() or (rest == 1).all())
        return None, features if blank else columns
    one_hot = rest.shape[1] == len(vocabulary) and np.isin(rest, (0, 1)).all() and (rest.sum(1) == 1).all()
    if one_hot:
        return np.array(vocabulary)[rest.argmax(axis=1)], features
    if rest.shape[1] == 1:
        return rest[:, 0], features
    raise InputError(
        f"{name} has {columns.shape[1]} columns; the model takes {width} of features, then its labels "
        f"{list(vocabulary)} as one column or as {len(vocabulary)} one-hot columns"
    )
