"""The matrices between launches. Memory is used again once nothing reads it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from graphkiln.runtime.backends.native.cuda.launch import ALIGNMENT, BYTES, Launch, Pointer
from graphkiln.runtime.backends.native.cuda.packing import LEAST_ROWS, Capacity
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.program.types import Axes

_MOST_ROWS = 1 << 21  # A grid has at most 65,535 tiles of them.


class Scratch:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity, self.sizes = capacity, list[int]()

    def rows(self, axes: Axes) -> int:
        return self.capacity.rows if axes else max(LEAST_ROWS, self.capacity.items)

    def matrix(self, axes: Axes, width: int, dtype: str) -> Pointer:
        if self.rows(axes) > _MOST_ROWS or (size := self.rows(axes) * width) > 2**31:  # The kernels index in 32 bits.
            raise BackendUnavailable("its largest items are too large; export it again with a smaller --max-nodes")
        self.sizes.append(-(-size * BYTES[dtype] // ALIGNMENT) * ALIGNMENT)
        return Pointer("scratch", 0, dtype, width, len(self.sizes) - 1)

    def laid_out(self, launches: Sequence[Launch]) -> tuple[list[Launch], int]:
        """Give each matrix its place. Returns the updated launches, and the bytes of scratch that they need."""
        used = [[x.matrix for x in launch.arguments if x.space == "scratch"] for launch in launches]
        last = {matrix: k for k, own in enumerate(used) for matrix in own}
        starts, free, end = dict[int, int](), defaultdict[int, list[int]](list), 0
        for k, own in enumerate(used):
            for matrix in own:
                if matrix not in starts:
                    size = self.sizes[matrix]
                    starts[matrix] = free[size].pop() if free[size] else (end := end + size) - size
            for matrix in {matrix for matrix in own if last[matrix] == k}:
                free[self.sizes[matrix]].append(starts[matrix])

        def placed(x: Pointer) -> Pointer:
            return replace(x, offset=x.offset + starts[x.matrix]) if x.space == "scratch" else x

        return [launch.moved(placed) for launch in launches], end
