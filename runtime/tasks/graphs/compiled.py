"""The host path for graphs. The C++ is in host/, and a property test holds it equal to the NumPy encoder."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphkiln.runtime.items import graph
from graphkiln.runtime.program.document import dump_document
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.host_path import HostPath
from graphkiln.runtime.tasks.tensors import Dims

ORDER = ("table", "index0", "distance"), ("rows0", "nodes")


def compiled_path(described: dict[str, Any]) -> HostPath | None:
    scale, shares = described["scale"], np.abs(described["per_label"]).max(axis=1, initial=0)
    # C++ adds the labels' shares in another order than NumPy. That shows if they explain a target exactly.
    if (host := graph.HOST) is None or (np.abs(scale) < 1e-8 * described["nodes"]["most"] * shares).any():
        return None
    if (encoder := host.make_encoder(graph.Graph, dump_document(described))) is None:
        return None
    finish, place, on_cpu = (partial(each, encoder) for each in (host.finish, host.place, host.run_graphs))
    return HostPath(len(scale), finish, _describe, _axes, place, encoder, ORDER, on_cpu)


def described_encoder(
    encoding: GraphEncoding, axes: int, nodes: tuple[int, int], scale: Any, mean: np.ndarray, per_label: np.ndarray
) -> dict[str, Any]:
    """The encoding, for runtime/library/tasks/graphs.h. `nodes` is the least and the most that a graph may have."""
    return {
        "nodes": {"counts": "nodes", "least": nodes[0], "most": nodes[1]},
        "axes": axes,
        "authors": encoding.style == "authors",
        "distances": encoding.distances,
        "degrees": encoding.degrees,
        **{name: list(slots) for name, slots in encoding.slots.items()},
        "node_features": encoding.node_features.described,
        "edge_features": encoding.edge_features.described,
        "scale": np.broadcast_to(scale, mean.shape).astype(np.float64),
        "mean": mean.astype(np.float64),
        "per_label": per_label.astype(np.float64),
    }


def _axes(dims: Mapping[str, int]) -> list[str]:
    return ["rows0", "nodes", *(f"rows{t}" for t in range(1, len(dims) - 1))]


def _describe(buckets: Sequence[tuple[int, Dims, Sequence[int]]]) -> np.ndarray:
    """A row for each bucket: its rounds of colouring, batch size, input bytes, axis sizes and input offsets."""
    rows = [
        [len(dims) - 2, batch, places[-1], *(dims[axis] for axis in _axes(dims)), *places[:-1]]
        for batch, dims, places in buckets
    ]
    width = max(map(len, rows), default=1)
    return np.array([row + [0] * (width - len(row)) for row in rows], np.int64).reshape(-1, width)
