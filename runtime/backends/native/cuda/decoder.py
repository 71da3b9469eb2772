"""The operator Decode as one launch: its weights, tables, tiles and input. It needs neither Triton nor a GPU.

A short code's messages stay in registers. That needs its checks, and its bits, each to fit a table of 4,096 entries:
the nodes times the largest degree, both rounded up to a power of two. A longer code's messages lie in scratch memory.

The input is a header, and then each word's LLRs. The header has the number of words, and a flag. If the flag is 1,
there is one word and it gets a single round. The messages to start from then follow its LLRs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from graphkiln.runtime.backends.native.cuda.launch import OUTPUT, PACKED, Launch, Pointer, Weights, power_of_two
from graphkiln.runtime.backends.native.cuda.packing import MOST_ITEMS, WORDS_A_ROW, Capacity
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.runtime.tasks.tensors import Tensors

HEADER_WORDS = 4
_MOST_SCRATCH = 1 << 27  # Floats, for all words of a launch.
_LARGEST_DEGREE = 2048  # A node's entries lie in one tile.
_ON_THE_CHIP = 4096  # The entries that a block's registers hold.


@dataclass(frozen=True)
class Table:
    """Nodes of like degree, padded to whole tiles (tall, wide). Entries and nodes are counted through all tables."""

    first: int
    first_node: int
    nodes: int
    tall: int
    wide: int

    @property
    def levels(self) -> int:
        return self.wide.bit_length() - 1


@dataclass(frozen=True)
class Shape:
    bits: int
    rounds: int
    at_checks: list[Table]  # Triton takes a tuple apart, and leaves a list as it is.
    at_bits: list[Table]
    entries: int  # The entries in the checks' tables. Each holds a message.
    columns: int  # The nodes of the bits' tables. Each holds a belief.
    room: int  # The floats of scratch memory for one word.
    on_the_chip: bool
    tile: int
    channel_width: int
    channel_rows: int


class DecoderPlan(NamedTuple):
    launches: list[Launch]
    scratch: int  # Bytes.


class DecoderProgram:
    def __init__(self, decode: Rounds) -> None:
        tanner, self.bits, self.outputs = decode.tanner, decode.width, MOST_ITEMS * decode.width
        if (degree := max(map(len, (*tanner.checks, *tanner.bits)))) > _LARGEST_DEGREE:
            raise BackendUnavailable(f"its kernel takes degrees up to {_LARGEST_DEGREE}, not {degree}; use tensorrt")
        ends = np.cumsum([table.size for table in tanner.checks])
        checks = [np.arange(end - t.size, end).reshape(t.shape) for end, t in zip(ends, tanner.checks, strict=True)]
        bits = [np.where(table < tanner.slots, table, -1) for table in (*tanner.bits[:-1], tanner.bits[-1][:, :-1])]
        bits = [table for table in bits if table.size]  # The last column was the bit that pads the checks.
        tile = max(map(_as_one_tile, (checks, bits)))
        if on_the_chip := tile <= _ON_THE_CHIP:
            checks, bits = [_merged(checks)], [_merged(bits)]
        self._warps = min(16, max(4, tile // 64))  # Two entries a thread, if there are threads enough.
        tile = max(64 * self._warps, tile * on_the_chip)

        # An index of -1 is padding, and finds the -1 that is appended to what it looks up.
        (check_tables, self.slots, _), (bit_tables, slots, real) = _tiled(checks, tile), _tiled(bits, tile)
        order = np.full(len(real), -1, np.int32)
        order[real] = np.argsort(tanner.column)[:-1]
        bit = np.append(tanner.bit, [decode.width])[self.slots]
        arrays = {
            "columns": np.append(_places(order, decode.width), [-1])[bit].astype(np.int32),  # Each entry's belief.
            "loopiness": np.append(tanner.loopiness, np.float32(0))[self.slots],
            "entries": np.append(_places(self.slots, tanner.slots), [-1])[slots].astype(np.int32),  # Each belief's.
            "order": order,  # Each belief's bit.
        }
        channel, correction = decode.packed()
        self.weights, self._correction = Weights(), tuple(correction.tolist())
        self._pointers = {"packed": PACKED} | {
            k: self.weights.add(x) for k, x in ({"channel": channel} | arrays).items()
        }
        self._pointers |= {"scratch": Pointer("scratch", 0, "fp32"), "out": OUTPUT}

        entries, columns = len(self.slots), len(order)
        self._room = columns if on_the_chip else 2 * columns + entries
        sizes = entries, columns, self._room, on_the_chip, tile, decode.padded_width, 16 * self._warps
        self._sizes = {"CODE": Shape(decode.width, decode.rounds, check_tables, bit_tables, *sizes)}
        self.batch = min(MOST_ITEMS, max(1, _MOST_SCRATCH // self._room))
        alone = [Capacity.holding(1, 0, HEADER_WORDS + decode.width + extra) for extra in (0, entries)]
        many = [Capacity.holding(count, 0, HEADER_WORDS + count * decode.width) for count in range(1, self.batch + 1)]
        self.capacities = sorted({*alone, *many})

    def plan(self, capacity: Capacity) -> DecoderPlan:
        room = (WORDS_A_ROW * capacity.rows - HEADER_WORDS) // self.bits
        words = 1 if capacity.items == 1 else min(self.batch, room)
        launch = Launch("decode", self._pointers, self._sizes, (words, 1, 1), self._warps, 1, 128, self._correction)
        return DecoderPlan([launch], 4 * words * self._room)

    def prepare(self, items: Sequence[Tensors]) -> Sequence[Tensors]:
        return items

    def unpack(self, items: Sequence[Tensors], output: np.ndarray, capacity: Capacity) -> list[np.ndarray]:
        return list(output.reshape(-1, self.bits)[: len(items)].copy())

    def pack(self, items: Sequence[Tensors], buffer: np.ndarray) -> tuple[int, int, int]:
        """Pack as many words as a launch takes. Returns their number, 0 for the rows, and the buffer's used length."""
        fresh = [item["llr"] for item in takewhile(lambda item: not item["only"], items[: self.batch])]
        reals = np.concatenate(fresh or [items[0]["llr"], np.pad(items[0]["messages"], (0, 1))[self.slots]])
        buffer[:2] = len(fresh) or 1, not fresh
        buffer[HEADER_WORDS : (end := HEADER_WORDS + len(reals))].view(np.float32)[:] = reals
        return len(fresh) or 1, 0, end


