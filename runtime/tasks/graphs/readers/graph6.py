"""graph6: one unlabelled graph a line. networkx decodes it."""

from collections.abc import Iterator

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.graphs.graph import Graph
from graphkiln.runtime.text.files import File
from graphkiln.runtime.text.records import Record, attempt


def read_graph6(file: File) -> Iterator[Record]:
    lines = ((number, line.strip().removeprefix(">>graph6<<")) for number, line in file.lines())
    kept = ((number, line) for number, line in lines if line and not line.startswith("#"))
    for index, (number, line) in enumerate(kept):
        yield Record(attempt(_decode, line), None, index, f"{file}, line {number}")


def _decode(line: str) -> Graph:
    import networkx

    limits.check_limit("the line's length", len(line), limits.NODES**2 // 12 + 8)
    if not "?" <= min(line) <= max(line) <= "~":
        raise InputError(f"{line[:40]!r} is not graph6, whose characters run from ? to ~; correct or remove the line")
    try:
        graph = networkx.from_graph6_bytes(line.encode())
    except (networkx.NetworkXError, IndexError) as error:
        raise InputError(f"not a whole graph6 line ({error}); correct or remove it") from None
    return Graph(len(graph), list(graph.edges))
