"""One launch of a kernel, and the memory that its pointers lie in. It needs neither Triton nor a GPU."""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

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

    def column(self, k: int) -> "Pointer":
        return Pointer(self.space, self.offset + k * BYTES[self.dtype], self.dtype, self.stride)


PACKED, OUTPUT = Pointer("packed", 0, "i32"), Pointer("output", 0, "fp32")


class Weights(bytearray):
    def add(self, array: np.ndarray) -> Pointer:
        pointer = Pointer("weights", len(self), _TYPES[array.dtype.name])
        self.extend(array.tobytes() + bytes(-array.nbytes % ALIGNMENT))
        return pointer


@dataclass(frozen=True)
class Launch:
    kernel: str
    pointers: dict[str, Pointer]  # In the order of the kernel's parameters.
    constants: dict[str, Any]
    grid: tuple[int, int, int]
    warps: int
    stages: int = 1
    registers: int | None = None  # The most for a thread. Left to itself, ptxas may spill to fit in more blocks.
    numbers: tuple[float, ...] = ()  # The parameter of that name, which follows the pointers.

    @property
    def binary(self) -> str:
        """The name of its machine code, which launches that differ only in grids, addresses and numbers share."""
        types = [pointer.dtype for pointer in self.pointers.values()]
        compiled = types, len(self.numbers), self.constants, self.warps, self.stages, self.registers
        return f"{self.kernel}-{hashlib.sha256(repr(compiled).encode()).hexdigest()[:12]}"


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
