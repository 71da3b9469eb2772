"""The host path for graphs. The C++ is in host/, and a property test holds it equal to the NumPy encoder."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphkiln.runtime.items import graph
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.host_path import HostPath
from graphkiln.runtime.tasks.tensors import Dims


def compiled_path(
    encoding: GraphEncoding, most_nodes: int, scale: np.ndarray | float, mean: np.ndarray, per_label: np.ndarray
) -> HostPath | None:
    host, scalings = graph.HOST, (encoding.node_features, encoding.edge_features)
    # The C++ indexes by these sizes unchecked, and a manifest may have been edited.
    fitting = per_label.shape[1] in (0, max(1, len(encoding.node_labels))) and encoding.degrees >= 0
    if host is None or not fitting or any(len(each.deviation) != each.width for each in scalings):
        return None
    # It adds the labels' shares in another order than NumPy. That shows in a target that they explain exactly.
    if (np.abs(scale) < 1e-8 * most_nodes * np.abs(per_label).max(axis=1, initial=0)).any():
        return None
    encoder = host.make_encoder(
        graph.Graph,
        encoding.style == "authors",
        encoding.distances,
        (most_nodes, *encoding.starts[1:]),
        *map(_vocabulary, encoding.slots.values()),
        *((_reals(each.mean), _reals(each.deviation)) for each in scalings),
        *map(_reals, (np.broadcast_to(scale, mean.shape), mean, per_label)),
    )

    finish, place = partial(host.finish, encoder), partial(host.place, encoder)
    return HostPath(len(mean), finish, _describe, _axes, place, encoder, partial(host.run_on_cpu, encoder))


def _reals(values: Any) -> np.ndarray:
    return np.array(values, np.float64).ravel()


def _vocabulary(slots: dict[str, int]) -> tuple[dict[bytes, int], dict[bytes, int], bool]:
    """By a label's bytes in an int64 array and in a text one; and whether labels are needed."""
    known = slots or {"0": 0}
    numbers = {np.int64(text).tobytes(): k for text, k in known.items() if re.fullmatch("0|-?[1-9][0-9]{0,17}", text)}
    return numbers, {np.array(list(map(ord, text)), np.uint32).tobytes(): k for text, k in known.items()}, bool(slots)


def _axes(dims: Mapping[str, int]) -> list[str]:
    return ["rows0", "nodes", *(f"rows{t}" for t in range(1, len(dims) - 1))]


def _describe(buckets: Sequence[tuple[int, Dims, Sequence[int]]]) -> np.ndarray:
    """A row for each: its rounds of colouring, batch and input bytes, its size on each axis, its inputs' places."""
    rows = [
        [len(dims) - 2, batch, places[-1], *(dims[axis] for axis in _axes(dims)), *places[:-1]]
        for batch, dims, places in buckets
    ]
    width = max(map(len, rows), default=1)
    return np.array([row + [0] * (width - len(row)) for row in rows], np.int64).reshape(-1, width)
