"""The launches that have weights laid out for them: linear layers, and a graph's pool with its head.

A PPGN block of depth 2 takes four launches: the first layers of m1 and m2, their second layers, the product, and m4.
With few rows, two launches can be saved. The first two layers share one if the input is narrow. For a single graph,
the last layer shares one with the pool and the head.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cuda.launch import OUTPUT, power_of_two, wide
from graphkiln.runtime.backends.native.cuda.packing import FIELDS, HEADER
from graphkiln.runtime.backends.native.cuda.reads import Read
from graphkiln.runtime.backends.native.rounding import split_tf32, to_bf16
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program

_NARROW_INPUT = 32  # Up to this width, the first layer costs less to repeat than to launch.
_WIDEST_PART = 64  # The most channels in one part of the pool. Each block is padded to a multiple of this.

# The kernels' constants.


@dataclass(frozen=True)
class Layer:
    inputs: int  # The inputs of one group, not counting the network's input.
    width: int  # The outputs of one group.
    x_stride: int
    out_stride: int
    relu: bool
    slot: int
    input_channels: int
    addend_channels: int


@dataclass(frozen=True)
class Head:
    how: str
    record: int  # The words in one graph's record.
    nodes: int  # Where a record has the number of nodes.
    first: int  # Where a record has the graph's first pair.
    starts: list[int]  # Each block's first channel among all blocks' channels.
    widths: list[int]
    strides: list[int]
    channels: int  # All pooled channels, padding included.
    parts: int  # The channels are cut into parts, and a program pools one part.
    lanes: int  # The channels in one part.
    rows: int  # The rows that are pooled at a time.
    depth: int  # The tile of the head's layers.
    columns: int
    room: int  # A graph's scratch: each part's share of the first layer, and each layer's outputs.


def add(plan: Any, op: o.Linear) -> None:
    """Add a layer's launch. A layer on the network's input is put off, since the next launch may include it."""
    if _is_first(plan, op) and not op.addends and plan.program.uses[op] == 1:
        plan.pending[op] = partial(_launch, plan, op)
    else:
        _launch(plan, op)


def _is_first(plan: Any, op: o.Linear) -> bool:
    """Whether the layer reads only the network's input and stays in fp32. Its kernel then works out that input."""
    if op.bulk or op.groups > 1:
        return False
    parts = op.x.xs if isinstance(op.x, o.Join) else [op.x]
    return all(x not in plan.pending and plan.reads[x].is_of_the_input for x in parts)


