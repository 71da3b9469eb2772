"""A PPGN's steps as kernel launches: their weights, buffers and grids. It needs neither Triton nor a GPU."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cuda import tiles
from graphkiln.runtime.backends.native.cuda.launch import (
    ALIGNMENT,
    BYTES,
    OUTPUT,
    PACKED,
    Launch,
    Pointer,
    Weights,
    power_of_two,
)
from graphkiln.runtime.backends.native.cuda.packing import BAND, FIELDS, HEADER, Capacity
from graphkiln.runtime.backends.native.rounding import split_tf32, to_bf16
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.tasks import steps as s

_TYPICAL_NODES = 16  # Sizes the grids of a batch. Programs loop over whatever more there is.
_NARROW_INPUT = 32  # Up to this width, the first layer costs less to repeat than to launch.
_WIDEST_PART = 64  # Of the pools. Each block's channels are padded to a multiple of it.

# The kernels' constants.


@dataclass(frozen=True)
class Input:
    """The step Pairs."""

    width: int
    channels: int
    distances: bool
    radial: int
    low: float
    density: float


@dataclass(frozen=True)
class Layer:
    inputs: int  # Beside the network's input.
    width: int  # Of one group.
    x_stride: int
    out_stride: int
    relu: bool


@dataclass(frozen=True)
class Head:
    how: str
    diagonal_scale: float
    other_scale: float
    stride: int  # The trunk's.
    channels: int  # That are pooled, padding included.
    parts: int  # A program pools one,
    lanes: int  # which is so many channels,
    rows: int  # and so many rows at a time.
    depth: int  # The tile of the head's layers.
    columns: int
    room: int  # A graph's scratch: each part's share of the first layer, and each layer's outputs.


class Program:
    """The weights, laid out once for every capacity and tile.

    Products and blocks' outputs lie side by side in one wide matrix, the trunk. So m4 finds its two inputs joined,
    and one kernel finds all that is pooled.
    """

    def __init__(self, steps: Sequence[s.Step], precision: str, tiling: tiles.Tiling) -> None:
        self.precision, self.tiling = precision, tiling
        (pairs, *self.steps), self.pools, self.head = s.split_at_pools(steps)
        assert isinstance(pairs, s.Pairs)
        self.input = Input(_wide(pairs.width), pairs.channels, pairs.distances, pairs.radial, pairs.low, pairs.density)
        self.columns: dict[s.Step, int] = {}
        self.trunk, self.weights = 0, Weights()
        self.stored: dict[s.Step, dict[str, Pointer]] = {}
        for step in self.steps:
            match step:
                case s.Twin():
                    weight = np.concatenate([_padded(layer.weight) for layer in step.layers])
                    bias = np.concatenate([_padded(_bias(layer)) for layer in step.layers])
                    self.stored[step] = self._layer([step.x], [weight], bias)
                case s.Linear():
                    weights = [_padded(layer.weight) for layer in step.layers]
                    self.stored[step] = self._layer(step.inputs, weights, _padded(sum(map(_bias, step.layers))))
                case s.Standardise():
                    self.columns[step] = self.columns[step.x]
                case s.Product():
                    pass
                case _:
                    raise BackendUnavailable(f"it has no kernel for the step {type(step).__name__}")
            if isinstance(step, s.Product | s.Linear):
                self.columns[step], self.trunk = self.trunk, self.trunk + _wide(step.width)
        pooled = self._pooled_columns()
        self.pooled_channels, self.pooled_end = len(pooled), int(pooled.argmax()) + 1
        self.stored_head = {"columns": self.weights.add(pooled), "head": self.weights.add(self._head())}

    @property
    def outputs(self) -> int:
        return self.head[-1].width

    def plan(self, capacity: Capacity) -> "Plan":
        return Plan(self, capacity)

    def _layer(self, inputs: Sequence[s.Step], weights: list[np.ndarray], bias: np.ndarray) -> dict[str, Pointer]:
        """What reads the network's input stays in fp32. A pointer that is not needed repeats the other."""
        stored = [np.hstack(split_tf32(weights.pop(0)))] if isinstance(inputs[0], s.Pairs) else []
        if weights:
            joined = np.hstack(weights)
            stored.append(to_bf16(joined) if self.precision == "bf16" else np.hstack(split_tf32(joined)))
        pointers = list(map(self.weights.add, stored))
        return {"weights": pointers[-1], "input_weights": pointers[0], "bias": self.weights.add(bias)}

    def _pooled_columns(self) -> np.ndarray:
        """Of the trunk. A negative one is padding."""
        spans = [self.columns[pool.x] + np.arange(_wide(pool.width)) for pool in self.pools[::2]]
        return np.concatenate([np.append(x, np.arange(-(-len(x) % _WIDEST_PART), 0)) for x in spans], dtype=np.int32)

    def _head(self) -> np.ndarray:
        first, *rest = self.head
        halves = (*first.layers[::2], *first.layers[1::2])
        parts = [_padded(layer.weight, _WIDEST_PART)[: first.width].T for layer in halves]
        parts.append(sum(map(_bias, first.layers)))
        parts += [part for step in rest for part in (step.layers[0].weight.T, _bias(step.layers[0]))]
        return np.concatenate([part.ravel() for part in parts], dtype=np.float32)


