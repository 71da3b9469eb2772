"""The Weisfeiler-Lehman tests (the PPGN paper, section 3.2), exactly: colours are compared whole, never hashed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph, parts_of

# Each test's tuple size, and whether it is the folklore variant.
TESTS = {"1-wl": (1, False), "2-wl": (2, False), "3-wl": (3, False), "2-fwl": (2, True), "3-fwl": (3, True)}
_CHUNK = 4_000_000


def equivalence_classes(graphs: Sequence[Graph], test: str) -> list[list[int]]:
    """The positions of the graphs, grouped so that the test tells two apart only if their groups differ.

    Graphs are refined together for as long as their colour histograms agree.
    """
    k, folklore = TESTS[test]
    by_size = defaultdict(list)
    for position, graph in enumerate(graphs):
        by_size[graph.num_nodes].append(position)
    classes, pending = [], []
    for n, members in by_size.items():
        if len(members) == 1:
            classes.append(members)
            continue
        limits.check_limit(f"for {test} on {n} nodes, the number of entries", n ** (k + folklore), limits.TABLE_ENTRIES)
        pairs = _pair_colours([graphs[position] for position in members])
        pending.append((np.array(members), pairs, _isomorphism_types(pairs, k), 0))

    while pending:
        positions, pairs, colours, before = pending.pop()
        histograms = _number_rows(np.sort(colours.reshape(len(positions), -1), axis=1), {})
        for group in np.split(np.argsort(histograms, kind="stable"), np.cumsum(np.bincount(histograms))[:-1]):
            own = _renumber(colours[group])
            count = int(own.max()) + 1
            if len(group) == 1 or (len(group) == len(positions) and count == before):
                classes.append(positions[group].tolist())
            else:
                refined = _folklore_round(own) if folklore else _round(own, pairs[group])
                pending.append((positions[group], pairs[group], refined, count))
    return classes


def _pair_colours(graphs: Sequence[Graph]) -> np.ndarray:
    """(G, n, n): 0 for no edge, and otherwise a number for each distinct node or edge with all that it carries."""
    numbers: dict[object, int] = {None: 0}
    colours = np.zeros((len(graphs), graphs[0].num_nodes, graphs[0].num_nodes), np.int64)
    for matrix, graph in zip(colours, graphs, strict=True):
        parts = {name: part.reshape(len(part), -1).tolist() for name, part in parts_of(graph).items() if len(part)}
        if graph.positions is not None:
            raise InputError("the WL tests would drop the graphs' positions; remove them (--ignore positions)")

        def carried(kind: str, index: int, parts: dict[str, list[list[object]]] = parts) -> tuple[object, ...]:
            labels, features = parts.get(f"{kind}_labels"), parts.get(f"{kind}_features")
            return kind, str(labels[index][0]) if labels else "0", *(features[index] if features else ())

        for index, (u, v) in enumerate(graph.edges.tolist()):
            matrix[u, v] = matrix[v, u] = numbers.setdefault(carried("edge", index), len(numbers))
        for node in range(graph.num_nodes):
            matrix[node, node] = numbers.setdefault((*carried("node", node), int(matrix[node, node])), len(numbers))
    return colours


def _isomorphism_types(pairs: np.ndarray, k: int) -> np.ndarray:
    """(G, n, ..., n): a k-tuple's first colour is that of each of its nodes and pairs."""
    tuples = np.indices((pairs.shape[1],) * k)
    return _number_tuples(
        [pairs[:, tuples[a], tuples[b]] for a, b in itertools.combinations_with_replacement(range(k), 2)]
    )


def _round(colours: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Equation 3: a multiset along each position. For k = 1, colour refinement: each node with its edge to here."""
    if colours.ndim == 2:
        count = int(colours.max()) + 1
        return _number_tuples([colours, _multisets(lambda part: pairs[part] * count + colours[part, None], pairs)])
    lines = [
        np.expand_dims(_multisets(np.moveaxis(colours, axis, -1).__getitem__, colours), axis)
        for axis in range(1, colours.ndim)
    ]
    return _number_tuples([colours, *lines])


def _folklore_round(colours: np.ndarray) -> np.ndarray:
    """Equation 4: the multiset, over the nodes j, of the k colours that j gives in each position."""
    count = int(colours.max()) + 1  # At most n^k, and the limit on n keeps its k-th power within int64.

    def neighbourhoods(part: slice) -> np.ndarray:
        code = np.zeros((), np.int64)
        for axis in range(1, colours.ndim):
            code = code * count + np.expand_dims(np.moveaxis(colours[part], axis, -1), axis)
        return code

    return _number_tuples([colours, _multisets(neighbourhoods, colours)])


def _multisets(entries: Callable[[slice], np.ndarray], like: np.ndarray) -> np.ndarray:
    """Number the multisets along the last axis of `entries`, which gives them for some graphs at a time."""
    step, numbers = max(1, _CHUNK // (like[0].size * like.shape[1])), dict[bytes, int]()
    parts = (np.sort(entries(slice(start, start + step)), axis=-1) for start in range(0, len(like), step))
    return np.concatenate([_number_rows(part, numbers) for part in parts])


def _number_rows(rows: np.ndarray, numbers: dict[bytes, int]) -> np.ndarray:
    keys = np.ascontiguousarray(rows).view(f"V{rows.shape[-1] * rows.itemsize}").ravel().tolist()
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys]).reshape(rows.shape[:-1])


def _number_tuples(parts: Sequence[np.ndarray]) -> np.ndarray:
    numbered = parts[0]
    for part in parts[1:]:
        numbered = _renumber(numbered * (int(part.max()) + 1) + part)
    return numbered


def _renumber(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)