def _as_one_tile(tables: Sequence[np.ndarray]) -> int:
    return power_of_two(max(map(len, tables))) * power_of_two(sum(table.shape[1] for table in tables))


def _merged(tables: Sequence[np.ndarray]) -> np.ndarray:
    degree = max(map(len, tables))
    return np.hstack([np.pad(table, ((0, degree - len(table)), (0, 0)), constant_values=-1) for table in tables])


def _tiled(tables: Sequence[np.ndarray], tile: int) -> tuple[list[Table], np.ndarray, np.ndarray]:
    """From tables (degree, nodes): their shapes, all their entries node by node, and which nodes are real."""
    shapes, entries, real = list[Table](), list[np.ndarray](), list[np.ndarray]()
    for table in tables:
        (degree, count), wide = table.shape, power_of_two(len(table))
        tall = min(power_of_two(count), max(1, tile // wide))
        nodes = -(-count // tall) * tall
        shapes.append(Table(sum(map(len, entries)), sum(map(len, real)), nodes, tall, wide))
        entries.append(np.pad(table.T, ((0, nodes - count), (0, wide - degree)), constant_values=-1).ravel())
        real.append(np.arange(nodes) < count)
    return shapes, np.concatenate(entries), np.concatenate(real)


def _places(values: np.ndarray, count: int) -> np.ndarray:
    """The position in `values` of each number from 0 to `count` - 1. All other values are -1."""
    return np.argsort(values)[-count:]
