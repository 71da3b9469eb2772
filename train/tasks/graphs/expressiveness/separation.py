"""`graphkiln distinguish`: which pairs of graphs a Weisfeiler-Lehman (WL) test or a network tells apart.

A network runs in float64. Renumbering a graph's nodes changes its outputs only by rounding, which measures the noise.
Two graphs count as different only if their outputs differ by far more than that noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.errors import CheckFailed, InputError, located
from graphkiln.runtime.items.graph import Graph, select_nodes
from graphkiln.runtime.progress import Report
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import unknown
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.graphs.expressiveness.wl import TESTS, equivalence_classes
from graphkiln.train.tasks.graphs.task import GraphTask

_MARGIN = 100  # A network separates a pair if the difference is this many times the noise of relabelling.
_RELABELLINGS = 2
_LEAST_NOISE = 1e-14  # Relative. A few relabellings can happen to round alike.
_MOST_LISTED = 10_000


@dataclass(frozen=True)
class Separation:
    test: str
    graphs: int
    pairs: int
    distinguished: int
    undistinguished: list[tuple[int, int]]  # The first 10,000 such pairs, as positions in the file from 0.


def distinguish(file: Path, test: str, options: ReadOptions, *, all_pairs: bool, report: Report) -> Separation:
    """Graphs two by two, or all unordered pairs. `test` is a WL test's name, or a checkpoint's path."""
    original = None
    if test.lower() in TESTS:
        test, records = test.lower(), list(read_graphs(file, options, MoleculeStyle(drawn_hydrogens=False)))
    elif not Path(test).exists():
        raise InputError(f"{unknown('test', test, TESTS)}, or give a checkpoint")
    elif isinstance((checkpoint := read_checkpoint(test)).task, GraphTask) and not checkpoint.task.codec.axes:
        original, records = Original(checkpoint), list(checkpoint.task.codec.read(file, options))
    else:
        raise InputError(f"{test} is no network for graphs; give a PPGN checkpoint that answers for a whole graph")
    if len(records) % 2 and not all_pairs:
        raise InputError(f"{file} holds {len(records)} graphs, which do not pair up; add one, or pass --all-pairs")

    size = len(records) if all_pairs else 2
    alike, listed = 0, list[tuple[int, int]]()
    for start in range(0, len(records), size):
        report("comparing", start, len(records))
        group = records[start : start + size]
        for first, others in _by_network(original, group) if original else _by_test(test, group):
            alike += len(others)
            listed += [(start + min(first, k), start + max(first, k)) for k in others[: _MOST_LISTED - len(listed)]]
    pairs = math.comb(size, 2) * (len(records) // size)
    return Separation(test, len(records), pairs, pairs - alike, sorted(listed))


def _by_test(test: str, records: Sequence[Record]) -> list[tuple[int, list[int]]]:
    """For each graph, the later graphs that the test cannot tell from it."""
    with located(records[0].place):
        classes = equivalence_classes([record.item for record in records], test)
    return [(first, members[k + 1 :]) for members in classes for k, first in enumerate(members)]


def _by_network(original: Original, records: Sequence[Record]) -> list[tuple[int, list[int]]]:
    measured = [_embed(original, record) for record in records]
    outputs, reach = np.array([output for output, _ in measured]), _MARGIN * np.array([noise for _, noise in measured])
    order = np.argsort(outputs[:, 0], kind="stable")  # Only neighbours in this order can be within reach.
    ends = np.searchsorted(outputs[order, 0], outputs[order, 0] + reach.max(), side="right")
    found = []
    for k, first in enumerate(order.tolist()):
        near = order[k + 1 : ends[k]]
        close = np.abs(outputs[near] - outputs[first]).max(axis=1) <= np.maximum(reach[near], reach[first])
        found.append((first, near[close].tolist()))
    return found


def _embed(original: Original, record: Record) -> tuple[np.ndarray, float]:
    """The float64 outputs, and the most that relabelling the nodes moves any of them."""
    graph: Graph = record.item
    rng = np.random.default_rng(0)
    copies = [graph, *(select_nodes(graph, rng.permutation(graph.num_nodes)) for _ in range(_RELABELLINGS))]
    with located(record.place):
        outputs = np.array([original(copy) for copy in copies])
    if not np.isfinite(outputs).all():
        raise CheckFailed(f"{record.place}: the network gives NaN or infinity; use one with model.normalise")
    return outputs[0], max(float(np.ptp(outputs, axis=0).max()), _LEAST_NOISE * float(np.abs(outputs).max()))
