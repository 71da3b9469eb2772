"""graph6: one unlabelled graph a line. A character holds six bits: of the size, then of the upper triangle."""

from collections.abc import Iterator

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.graphs.graph import Graph
from graphkiln.runtime.text.files import File
from graphkiln.runtime.text.records import Record, attempt


def read_graph6(file: File, most_nodes: int) -> Iterator[Record]:
    lines = ((number, line.strip().removeprefix(">>graph6<<")) for number, line in file.lines())
    kept = ((number, line) for number, line in lines if line and not line.startswith("#"))
    for index, (number, line) in enumerate(kept):
        yield Record(attempt(_decode, line, most_nodes), None, index, f"{file}, line {number}")


def _decode(line: str, most_nodes: int) -> Graph:
    sextets = np.frombuffer(line.encode(errors="ignore"), np.uint8) - np.uint8(63)
    if len(sextets) != len(line) or sextets.max() > 63:
        other = {":": "sparse6", "&": "digraph6"}.get(line[0])
        remedy = f"it looks like {other}, which nauty's copyg converts" if other else "correct or remove the line"
        raise InputError(f"{line[:40]!r} is not graph6, whose characters run from ? to ~; {remedy}")
    start, end = (2, 8) if line.startswith("~~") else (1, 4) if line.startswith("~") else (0, 1)
    n = sum(int(sextet) << 6 * k for k, sextet in enumerate(sextets[start:end][::-1]))
    limits.check_nodes(n, most_nodes)
    pairs = n * (n - 1) // 2
    if len(line) != (length := end + (pairs + 5) // 6):
        raise InputError(f"not a whole graph6 line: {n} nodes take {length} characters, and it has {len(line)}")
    bits = np.unpackbits(sextets[end:, None], axis=1)[:, 2:].ravel()[:pairs]
    limits.check_limit("the number of edges", int(np.count_nonzero(bits)), limits.GRAPH6_EDGES)
    present, columns = np.flatnonzero(bits), np.arange(n) * np.arange(-1, n - 1) // 2
    larger = np.searchsorted(columns, present, "right") - 1
    return Graph(n, np.column_stack([present - columns[larger], larger]))
