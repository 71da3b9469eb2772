"""The kernels' input: several graphs in one buffer of 32-bit words, with no padding. call/packing.h writes the same.

    a header          graphs, rows, bands, where the bands' records start, where the graphs' do; and counters at 0
    for each row      where its row of a table starts
    for each row      its distance, if there are any
    for each band     its graph's nodes and first row, and the band's first node
    for each graph    its nodes and first row, and a counter at 0
    for each graph    its table

A row is a pair of nodes. A band is the rows of up to four nodes, and is the unit by which programs share the work.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.runtime.tasks.tensors import Tensors

HEADER, FIELDS = 64, 5
BAND, RECORD = 4, 3
MOST_GRAPHS = 256
LEAST_ROWS = 128  # The tallest tile.
WORDS_A_ROW = 4


class Capacity(NamedTuple):
    """What one CUDA graph has grids and buffers for. It runs anything smaller, at nearly that one's own cost."""

    rows: int
    graphs: int

    @classmethod
    def holding(cls, graphs: int, rows: int, words: int) -> "Capacity":
        rows = 1 << (max(rows, LEAST_ROWS, -(-words // WORDS_A_ROW)) - 1).bit_length()
        return cls(rows, 1 if graphs == 1 else min(rows, MOST_GRAPHS))


def words_of(nodes: int, table: int, *, distances: bool) -> int:
    """What one graph, whose table has so many entries, takes beside the header."""
    return (1 + distances) * nodes**2 + RECORD * (1 + -(-nodes // BAND)) + table


def pack(items: Sequence[Tensors], start: int, most_rows: int, buffer: np.ndarray) -> tuple[int, int, int]:
    """As many items from `start` on as fit, and at least one -> the graphs, the rows and the words."""
    taken, graphs, rows, words = list[Tensors](), list[tuple[int, int, int]](), 0, HEADER
    for item in items[start : start + MOST_GRAPHS]:
        n = len(item["index0"])
        needed = words_of(n, item["table"].size, distances="distance" in item)
        if taken and (rows + n * n > most_rows or words + needed > len(buffer)):
            break
        taken.append(item)
        graphs.append((n, rows, 0))
        rows, words = rows + n * n, words + needed
    bands = [(n, first, i) for n, first, _ in graphs for i in range(0, n, BAND)]
    tables_at = words - np.cumsum([item["table"].size for item in reversed(taken)])[::-1]
    graphs_at = tables_at[0] - RECORD * len(graphs)

    def reals(name: str) -> list[np.ndarray]:
        return [item[name].astype(np.float32).view(np.int32) for item in taken if name in item]

    header = len(graphs), rows, len(bands), graphs_at - RECORD * len(bands), graphs_at, *[0] * (HEADER - FIELDS)
    pairs = [at + item["index0"] * item["table"].shape[1] for at, item in zip(tables_at, taken, strict=True)]
    buffer[:words] = np.concatenate([header, *pairs, *reals("distance"), bands, graphs, *reals("table")], axis=None)
    return len(taken), rows, words