def _launch(plan: Any, op: o.Linear) -> None:
    def waiting(x: o.Op) -> bool:
        return isinstance(x, o.Linear) and x in plan.pending

    groups = op.groups if op.width % (16 * op.groups) == op.x.width % (16 * op.groups) == 0 else 1
    width, addends, first = wide(op.width) // groups, list(op.addends), op if _is_first(plan, op) else None
    through = not first and not addends and waiting(op.x) and plan.tiles.joins.first_layers
    if through := through and isinstance(op.x, o.Linear) and op.x.relu and op.x.x.width <= _NARROW_INPUT:
        first = op.x
    elif not first:
        first = next(
            (x for x in addends if waiting(x) and isinstance(x, o.Linear) and not x.relu and x.axes == op.axes), None
        )
        addends = [x for x in addends if x is not first]
    pointers, bias = {}, op.bias + (first.bias if first and first is not op and not through else 0)
    if first:
        plan.pending.pop(first, None)
        pointers["input_weights"] = plan.weights.once((first, "first"), lambda: _halves(_padded(first.weight)))
    x, parts = (None, [op.x][: int(through)]) if first is op or through else plan.side_by_side(op.x)
    if parts:
        pointers["weights"] = plan.weights.once((op, "weights"), lambda: _laid_out(op, parts, groups, plan.precision))
    terms = [_flat(plan, op, each) for each in addends]
    source, out = plan.read(first.x) if first else None, plan.result(op)
    pointers = {"x": x or out} | {
        name: pointers.get(name) or next(iter(pointers.values())) for name in ("weights", "input_weights")
    }
    pointers |= {"bias": plan.weights.once((op, "bias"), lambda: _padded(bias)), "out": out}

    tile = plan.tiles.joined if (op.relu and op.width > op.x.width) or groups > 1 else plan.tiles.linear
    inputs = sum(wide(part.width) for part in parts) // groups
    columns, depth = min(tile.columns, power_of_two(width)), min(tile.depth, power_of_two(max(16, inputs)))
    slot, channels = plan.packing.slot(op.axes), first.x.width if first else 0
    constants = {
        "LAYER": Layer(inputs, width, (x or out).stride, out.stride, op.relu, slot, channels, op.width if terms else 0),
        "INPUT": source,
        "ADDEND": reduce(lambda a, b: Read("binary", a, b, how="add"), terms) if terms else None,
        "TILE": replace(tile, columns=columns, depth=depth),
    }
    if through and first:
        del constants["ADDEND"]
        pointers["x"] = plan.weights.once((first, "bias"), lambda: _padded(first.bias))
        pointers = {"input_bias" if name == "x" else name: pointer for name, pointer in pointers.items()}
    grid = -(-width // columns), plan.memory.rows(op.axes) // tile.rows, groups
    plan.launch("first_layers" if through else "linear", pointers, constants, grid, tile.warps, tile.stages)


def _flat(plan: Any, op: o.Op, addend: o.Op) -> Any:
    if (read := plan.on_rows_of(op, addend)).is_flat:
        return read
    plan.fill(op, read, out := plan.memory.matrix(op.axes, wide(op.width), "fp32"))
    return Read("stored", source=out, slot=plan.packing.slot(op.axes), width=wide(op.width))


def _laid_out(op: o.Linear, parts: Sequence[o.Op], groups: int, precision: str) -> np.ndarray:
    ends = np.cumsum([part.width for part in parts[:-1]], dtype=int)
    weight = op.weight if groups > 1 else np.hstack(list(map(_padded, np.hsplit(op.whole_weight, ends))))
    return to_bf16(weight) if op.bulk and precision == "bf16" else _halves(weight)


def _halves(weight: np.ndarray) -> np.ndarray:
    return np.hstack(split_tf32(weight))


def _padded(array: np.ndarray, multiple: int = 16) -> np.ndarray:
    return np.pad(np.asarray(array, np.float32), [(0, -size % multiple) for size in array.shape])


def head_of(program: Program) -> list[Any]:
    """The program's last operators, if they join the blocks, pool on and off the diagonal, and run an MLP."""
    head, op = list[o.Op](), program.output
    while (
        isinstance(op, o.Linear) and not (op.axes or op.addends or op.by) and op.groups == 1 and op.relu == bool(head)
    ):
        head, op = [op, *head], op.x
    if not (head and isinstance(op, o.Reduce) and isinstance(op.counts, o.Diagonal) and op.width == 2 * op.x.width):
        return []
    joined = [op.x] if isinstance(op.x, o.Join) and program.uses[op.x] == 1 else []
    return [*joined, op, *head]


def read_out(plan: Any, head: list[Any]) -> None:
    """Add the launch of the pool and the head. For a single small graph, they join the last layer's launch."""
    pool, *mlp = head[isinstance(head[0], o.Join) :]
    pooled = head[0].xs if isinstance(head[0], o.Join) else [pool.x]
    blocks = [plan.stored(x) for x in pooled]
    for k in (k for k, block in enumerate(blocks) if block.dtype != blocks[-1].dtype):
        blocks[k] = plan.memory.matrix(pool.x.axes, wide(pooled[k].width), blocks[-1].dtype)
        plan.fill(pooled[k], plan.read(pooled[k]), blocks[k])
    *starts, channels = np.cumsum([0, *(wide(x.width, _WIDEST_PART) for x in pooled)]).tolist()

    last, warps, (rows, lanes) = plan.launches[-1], 8, plan.pooling_tile
    joined = plan.items == 1 and plan.tiles.joins.read_out and last.kernel == "linear" and last.grid[2] == 1
    joined = joined and last.pointers["out"] == blocks[-1]
    joined = joined and last.constants["LAYER"].width == wide(pooled[-1].width) and last.grid[0] <= HEADER - FIELDS
    if joined := joined and all(block.matrix != blocks[-1].matrix for block in blocks[:-1]):
        warps, lanes = last.warps, last.constants["TILE"].columns
        rows = 1024 * warps // lanes
    widths, parts = tuple(layer.width for layer in mlp), -(-(starts[-1] + wide(pooled[-1].width)) // lanes)
    columns, room = min(128, power_of_two(max(widths))), wide(parts * widths[0] + sum(widths))
    places = 1 + 2 * plan.packing.slot(pool.x.axes[:1]), 2 + 2 * plan.packing.slot(pool.x.axes)
    each = starts, [wide(x.width) for x in pooled], [block.stride for block in blocks]
    sizes = channels, parts, lanes, rows, min(128, 1024 * warps // columns), columns, room
    constants = {"WIDTHS": widths, "HEAD": Head(pool.how, 1 + 2 * len(plan.packing.slots), *places, *each, *sizes)}
    pointers: dict[str, Any] = {"head": plan.weights.once(pool, partial(_head_weights, mlp, pooled))}
    pointers |= {"shares": plan.memory.matrix((), room, "fp32"), "answers": OUTPUT, "blocks": tuple(blocks)}
    if joined:
        grid = parts + last.grid[0] * (last.grid[1] - 1), 1, 1
        both: dict[str, Any] = {"pointers": last.pointers | pointers, "constants": last.constants | constants}
        plan.launches[-1] = replace(last, kernel="linear_and_read_out", grid=grid, registers=255, **both)
    else:
        plan.launch("read_out", pointers, constants, (parts, plan.items, 1), warps, 1, 255)


def _head_weights(mlp: Sequence[o.Linear], pooled: Sequence[o.Op]) -> np.ndarray:
    """Each layer as (inputs, outputs), and then its bias."""
    first, *rest = mlp
    halves = np.hsplit(first.weight, np.cumsum([x.width for x in (*pooled, *pooled)])[:-1])
    parts = [*(_padded(half, _WIDEST_PART)[: first.width].T for half in halves), first.bias]
    parts += [part for layer in rest for part in (layer.weight.T, layer.bias)]
    return np.concatenate(parts, axis=None, dtype=np.float32)
