"""The launches for one capacity, as they are added. It needs neither Triton nor a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from graphkiln.runtime.backends.native.cuda import tiles
from graphkiln.runtime.backends.native.cuda.launch import PACKED, Launch, Pointer, Weights, power_of_two, wide
from graphkiln.runtime.backends.native.cuda.packing import BAND, Capacity, Packing
from graphkiln.runtime.backends.native.cuda.reads import Read
from graphkiln.runtime.backends.native.cuda.scratch import Scratch
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Axes, Declined, is_fixed, rows_of

_TYPICAL_NODES = 16  # Sizes the grids of a batch. Programs loop over whatever more there is.
_WIDEST_NORM = 4096


@dataclass(frozen=True)
class Tile:
    """For kernels/items.py."""

    rows: int
    columns: int
    lengths: list[int]  # The lengths of the axes that the kernel runs over.
    record: int  # The words in one item's record.
    slot: int  # This field and those below describe the result.
    width: int
    written: int  # The width with its padding.
    stride: int


class Target(Protocol):
    program: Program
    precision: str
    tiling: tiles.Tiling
    packing: Packing
    weights: Weights


class Launches:
    """The launches so far and their memory. It adds those that need no weights laid out; layers.py adds the rest."""

    def __init__(self, target: Target, capacity: Capacity) -> None:
        self.capacity, self.packing, self.weights = capacity, target.packing, target.weights
        self.few = capacity.rows <= tiles.FEW_ROWS
        self.tiles = target.tiling.few if self.few else target.tiling.many
        self.nodes = math.isqrt(capacity.rows) if capacity.items == 1 else _TYPICAL_NODES
        self.items = 1 if capacity.items == 1 else min(capacity.items, max(2, capacity.rows // self.nodes**2))
        self.launches: list[Launch] = []
        self.memory = Scratch(capacity)

    def launch(self, kernel: str, pointers: dict[str, Pointer], constants: dict[str, Any], *rest: Any) -> None:
        self.launches.append(Launch(kernel, {"packed": PACKED, **pointers}, constants, *rest))

    def lengths(self, axes: Axes) -> list[int]:
        return [axis if isinstance(axis, int) else -1 - self.packing.slot((axis,)) for axis in axes]

    def _tile(self, op: o.Op, out: Pointer, over: Axes, rows: int, columns: int) -> Tile:
        written, slot = op.width if out.space == "output" else wide(op.width), self.packing.slot(op.axes)
        return Tile(
            rows, columns, self.lengths(over), 1 + 2 * len(self.packing.slots), slot, op.width, written, out.stride
        )

    def fill(self, op: o.Op, read: Read, out: Pointer, norm: Read | None = None) -> None:
        if norm and op.width > _WIDEST_NORM:
            raise Declined(f"a layer norm of over {_WIDEST_NORM} channels", op.place)
        columns = power_of_two(wide(op.width) if norm else min(128, wide(op.width)))
        typical = rows_of(op.axes) if is_fixed(op.axes) else self.capacity.rows // self.items
        rows = max(1, (256 if self.few else 1024) // columns) if op.axes else 1
        grid = min(1024, -(-typical // rows) * -(-wide(op.width) // columns)), self.items, 1
        constants = {"X": read, "NORM": norm, "TILE": self._tile(op, out, op.axes, rows, columns)}
        self.launch("fill", {"out": out}, constants, grid, 4 if rows * columns >= 128 else 1)

    def over_rows(self, kernel: str, op: o.Reduce | o.Standardise, out: Pointer, constants: dict[str, Any]) -> None:
        rows, columns = self.pooling_tile
        constants |= {"TILE": self._tile(op, out, op.x.axes, rows, columns)}
        self.launch(kernel, {"out": out}, constants, (-(-wide(op.width) // columns), self.items, 1), 8)

    @property
    def pooling_tile(self) -> tuple[int, int]:
        """Rows and channels, for 8 warps."""
        return (256, 16) if self.few else (64, 64)

    def product(self, op: o.Product, a: Pointer, b: Pointer, out: Pointer) -> None:
        if self.packing.pairs not in (None, op.axes):
            raise Declined("products along two different axes", op.place)
        self.packing.pairs, tile = op.axes, self.tiles.product
        self.packing.slot(op.axes)
        lanes = 32 * tile.warps * tile.vector
        chunks = -(-BAND // tile.side * -(-self.nodes // tile.side) * wide(op.width) // lanes)
        sizes = {"WIDTH": op.width, "STRIDES": [a.stride, b.stride, out.stride], "SCALE": float(op.scale)}
        sizes |= {"TILE": tile.side, "LANES": lanes, "VECTOR": tile.vector, "UNROLL": tile.unroll}
        grid = chunks, self.items * -(-self.nodes // BAND), 1
        self.launch("product", {"a": a, "b": b, "out": out}, sizes, grid, tile.warps)

    def constant(self, key: Any, make: Callable[[], np.ndarray]) -> Read:
        """Rows (rows, width), or one row."""
        pointer = self.weights.once(key, make)
        return Read(
            "row" if len(shape := self.weights.shapes[pointer]) == 1 else "rows", source=pointer, width=shape[-1]
        )
