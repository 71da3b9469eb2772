"""One launch of a kernel, and the memory that its pointers lie in. It needs neither Triton nor a GPU."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.program.stored import content_key

Space = Literal["packed", "weights", "scratch", "output"]
BYTES = {"fp32": 4, "bf16": 2, "i32": 4}
ALIGNMENT = 256
_TYPES = {"float32": "fp32", "uint16": "bf16", "int32": "i32"}


@dataclass(frozen=True)
class Pointer:
    space: Space
    offset: int  # In bytes.
    dtype: str
    stride: int = 0  # From one row to the next, in elements.
    matrix: int = 0  # Which scratch matrix it is in. The offset is within that matrix until Scratch has placed all.

    def column(self, k: int) -> "Pointer":
        return replace(self, offset=self.offset + k * BYTES[self.dtype])


PACKED, OUTPUT = Pointer("packed", 0, "i32"), Pointer("output", 0, "fp32")


class Weights(bytearray):
    def __init__(self) -> None:
        super().__init__(ALIGNMENT)  # So that it is never empty.
        self.shapes: dict[Pointer, tuple[int, ...]] = {}
        self._known: dict[Hashable, Pointer] = {}

    def add(self, array: np.ndarray) -> Pointer:
        """Equal arrays are stored once."""
        if (key := content_key(array)) not in self._known:
            self._known[key] = pointer = Pointer("weights", len(self), _TYPES[array.dtype.name])
            self.shapes[pointer] = array.shape
            self.extend(array.tobytes() + bytes(-array.nbytes % ALIGNMENT))
        return self._known[key]

    def once(self, key: Hashable, make: Callable[[], np.ndarray]) -> Pointer:
        if key not in self._known:
            self._known[key] = self.add(make())
        return self._known[key]


@dataclass(frozen=True)
class Launch:
    kernel: str
    pointers: dict[str, Any]  # In the order of the kernel's parameters. One may be a tuple of them.
    constants: dict[str, Any]
    grid: tuple[int, int, int]
    warps: int
    stages: int = 1
    registers: int | None = None  # The most for a thread. Left to itself, ptxas may spill to fit in more blocks.
    numbers: tuple[float, ...] = ()  # The kernel's parameter `numbers`, which follows the pointers.

    @property
    def arguments(self) -> list[Pointer]:
        return [x for entry in self.pointers.values() for x in (entry if isinstance(entry, tuple) else [entry])]

    def moved(self, move: Callable[[Pointer], Any]) -> "Launch":
        own = self.pointers.items()
        return replace(self, pointers={k: tuple(map(move, x)) if isinstance(x, tuple) else move(x) for k, x in own})

    def with_sources(self) -> "Launch":
        """Gather the pointers inside its reads.Read constants into a last parameter, `sources`."""
        if not {"X", "INPUT"} & self.constants.keys():
            return self
        sources = [PACKED]  # Triton takes no empty tuple.
        constants = {name: x.numbered(sources) if hasattr(x, "numbered") else x for name, x in self.constants.items()}
        return replace(self, pointers=self.pointers | {"sources": tuple(sources)}, constants=constants)

    @property
    def binary(self) -> str:
        """The name of its machine code. Launches that differ only in grids, addresses and numbers share that code."""
        types = [pointer.dtype for pointer in self.arguments]
        compiled = types, len(self.numbers), self.constants, self.warps, self.stages, self.registers
        return f"{self.kernel}-{hashlib.sha256(repr(compiled).encode()).hexdigest()[:12]}"


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def wide(width: int, multiple: int = 16) -> int:
    return -(-width // multiple) * multiple