class Plan:
    """The launches for one capacity, and the bytes of scratch memory that they need."""

    def __init__(self, program: Program, capacity: Capacity) -> None:
        self.program, self.capacity = program, capacity
        self.few = capacity.rows <= tiles.FEW_ROWS
        self.tiles = program.tiling.few if self.few else program.tiling.many
        self.launches: list[Launch] = []
        self.scratch = 0
        alone = capacity.graphs == 1
        self.nodes = math.isqrt(capacity.rows) if alone else _TYPICAL_NODES
        self.graphs = 1 if alone else max(2, capacity.rows // self.nodes**2)
        self.trunk = self._matrix(program.trunk, program.precision)
        widest = max(_wide(step.width) for step in program.steps if isinstance(step, s.Twin))
        self.twins = [self._matrix(2 * widest, program.precision) for _ in range(2)]
        self.places = {step: self.trunk.column(column) for step, column in program.columns.items()}
        for step in program.steps:
            self._translate(step)
        if (
            self.tiles.joins.first_layers
            and isinstance(program.steps[1], s.Twin)
            and program.input.width <= _NARROW_INPUT
        ):
            self.launches[:2] = [_first_layers(*self.launches[:2])]
        self._read_out()

    def _translate(self, step: s.Step) -> None:
        width, places = _wide(step.width), self.places
        sizes: dict[str, Any]
        match step:
            case s.Twin():
                self.twins.reverse()
                places[step] = Pointer("scratch", self.twins[0].offset, self.program.precision, 2 * width)
                groups = 2 if isinstance(step.x, s.Twin) else 1
                self._linear(step, (step.x,), 2 * width // groups, groups, relu=True)
            case s.Linear():
                self._linear(step, step.inputs, width, 1, relu=step.relu)
            case s.Product():
                tile = self.tiles.product
                lanes = 32 * tile.warps * tile.vector
                chunks = -(-BAND // tile.side * -(-self.nodes // tile.side) * width // lanes)
                sizes = {"WIDTH": width, "OUT_STRIDE": self.trunk.stride, "SCALE": float(step.scale)}
                sizes |= {"TILE": tile.side, "LANES": lanes, "VECTOR": tile.vector, "UNROLL": tile.unroll}
                grid = chunks, self.graphs * -(-self.nodes // BAND), 1
                self._launch("product", {"x": places[step.x], "out": places[step]}, sizes, grid, tile.warps)
            case s.Standardise():
                rows, lanes = self._pooling_tile()
                sizes = {"WIDTH": width, "STRIDE": self.trunk.stride, "EPSILON": float(step.epsilon), "RELU": step.relu}
                sizes |= {"ROWS": rows, "LANES": lanes}
                self._launch("standardise", {"x": places[step]}, sizes, (-(-width // lanes), self.graphs, 1), 8)

    def _linear(self, step: s.Step, inputs: Sequence[s.Step], width: int, groups: int, *, relu: bool) -> None:
        out, tile = self.places[step], self.tiles.twin if isinstance(step, s.Twin) else self.tiles.linear
        matrices = [each for each in inputs if not isinstance(each, s.Pairs)]
        x, total = self.places[matrices[0]] if matrices else out, sum(_wide(each.width) for each in matrices)
        columns, depth = min(tile.columns, power_of_two(width)), min(tile.depth, power_of_two(max(16, total)))
        sizes = {
            "LAYER": Layer(total, width, x.stride, out.stride, relu),
            "INPUT": self.program.input if len(matrices) < len(inputs) else None,
            "TILE": dataclasses.replace(tile, columns=columns, depth=depth),
        }
        grid = -(-width // columns), self.capacity.rows // tile.rows, groups
        self._launch("linear", {"x": x, **self.program.stored[step], "out": out}, sizes, grid, tile.warps, tile.stages)

    def _read_out(self) -> None:
        """For a single small graph, it joins the last layer's launch."""
        program, last = self.program, self.launches[-1]
        joinable = self.graphs == 1 and last.kernel == "linear" and last.grid[0] <= HEADER - FIELDS
        joined = joinable and self.tiles.joins.read_out
        warps, (rows, lanes) = 8, self._pooling_tile()
        if joined:
            warps, lanes = last.warps, last.constants["TILE"].columns
            rows = 1024 * warps // lanes
        widths, parts = tuple(step.width for step in program.head), -(-program.pooled_end // lanes)
        columns, room = min(128, power_of_two(max(widths))), _wide(parts * widths[0] + sum(widths))
        scales = float(program.pools[0].scale), float(program.pools[1].scale)
        sizes = program.pooled_channels, parts, lanes, rows, min(128, 1024 * warps // columns), columns, room
        constants = {"WIDTHS": widths, "HEAD": Head(program.pools[0].how, *scales, self.trunk.stride, *sizes)}
        pointers = {"trunk": self.trunk, **program.stored_head}
        pointers |= {"shares": self._matrix(room, "fp32", self.capacity.graphs), "answers": OUTPUT}
        if joined:
            across, down, _ = last.grid
            grid = parts + across * (down - 1), 1, 1
            both = last.pointers | pointers, last.constants | constants
            self.launches[-1] = Launch("linear_and_read_out", *both, grid, warps, last.stages, 255)
        else:
            self._launch("read_out", pointers, constants, (parts, self.graphs, 1), warps, 1, 255)

    def _pooling_tile(self) -> tuple[int, int]:
        """Rows and channels, for 8 warps."""
        return (256, 16) if self.few else (64, 64)

    def _matrix(self, width: int, dtype: str, rows: int = 0) -> Pointer:
        size = (rows or self.capacity.rows) * width
        if size > 2**31:  # The kernels index in 32 bits.
            raise BackendUnavailable("its largest graphs are too large; export it again with a smaller --max-nodes")
        pointer = Pointer("scratch", self.scratch, dtype, width)
        self.scratch += -(-size * BYTES[dtype] // ALIGNMENT) * ALIGNMENT
        return pointer

    def _launch(self, kernel: str, pointers: dict[str, Pointer], *rest: Any) -> None:
        self.launches.append(Launch(kernel, {"packed": PACKED, **pointers}, *rest))


def _first_layers(first: Launch, second: Launch) -> Launch:
    pointers = {
        "packed": PACKED,
        "input_weights": first.pointers["input_weights"],
        "input_bias": first.pointers["bias"],
    }
    pointers |= {name: second.pointers[name] for name in ("weights", "bias", "out")}
    constants = second.constants | {"INPUT": first.constants["INPUT"]}
    return dataclasses.replace(second, kernel="first_layers", pointers=pointers, constants=constants)


def _wide(width: int) -> int:
    return -(-width // 16) * 16


def _padded(array: Any, multiple: int = 16) -> np.ndarray:
    return np.pad(np.asarray(array, np.float32), [(0, -size % multiple) for size in array.shape])


def _bias(layer: s.Layer) -> Any:
    return np.zeros(len(layer.weight), np.float32) if layer.bias is None else layer.bias
