"""The kernels' input: several items in one buffer of 32-bit words, with no padding. The C++ writes the same.

    a header          items, bands, where the bands start, where the records do; counters at 0
    for each slot     the rows of all items. A slot is a kind of row, such as a pair of nodes.
    for each input    where it starts
    each input        every item's in turn. An index counts through all items' rows.
    for each band     its item's nodes and first pair, and the band's first node
    for each item     a record: a counter at 0; and for each slot, the item's rows and the first of them

A band is the pairs of up to four nodes, and is the unit by which programs share a product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from graphkiln.runtime.program.document import numbered_axes
from graphkiln.runtime.program.operators import Op
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Axes, Type, rows_of
from graphkiln.runtime.tasks.tensors import Dims, Tensors

HEADER, FIELDS = 64, 4
BAND, BAND_WORDS = 4, 3
MOST_ITEMS = 256
LEAST_ROWS = 128  # The tallest tile.
WORDS_A_ROW = 4


class Capacity(NamedTuple):
    """The size that one CUDA graph has grids and buffers for. Smaller work runs on it at little extra cost."""

    rows: int
    items: int

    @classmethod
    def holding(cls, items: int, rows: int, words: int) -> "Capacity":
        rows = 1 << (max(rows, LEAST_ROWS, -(-words // WORDS_A_ROW)) - 1).bit_length()
        return cls(rows, 1 if items == 1 else min(rows, MOST_ITEMS))


def starts_of(program: Program, capacity: Capacity) -> list[int]:
    """Where each result starts among the outputs, and where the last one ends."""
    room = (-(-op.width * (capacity.rows if op.axes else MOST_ITEMS) // 4) * 4 for op in program.results)
    return list(accumulate(room, initial=0))


@dataclass
class Packing:
    """What one program needs. Among the `inputs` are the "spans of" and the "members of" each index of a scatter."""

    slots: list[Axes]
    inputs: dict[str, Type]
    pairs: Axes | None = None  # The axes of the program's products.
    grouped: dict[Op, str] = field(default_factory=dict)  # The name of each scatter's index.

    def slot(self, axes: Axes) -> int:
        if axes not in self.slots:
            self.slots.append(axes)
        return self.slots.index(axes)

    def input(self, name: str, kind: Type) -> int:
        """Add an input, and return its position among the inputs."""
        self.inputs[name] = kind
        for axes in (kind.axes, kind.indexes or ()):
            self.slot(axes)
        return list(self.inputs).index(name)

    def needs(self, sizes: Dims) -> tuple[list[int], int]:
        """One item's rows in each slot, and its words beside the header."""
        bands = -(-rows_of(self.pairs[:1], sizes) // BAND) if self.pairs else 0
        values = sum(rows_of(kind.axes, sizes) * kind.width for kind in self.inputs.values())
        return [rows_of(axes, sizes) for axes in self.slots], values + BAND_WORDS * bands + 1 + 2 * len(self.slots)

    @property
    def header(self) -> int:
        return HEADER + len(self.slots) + len(self.inputs)

    def pack(self, items: Sequence[tuple[Tensors, Dims]], most_rows: int, buffer: np.ndarray) -> tuple[int, int, int]:
        """Pack as many items as fit, and at least one. Returns their number, the fullest slot's rows, and the words."""
        firsts, words = [np.zeros(len(self.slots), int)], self.header
        for _, sizes in items[:MOST_ITEMS]:
            rows, own = self.needs(sizes)
            if len(firsts) > 1 and ((firsts[-1] + rows).max() > most_rows or words + own > len(buffer)):
                break
            firsts.append(firsts[-1] + rows)
            words += own
        taken = list(zip(items, firsts[:-1], strict=False))

        def of_all(name: str, kind: Type) -> np.ndarray:
            if kind.indexes is not None:
                return np.concatenate([x[name] + first[self.slot(kind.indexes)] for (x, _), first in taken], axis=None)
            joined = np.concatenate([x[name] for (x, _), _ in taken], axis=None)
            return joined if " of " in name else joined.astype(np.float32).view(np.int32)

        sides = [
            (rows_of(self.pairs[:1], sizes), first[self.slot(self.pairs)]) for (_, sizes), first in taken if self.pairs
        ]
        bands = np.array([(n, first, top) for n, first in sides for top in range(0, n, BAND)], int)
        spans = np.stack([np.diff(firsts, axis=0), firsts[:-1]], axis=2).reshape(len(taken), -1)
        parts = [*(of_all(name, kind) for name, kind in self.inputs.items()), bands, np.pad(spans, ((0, 0), (1, 0)))]
        *starts, bands_at, records_at, _ = np.cumsum([self.header, *(part.size for part in parts)])
        header = len(taken), len(bands), bands_at, records_at, *[0] * (HEADER - FIELDS), *firsts[-1], *starts
        buffer[:words] = np.concatenate([header, *parts], axis=None)
        return len(taken), int(firsts[-1].max()), words

    def described(self, tensors: Sequence[str], sizes: Sequence[str], most_rows: int) -> dict[str, Any]:
        """For runtime/library/gpu/packing.h, which gets an item's `tensors` and its `sizes` in that order."""
        indexes = (-1 if kind.indexes is None else self.slots.index(kind.indexes) for kind in self.inputs.values())
        return {
            "most_rows": most_rows,
            "slots": [numbered_axes(axes, sizes) for axes in self.slots],
            "inputs": [
                {"tensor": 1 + tensors.index(name), "indexes": slot}
                for name, slot in zip(self.inputs, indexes, strict=True)
            ],
            "pairs": self.slots.index(self.pairs) if self.pairs else -1,
        }
