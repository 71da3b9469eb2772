"""graph6 and sparse6: one unlabelled graph a line. A character holds six bits: of the size, then of the edges."""

import re
from collections.abc import Iterator

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.records import Record, attempt

_OTHER_FORMATS = {
    "&": "it looks like digraph6, whose directions would be lost",
    ";": "it looks like incremental sparse6, which nauty's copyg converts",
}


def read_graph6(file: File, most_nodes: int) -> Iterator[Record]:
    lines = ((number, re.sub(r"^>>\w+6<<", "", line.strip())) for number, line in file.lines())
    kept = ((number, line) for number, line in lines if line and not line.startswith("#"))
    for index, (number, line) in enumerate(kept):
        yield Record(attempt(_decode, line, most_nodes), None, index, f"{file}, line {number}")


def _decode(line: str, most_nodes: int) -> Graph:
    text = line.removeprefix(":")
    sextets = np.frombuffer(text.encode(errors="ignore"), np.uint8) - np.uint8(63)
    if len(sextets) != len(text) or sextets.max(initial=0) > 63:
        remedy = _OTHER_FORMATS.get(line[0], "correct or remove the line")
        raise InputError(f"{line[:40]!r} is not graph6 or sparse6, whose characters run from ? to ~; {remedy}")
    start, end = (2, 8) if text.startswith("~~") else (1, 4) if text.startswith("~") else (0, 1)
    if len(text) < end:
        raise InputError(f"{line!r} ends within its number of nodes; is it cut off?")
    n = sum(int(sextet) << 6 * k for k, sextet in enumerate(sextets[start:end][::-1]))
    limits.check_nodes(n, most_nodes)
    if text != line:
        return _sparse(line, n)
    pairs = n * (n - 1) // 2
    if len(line) != (length := end + (pairs + 5) // 6):
        raise InputError(f"not a whole graph6 line: {n} nodes take {length} characters, and it has {len(line)}")
    bits = np.unpackbits(sextets[end:, None], axis=1)[:, 2:].ravel()[:pairs]
    limits.check_limit("the number of edges", int(np.count_nonzero(bits)), limits.GRAPH6_EDGES)
    present, columns = np.flatnonzero(bits), np.arange(n) * np.arange(-1, n - 1) // 2
    larger = np.searchsorted(columns, present, "right") - 1
    return Graph(n, np.column_stack([present - columns[larger], larger]))


def _sparse(line: str, n: int) -> Graph:
    import networkx

    most_edges = 6 * len(line) // (1 + max(1, (n - 1).bit_length()))
    limits.check_limit("the number of edges, to judge by the line's length,", most_edges, limits.GRAPH6_EDGES // 10)
    graph = networkx.from_sparse6_bytes(line.encode())
    if graph.is_multigraph():
        raise InputError("the graph is a multigraph, and parallel edges would be lost; list each edge once")
    return Graph(n, list(graph.edges))
