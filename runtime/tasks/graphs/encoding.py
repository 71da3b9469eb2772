"""A graph as PPGN's input tensor, stored as a small table of distinct rows and an n x n index into it."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.errors import GraphkilnWarning, InputError
from graphkiln.runtime.items.graph import Graph, node_degrees
from graphkiln.runtime.readers.text.cells import canonical
from graphkiln.runtime.tasks.graphs.convert import as_graph
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec

Style = Literal["paper", "authors"]
# PPGN's radial basis covers these distances, evenly in their logarithm. In angstrom, that is any small molecule.
RADIAL_RANGE = 0.9, 8.0


@dataclass(frozen=True)
class GraphEncoding:
    """The channels of pair (i, j), in order: adjacency, node labels, node features, edge labels and features.

    Labels are one-hot, and what belongs to a node stands on the diagonal. In the style "paper" (section 5)
    the adjacency is 0 or 1, and an unlabelled graph has one label channel, the identity. In the style
    "authors" (their code) it is D^-1/2 A D^-1/2, it is added to every node label's channel too, and an
    unlabelled graph has no label channel.
    """

    style: Style = "paper"
    node_labels: tuple[int | str, ...] = ()
    edge_labels: tuple[int | str, ...] = ()
    node_features: Scaling = field(default_factory=Scaling)
    edge_features: Scaling = field(default_factory=Scaling)
    node_label_counts: tuple[int, ...] = ()  # How often each label was seen in training; empty if unknown.
    distances: bool = False  # Whether there is a last channel with the distance between the two nodes.
    degrees: int = 0  # One-hot channels for a node's degree, after the edge features. The last takes all larger ones.
    unknown_label: str = ""  # The node label that stands for any unknown one. Without it, those are refused.

    @classmethod
    def fit(cls, graphs: Sequence[Any], style: Style = "paper") -> "GraphEncoding":
        """The vocabularies and the feature scaling of a data set. All columns of a PyG graph count as features."""
        graphs = [as_graph(graph, cls()) for graph in graphs]

        def joined(name: str) -> np.ndarray:
            parts = [part for graph in graphs if (part := getattr(graph, name)) is not None and len(part)]
            if len({part.shape[1:] for part in parts}) > 1:
                raise InputError(f"the graphs' {name} differ in width; give all the same columns")
            return np.concatenate(parts) if parts else np.zeros(0)

        def vocabulary(name: str) -> dict[int | str, int]:
            counts = Counter(canonical(label) if isinstance(label, str) else label for label in joined(name).tolist())
            return {} if set(counts) == {0} else dict(sorted(counts.items()))

        def scaling(name: str) -> Scaling:
            return Scaling.fit(rows) if (rows := joined(name)).size else Scaling()

        nodes, edges = vocabulary("node_labels"), vocabulary("edge_labels")
        scalings = scaling("node_features"), scaling("edge_features")
        return cls(
            style,
            tuple(nodes),
            tuple(edges),
            *scalings,
            tuple(nodes.values()),
            any(g.positions is not None for g in graphs),
        )

    @cached_property
    def starts(self) -> list[int]:
        """Where node labels, node features, edge labels, edge features and degrees start, and where all end."""
        label_channels = len(self.node_labels) or int(self.style == "paper")
        widths = 1, label_channels, self.node_features.width, len(self.edge_labels), self.edge_features.width
        return np.cumsum([*widths, self.degrees]).tolist()

    @cached_property
    def slots(self) -> dict[str, dict[str, int]]:
        return {
            name: {str(label): slot for slot, label in enumerate(getattr(self, name))}
            for name in ("node_labels", "edge_labels")
        }

    @property
    def channels(self) -> int:
        """The number of input channels, which `PPGN` takes."""
        return self.starts[-1] + self.distances

    @cached_property
    def channel_names(self) -> tuple[str, ...]:
        """What each channel holds. An unlabelled node is one with the label 0."""
        unlabelled = (0,) * (self.style == "paper")
        return (
            "the adjacency",
            *(f"node label {label}" for label in self.node_labels or unlabelled),
            *(f"node feature {k}" for k in range(self.node_features.width)),
            *(f"edge label {label}" for label in self.edge_labels),
            *(f"edge feature {k}" for k in range(self.edge_features.width)),
            *(f"degree {k}" for k in range(self.degrees)),
            *["the distance"] * self.distances,
        )

    @property
    def layout(self) -> Layout:
        return {
            "table": TensorSpec("float32", ("rows0", self.starts[-1])),
            "index0": TensorSpec("int32", ("nodes", "nodes"), "rows0"),
            "node_mask": TensorSpec("float32", ("nodes",)),
        } | ({"distance": TensorSpec("float32", ("nodes", "nodes"))} if self.distances else {})

    def most_rows(self, nodes: int) -> int:
        """The most table rows that any graph of this many nodes can need."""
        node_rows, edge_rows = nodes, nodes * (nodes - 1) // 2
        if self.style == "paper" and not self.edge_features.width:
            edge_kinds = max(1, len(self.edge_labels))
            edge_rows = min(edge_rows, edge_kinds)
            if (
                not self.node_features.width and not self.degrees
            ):  # A node's row is its label, and its self-loop if any.
                node_rows = min(node_rows, max(1, len(self.node_labels)) * (1 + edge_kinds))
        return 1 + node_rows + edge_rows

    def encode(self, graph: Graph) -> Tensors:
        """`table[index0]` is the (n, n, channels) input. No row is both on the diagonal and off it."""
        n, m = graph.num_nodes, len(graph.edges)
        u, v = graph.edges.T
        loop = u == v
        labels_at, features_at, edge_labels_at, edge_features_at, degrees_at, end = self.starts

        # A row for "no edge", one for each node and one for each edge; the last column marks the nodes.
        rows = np.zeros((1 + n + m, end + 1))
        nodes, edges = rows[1 : 1 + n], rows[1 + n :]
        nodes[:, end] = 1
        degree = node_degrees(graph)
        if self.degrees:
            nodes[np.arange(n), degrees_at + np.minimum(degree, self.degrees - 1)] = 1
        if self.style == "paper":
            edges[:, 0] = 1
        else:
            edges[:, :features_at] = (1 / np.sqrt(degree[u] * degree[v]))[:, None]
        slots = self.label_slots("node_labels", graph.node_labels, n)
        if features_at > labels_at:
            nodes[np.arange(n), labels_at + slots] = 1
        nodes[:, features_at:edge_labels_at] = self._scaled("node_features", graph.node_features, n)
        slots = self.label_slots("edge_labels", graph.edge_labels, m)
        if self.edge_labels:
            edges[np.arange(m), edge_labels_at + slots] = 1
        edges[:, edge_features_at:degrees_at] = self._scaled("edge_features", graph.edge_features, m)
        if loop.any():
            nodes[u[loop]] += edges[loop]
            edges[loop] = 0

        as_bytes = rows.view(f"V{rows.strides[0]}").ravel()
        _, first, row_of = np.unique(as_bytes, return_index=True, return_inverse=True)
        index = np.full((n, n), row_of[0], np.int32)
        index[u, v] = index[v, u] = row_of[1 + n :]
        index.flat[:: n + 1] = row_of[1 : 1 + n]
        return {"table": rows[first, :end], "index0": index, "node_mask": np.ones(n), **self._distance(graph)}

    def count_labels(self, graph: Graph) -> np.ndarray:
        """How many nodes have each label; for an unlabelled model, the number of nodes."""
        slots = self.label_slots("node_labels", graph.node_labels, graph.num_nodes)
        return np.bincount(slots, minlength=len(self.node_labels))

    def _distance(self, graph: Graph) -> Tensors:
        if graph.positions is None:
            if self.distances:
                raise InputError("the model needs the nodes' coordinates, and the graph has no positions; add them")
            return {}
        if not self.distances:
            raise _never_seen("positions")
        offsets = graph.positions[:, None] - graph.positions
        return {"distance": np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets))}

    def label_slots(self, name: str, labels: np.ndarray | None, count: int) -> np.ndarray:
        slots = self.slots[name]
        if not slots or not count:
            if labels is not None and any(str(label) != "0" for label in labels.tolist()):
                raise _never_seen(name)
            return np.zeros(count, np.int64)
        if labels is None:
            raise InputError(f"the model needs {name} ({', '.join(slots)}), and the graph has none; add them")
        texts = [text if text in slots else canonical(text) for text in map(str, labels.tolist())]
        if name == "node_labels" and self.unknown_label:
            for text in sorted(set(texts) - set(slots)):
                note = f"the model was trained without {text}, and takes it for {self.unknown_label!r}"
                warnings.warn(note, GraphkilnWarning, stacklevel=2)
            texts = [text if text in slots else self.unknown_label for text in texts]
        try:
            return np.array([slots[text] for text in texts])
        except KeyError as error:
            mend = "translate it with --label-map, or " if name == "node_labels" else ""
            raise InputError(
                f"unknown {name[:4]} label {error.args[0]}; the model knows {', '.join(slots)}. "
                f"To use this graph, {mend}train on data that has the label"
            ) from None

    def _scaled(self, name: str, values: np.ndarray | None, count: int) -> np.ndarray | float:
        scaling: Scaling = getattr(self, name)
        width = 0 if values is None else values.shape[1]
        if not count or width == scaling.width == 0:
            return 0.0
        if not scaling.width:
            raise _never_seen(name)
        return scaling.apply(name, np.zeros((count, 0)) if values is None else values)


def _never_seen(name: str) -> InputError:
    return InputError(
        f"the graph has {name}, which the model never saw and would drop; "
        f"leave them out (in a command, --ignore {name.replace('_', '-')}), or train on data that has them"
    )
