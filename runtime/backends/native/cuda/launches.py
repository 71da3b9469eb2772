"""A list of steps as kernel launches: their weights, buffers, tiles and grids. It needs neither Triton nor a GPU."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.backends.native.cuda.packing import BAND, Capacity
from graphkiln.runtime.backends.native.rounding import to_bf16
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.tasks import steps as s

Space = Literal["packed", "weights", "scratch", "output"]
_BYTES = {"fp32": 4, "bf16": 2, "i32": 4}
_ALIGNMENT = 256
_FEW_ROWS = 2048  # Up to here a launch's time is its latency, so small tiles spread it over the whole GPU.
_TYPICAL_NODES = 16  # Sizes the grids of a batch. Programs loop over whatever more there is.


@dataclass(frozen=True)
class Tiles:
    linear: tuple[int, int, int, int, int, int | None]  # Rows, columns, depth; warps, stages, registers.
    product: tuple[int, int, int, int]  # Pairs a side, channels a thread, unrolling; warps.
    pooling: tuple[int, int, int]  # Rows, channels; warps.


# By precision, and whether there are many rows. All fit the 99 KB of shared memory that every GPU since sm 80 has.
TILES = {
    ("fp32", False): Tiles((32, 32, 64, 4, 3, None), (2, 2, 8, 4), (256, 16, 8)),
    ("bf16", False): Tiles((64, 32, 128, 4, 4, None), (2, 2, 8, 4), (256, 16, 8)),
    ("fp32", True): Tiles((128, 64, 32, 8, 2, None), (4, 4, 2, 4), (64, 64, 8)),
    ("bf16", True): Tiles((128, 128, 64, 8, 3, None), (4, 4, 2, 4), (64, 64, 8)),
}


@dataclass(frozen=True)
class Pointer:
    space: Space
    offset: int  # In bytes.
    dtype: str
    stride: int = 0  # From one row to the next, in elements.

    def column(self, k: int) -> "Pointer":
        return Pointer(self.space, self.offset + k * _BYTES[self.dtype], self.dtype, self.stride)


@dataclass(frozen=True)
class Launch:
    kernel: str
    pointers: dict[str, Pointer]  # In the order of the kernel's parameters.
    constants: dict[str, Any]
    grid: tuple[int, int, int]
    warps: int
    stages: int = 1
    registers: int | None = None  # The most for a thread. Left to itself, ptxas may spill to fit in more blocks.

    @property
    def binary(self) -> str:
        """The name of its machine code, which launches that differ only in grids and addresses share."""
        compiled = (
            [pointer.dtype for pointer in self.pointers.values()],
            self.constants,
            self.warps,
            self.stages,
            self.registers,
        )
        return f"{self.kernel}-{hashlib.sha256(repr(compiled).encode()).hexdigest()[:12]}"


class Program:
    """The weights, laid out once for every capacity.

    Products and blocks' outputs lie side by side in one wide matrix, the trunk. So m4 finds its two inputs joined,
    and one kernel finds all that is pooled.
    """

    def __init__(self, steps: Sequence[s.Step], precision: str) -> None:
        self.precision = precision
        self.steps, self.pools, self.head = s.split_at_pools(steps)
        self.columns: dict[s.Step, int] = {}
        self.trunk = 0
        self.weights = bytearray()
        self.stored: dict[s.Step | None, dict[str, Pointer]] = {None: {}}
        for step in self.steps:
            match step:
                case s.Twin():
                    weight = np.concatenate([_padded(layer.weight) for layer in step.layers])
                    bias = np.concatenate([_padded(_bias(layer)) for layer in step.layers])
                    self.stored[step] = {"weights": self._store(weight, step.layers[0].bulk), "bias": self._store(bias)}
                case s.Linear():
                    weights = [_padded(layer.weight) for layer in step.layers]
                    own = {} if step.layers[0].bulk else {"side_weights": self._store(weights.pop(0))}
                    own["weights"] = self._store(np.hstack(weights), True)
                    self.stored[step] = own | {"bias": self._store(_padded(sum(map(_bias, step.layers))))}
                case s.Standardise():
                    self.columns[step] = self.columns[step.x]
            if isinstance(step, s.Product | s.Linear):
                self.columns[step], self.trunk = self.trunk, self.trunk + _wide(step.width)
        self.stored[None] = {"columns": self._store(self._pooled_columns()), "weights": self._store(self._head())}

    @property
    def outputs(self) -> int:
        return self.head[-1].width

    def plan(self, capacity: Capacity) -> "Plan":
        return Plan(self, capacity)

    def _pooled_columns(self) -> np.ndarray:
        spans = [self.columns[pool.x] + np.arange(_wide(pool.width)) for pool in self.pools[::2]]
        return np.concatenate(spans, dtype=np.int32)

    def _head(self) -> np.ndarray:
        first, *rest = self.head
        parts = [_padded(layer.weight)[: first.width].T for half in (0, 1) for layer in first.layers[half::2]]
        parts.append(sum(map(_bias, first.layers)))
        parts += [part for step in rest for part in (step.layers[0].weight.T, _bias(step.layers[0]))]
        return np.concatenate([part.ravel() for part in parts], dtype=np.float32)

    def _store(self, array: np.ndarray, bulk: bool = False) -> Pointer:
        dtype = "i32" if array.dtype == np.int32 else self.precision if bulk else "fp32"
        pointer = Pointer("weights", len(self.weights), dtype)
        data = (to_bf16(array) if dtype == "bf16" else array).tobytes()
        self.weights += data + bytes(-len(data) % _ALIGNMENT)
        return pointer


class Plan:
    """The launches for one capacity, and the bytes of scratch memory that they need."""

    def __init__(self, program: Program, capacity: Capacity) -> None:
        self.program, self.capacity = program, capacity
        self.tiles = TILES[program.precision, capacity.rows > _FEW_ROWS]
        self.launches: list[Launch] = []
        self.scratch = 0
        alone = capacity.graphs == 1
        self.nodes = math.isqrt(capacity.rows) if alone else _TYPICAL_NODES
        self.graphs = 1 if alone else max(2, capacity.rows // self.nodes**2)
        self.bands = self.graphs * -(-self.nodes // BAND)
        self.counters = self._matrix(1, "i32")
        self.trunk = self._matrix(program.trunk, program.precision)
        widest = max(_wide(step.width) for step in program.steps if isinstance(step, s.Twin))
        self.twins = [self._matrix(2 * widest, program.precision) for _ in range(2)]
        self.places = {step: self.trunk.column(column) for step, column in program.columns.items()}
        for step in program.steps:
            self._translate(step)
        self._read_out()

    def _translate(self, step: s.Step) -> None:
        width, places = _wide(step.width), self.places
        sizes: dict[str, Any]
        match step:
            case s.Pairs():
                places[step] = self._matrix(width, "fp32")
                sizes = {"CHANNELS": step.channels, "DISTANCES": int(step.distances), "RADIAL": step.radial}
                sizes |= {"LOW": step.low, "DENSITY": step.density, "WIDTH": width, "ROWS": 128}
                self._launch("expand", {"out": places[step], "counters": self.counters}, sizes, (self.bands, 1, 1), 4)
            case s.Twin():
                self.twins.reverse()
                places[step] = Pointer("scratch", self.twins[0].offset, self.program.precision, 2 * width)
                groups = 2 if isinstance(step.x, s.Twin) else 1
                self._linear(step, (step.x,), None, 2 * width // groups, groups, relu=True)
            case s.Linear():
                side = None if step.layers[0].bulk else step.inputs[0]
                self._linear(step, step.inputs[side is not None :], side, width, 1, relu=step.relu)
            case s.Product():
                tile, vector, unroll, warps = self.tiles.product
                lanes = 32 * warps * vector
                chunks = -(-BAND // tile * -(-self.nodes // tile) * width // lanes)
                sizes = {"WIDTH": width, "OUT_STRIDE": self.trunk.stride, "SCALE": float(step.scale)}
                sizes |= {"TILE": tile, "LANES": lanes, "VECTOR": vector, "UNROLL": unroll}
                self._launch(
                    "product", {"x": places[step.x], "out": places[step]}, sizes, (chunks, self.bands, 1), warps
                )
            case s.Standardise():
                rows, lanes, warps = self.tiles.pooling
                sizes = {"WIDTH": width, "STRIDE": self.trunk.stride, "EPSILON": float(step.epsilon), "RELU": step.relu}
                sizes |= {"ROWS": rows, "LANES": lanes}
                self._launch("standardise", {"x": places[step]}, sizes, (-(-width // lanes), self.graphs, 1), warps)
            case _:
                raise BackendUnavailable(f"it has no kernel for the step {type(step).__name__}")

    def _linear(
        self, step: s.Step, inputs: Sequence[s.Step], side: s.Step | None, width: int, groups: int, *, relu: bool
    ) -> None:
        stored, x, out = self.program.stored[step], self.places[inputs[0]], self.places[step]
        total = sum(_wide(each.width) for each in inputs)
        rows, columns, depth, *threads = self.tiles.linear
        depth = min(depth, _power(total), 32 if x.dtype != self.program.precision else depth)
        columns = min(columns, _power(width))
        pointers = {"x": x, "weights": stored["weights"], "side": self.places[side or inputs[0]]}
        pointers |= {"side_weights": stored.get("side_weights", stored["weights"]), "bias": stored["bias"], "out": out}
        sizes = {"X_STRIDE": x.stride, "INPUTS": total, "SIDE": _wide(side.width) if side else 0}
        sizes |= {"OUT_STRIDE": out.stride, "WIDTH": width, "RELU": relu}
        sizes |= {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}
        grid = -(-width // columns), self.capacity.rows // rows, groups
        self._launch("linear", pointers, sizes, grid, *threads)

    def _read_out(self) -> None:
        pools, widths = self.program.pools, tuple(step.width for step in self.program.head)
        rows, lanes, warps = self.tiles.pooling
        channels = sum(_wide(pool.width) for pool in pools[::2])
        parts, columns = -(-channels // lanes), min(128, _power(max(widths)))
        room = _wide(parts * widths[0] + sum(widths))
        pointers = {"x": self.trunk, **self.program.stored[None]}
        pointers |= {"scratch": self._matrix(room, "fp32", self.capacity.graphs), "counters": self.counters}
        sizes: dict[str, Any] = {
            "STRIDE": self.trunk.stride,
            "CHANNELS": channels,
            "HOW": pools[0].how,
            "WIDTHS": widths,
        }
        sizes |= {"SCALES": (float(pools[0].scale), float(pools[1].scale)), "ROOM": room, "ROWS": rows, "LANES": lanes}
        sizes |= {"TILE": (min(128, 8192 // columns), columns)}
        self._launch(
            "read_out",
            pointers | {"out": Pointer("output", 0, "fp32")},
            sizes,
            (parts, self.graphs, 1),
            warps,
            1,
            min(255, 2048 // warps),
        )

    def _matrix(self, width: int, dtype: str, rows: int = 0) -> Pointer:
        size = (rows or self.capacity.rows) * width
        if size > 2**31:  # The kernels index in 32 bits.
            raise BackendUnavailable("its largest graphs are too large; export it again with a smaller --max-nodes")
        pointer = Pointer("scratch", self.scratch, dtype, width)
        self.scratch += -(-size * _BYTES[dtype] // _ALIGNMENT) * _ALIGNMENT
        return pointer

    def _launch(self, kernel: str, pointers: dict[str, Pointer], *rest: Any) -> None:
        self.launches.append(Launch(kernel, {"packed": Pointer("packed", 0, "i32"), **pointers}, *rest))


def _wide(width: int) -> int:
    return -(-width // 16) * 16


def _power(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _padded(array: Any) -> np.ndarray:
    return np.pad(np.asarray(array, np.float32), [(0, -size % 16) for size in array.shape])


def _bias(layer: s.Layer) -> Any:
    return np.zeros(len(layer.weight), np.float32) if layer.bias is None else layer.bias
