"""The kernels' input: several graphs in one buffer of 32-bit words, with no padding. The host path writes the same.

    a header            graphs, rows, bands, where the graphs' records start
    for each band       its graph's nodes, first row, the band's first node, where the graph's data starts
    for each graph      nodes, first row, 0, 0
    each graph's data   index0, the distances if there are any, the table

A row is a pair of nodes. A band is the rows of up to four nodes, and is the unit by which programs share the work.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.runtime.tasks.tensors import Tensors

BAND = RECORD = 4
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


def most_words(nodes: int, table: int) -> int:
    """For one graph whose table has so many entries."""
    return RECORD * (3 + nodes // BAND) + 2 * nodes**2 + table


def pack(items: Sequence[Tensors], start: int, most_rows: int, buffer: np.ndarray) -> tuple[int, int, int]:
    """As many items from `start` on as fit, and at least one -> the graphs, the rows and the words."""
    taken, rows, words = list[tuple[int, int, np.ndarray]](), 0, RECORD
    for item in items[start : start + MOST_GRAPHS]:
        n, reals = len(item["index0"]), [item[name].ravel() for name in ("distance", "table") if name in item]
        data = np.concatenate([item["index0"].ravel(), np.concatenate(reals, dtype=np.float32).view(np.int32)])
        needed = RECORD * (1 + -(-n // BAND)) + len(data)
        if taken and (rows + n * n > most_rows or words + needed > len(buffer)):
            break
        taken.append((n, rows, data))
        rows, words = rows + n * n, words + needed
    at, bands = words - sum(len(data) for _, _, data in taken), []
    for n, first, data in taken:
        bands += [(n, first, i, at) for i in range(0, n, BAND)]
        buffer[at : (at := at + len(data))] = data
    header = len(taken), rows, len(bands), RECORD * (1 + len(bands))
    records = np.ravel([header, *bands, *((n, first, 0, 0) for n, first, _ in taken)])
    buffer[: len(records)] = records
    return len(taken), rows, words
