"""The text format of Zhang et al., which the PPGN authors use.

The first line is the number of graphs. A graph is a line `nodes class`, then a line for each node:
`label k neighbour_1 ... neighbour_k`, with any real attributes after it. Nodes count from 0.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.graphs.directions import require_undirected
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.numbers import rows
from graphkiln.runtime.readers.text.records import Record, attempt
from graphkiln.runtime.readers.text.tables import Row


def is_graph_text(file: File) -> bool:
    """Whether the file starts as this format does, unlike the fold lists and notes beside it."""
    try:
        return [len(row.fields) for _, row in zip(range(2), rows(file), strict=False)] == [1, 2]
    except InputError:
        return False


def read_graph_text(file: File, most_nodes: int) -> Iterator[Record]:
    lines = rows(file)
    header = next(lines, None)
    if header is None:
        raise InputError(
            f"{file} is empty, or has no line of numbers. Its first must be the number of graphs; "
            "for another format, end its name in .csv, .smi, .sdf, .jsonl, .g6 or .s6"
        )
    [count] = header.expect(1, "the number of graphs").integers()
    for index in range(count):
        start = next(lines, None)
        if start is None:
            raise header.error(f"announces {count} graphs, but the file ends after {index}; is it cut off?")
        yield from _read_graph(start, lines, index, most_nodes)
    if extra := next(lines, None):
        raise extra.error(f"more lines follow the {count} graphs that line {header.number} announces; correct it")


def _read_graph(start: Row, lines: Iterator[Row], index: int, most_nodes: int) -> Iterator[Record]:
    """Yield one graph's record.

    For a graph too large for the bundle, yield the error first, and then skip its lines.
    """
    n, target = start.expect(2, "a graph's first line, `nodes class`").integers()
    place = f"{start.place} (graph {index})"
    with located(place):
        limits.check_limit("the number of nodes", n, limits.NODES)
    if error := attempt(limits.check_held, n, "nodes", most_nodes):
        yield Record(error, target, index, place)
    rows = [start if error else row for row in islice(lines, max(n, 0))]
    if len(rows) < n:
        raise start.error(f"the graph has {n} nodes, but the file ends after {len(rows)}; is it cut off?")
    if not error:
        yield Record(attempt(_graph, n, rows), target, index, place)


def _graph(n: int, rows: list[Row]) -> Graph:
    labels, degrees, neighbours, attributes = [], [], [], []
    for row in rows:
        head = row.integers(0, 2)
        if len(head) < 2 or not 0 <= head[1] <= len(row.fields) - 2:
            raise row.error(f"expected `label k` and k neighbours, found {' '.join(row.fields)[:60]!r}")
        label, degree = head
        listed = row.integers(2, 2 + degree)
        if listed and not 0 <= min(listed) <= max(listed) < n:
            outside = next(v for v in listed if not 0 <= v < n)
            raise row.error(f"the neighbour {outside} is out of range; this graph's nodes are 0 to {n - 1}")
        attributes.append(row.reals(2 + degree))
        if len(attributes[-1]) != len(attributes[0]):
            raise row.error(
                f"{len(attributes[-1])} values follow the {degree} neighbours, but {len(attributes[0])} on the "
                "graph's first node; correct the number of neighbours, or give all nodes the same attributes"
            )
        labels.append(label)
        degrees.append(degree)
        neighbours += listed
    edges = np.column_stack([np.repeat(np.arange(len(degrees)), degrees), np.array(neighbours, np.int64)])
    graph = Graph(n, edges, labels, attributes if any(attributes) else None)
    require_undirected(edges, n)
    return graph
