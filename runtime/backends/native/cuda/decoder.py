"""The step Decode as one launch: its weights, tables, tiles and input. It needs neither Triton nor a GPU.

The input is a header, and each word's LLRs. The header has the number of words, and 1 if the only word is to have a
single round, whose messages then follow its LLRs.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from graphkiln.runtime.backends.native.cuda.launches import Launch, Pointer
from graphkiln.runtime.backends.native.cuda.packing import MOST_GRAPHS, WORDS_A_ROW, Capacity
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.tasks.decoding.rounds import Decode
from graphkiln.runtime.tasks.tensors import Tensors

HEADER_WORDS = 4
_MOST_SCRATCH = 1 << 27  # Floats, for all words of a launch.
_LARGEST_DEGREE = 2048  # A node's entries lie in one tile.


class Table(NamedTuple):
    """One of Tanner's, as the kernel reads it."""

    first_entry: int
    nodes: int
    degree: int
    tile_nodes: int
    tile_degree: int


class DecoderPlan(NamedTuple):
    launches: list[Launch]
    scratch: int  # Bytes.


class DecoderProgram:
    def __init__(self, step: Decode) -> None:
        tanner, self.outputs = step.tanner, step.width
        if (degree := max(map(len, (*tanner.checks, *tanner.bits)))) > _LARGEST_DEGREE:
            raise BackendUnavailable(f"its kernel takes degrees up to {_LARGEST_DEGREE}, not {degree}; use tensorrt")
        arrays = dict(zip(("channel", "correction"), step.packed(), strict=True))
        arrays |= {"bit": tanner.bit, "loopiness": tanner.loopiness}
        arrays |= {"slots": np.concatenate([table.ravel() for table in tanner.bits])}
        # Each entry's bit. The kernel reads a table's first row.
        own = np.split(np.argsort(tanner.column).astype(np.int32), np.cumsum([t.shape[1] for t in tanner.bits]))
        arrays |= {"order": np.concatenate([np.tile(x, len(t)) for x, t in zip(own, tanner.bits, strict=False)])}
        self.weights, self._pointers = bytearray(), {"packed": Pointer("packed", 0, "i32")}
        for name, array in arrays.items():
            self._pointers[name] = Pointer("weights", len(self.weights), "i32" if array.dtype == np.int32 else "fp32")
            self.weights += array.tobytes() + bytes(-array.nbytes % 256)
        self._pointers |= {"scratch": Pointer("scratch", 0, "fp32"), "out": Pointer("output", 0, "fp32")}

        self._warps = 8 if tanner.slots <= 1024 else 16
        tile = 64 * self._warps  # Two entries a thread.
        self._sizes: dict[str, Any] = {"BITS": step.width, "SLOTS": tanner.slots, "ROUNDS": step.rounds}
        self._sizes |= {"WIDTH": step.padded_width, "UNITS": step.units, "ROWS": 16 * self._warps, "RUN": tile}
        self._sizes |= {"CHECKS": _tables(tanner.checks, tile), "BIT_TABLES": _tables(tanner.bits, tile)}
        self._room = 2 * step.width + tanner.slots  # Each word's scratch.
        self._batch = min(MOST_GRAPHS, max(1, _MOST_SCRATCH // self._room))
        alone = [Capacity.holding(1, 0, HEADER_WORDS + step.width + extra) for extra in (0, tanner.slots)]
        many = [Capacity.holding(count, 0, HEADER_WORDS + count * step.width) for count in range(1, self._batch + 1)]
        self.capacities = sorted({*alone, *many})

    def plan(self, capacity: Capacity) -> DecoderPlan:
        words = min(capacity.graphs, self._batch, (WORDS_A_ROW * capacity.rows - HEADER_WORDS) // self.outputs)
        launch = Launch("decode", self._pointers, self._sizes, (words, 1, 1), self._warps, registers=128)
        return DecoderPlan([launch], 4 * words * self._room)

    def pack_llrs(self, llr: np.ndarray, start: int, buffer: np.ndarray) -> tuple[int, int, int]:
        """As many rows from `start` on as a launch takes -> their number, no rows of pairs, and the buffer's words."""
        taken = llr[start : start + self._batch]
        buffer[:2] = len(taken), 0
        buffer[HEADER_WORDS : (end := HEADER_WORDS + taken.size)].view(np.float32)[:] = taken.ravel()
        return len(taken), 0, end

    def pack(self, items: Sequence[Tensors], start: int, buffer: np.ndarray) -> tuple[int, int, int]:
        if fresh := list(takewhile(lambda item: not item["only"], items[start : start + self._batch])):
            return self.pack_llrs(np.array([item["llr"] for item in fresh]), 0, buffer)
        packed = self.pack_llrs(np.append(items[start]["llr"], items[start]["messages"])[None], 0, buffer)
        buffer[1] = 1
        return packed


def _tables(tables: Sequence[np.ndarray], tile: int) -> tuple[tuple[int, ...], ...]:
    found, entries = [], 0
    for table in tables:
        degree, count = (1 << (size - 1).bit_length() for size in table.shape)
        found.append(tuple(Table(entries, table.shape[1], len(table), min(count, max(1, tile // degree)), degree)))
        entries += table.size
    return tuple(found)
