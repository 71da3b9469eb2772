"""A graph's pool and its head. HEAD is a layers.Head."""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.kernels.chain import COUNTERS, HEADER, ITEMS, RECORDS_AT, take_turn
from graphkiln.runtime.backends.native.cuda.kernels.functions import larger
from graphkiln.runtime.backends.native.cuda.kernels.layers import linear_tile


@triton.jit
def _pool(
    x: tl.tensor, stride: tl.tensor, real: tl.tensor, n: tl.tensor, DIAGONAL: tl.constexpr, HEAD: tl.constexpr
) -> tl.tensor:
    NOTHING: tl.constexpr = float("-inf") if HEAD.how == "max" else 0.0
    ROWS: tl.constexpr = 32 if DIAGONAL else HEAD.rows
    count = n if DIAGONAL else n * n - n
    total = tl.full((ROWS, x.shape[0]), NOTHING, tl.float32)
    start = 0
    while start < count:
        k = start + tl.arange(0, ROWS)[:, None]
        row = k * (n + 1) if DIAGONAL else k + k // n + 1
        y = tl.load(x[None, :] + row * stride, (k < count) & real[None, :], 0.0, cache_modifier=".cg")
        y = tl.where(k < count, y.to(tl.float32), NOTHING)
        total = larger(total, y) if HEAD.how == "max" else total + y
        start += ROWS
    if HEAD.how == "max":  # A reduction by the maximum drops a NaN, so the sum brings it back.
        pooled = tl.max(total, 0) + tl.sum(tl.where(total == total, 0.0, total), 0)
    elif HEAD.how == "mean":
        pooled = tl.sum(total, 0) / count
    else:
        pooled = tl.sum(total, 0)
    return tl.where(count > 0, pooled, 0.0)


@triton.jit
def _head_layer(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, RELU: tl.constexpr, HEAD: tl.constexpr,
) -> None:  # fmt: skip
    """One layer of the head, on a row that other programs or threads wrote. With no x, it sums `weights`' rows."""
    for offset in range(0, WIDTH, HEAD.columns):
        c = offset + tl.arange(0, HEAD.columns)
        total = tl.full((HEAD.depth, HEAD.columns), 0.0, tl.float32)
        for start in range(0, INPUTS, HEAD.depth):
            k = start + tl.arange(0, HEAD.depth)[:, None]
            real = (k < INPUTS) & (c < WIDTH)[None, :]
            y = tl.load(weights + k * WIDTH + c[None, :], real, 0.0, cache_modifier=".cg")
            total += y if x is None else y * tl.load(x + k, k < INPUTS, 0.0, cache_modifier=".cg")
        result = tl.sum(total, 0) + tl.load(bias + c, c < WIDTH, 0.0)
        tl.store(out + c, larger(result, 0.0) if RELU else result, c < WIDTH)
    tl.debug_barrier()


@triton.jit
def _is_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether this is the last of the `programs` to get here. If so, it sees all that the others have stored."""
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1


@triton.jit
def _read_part(
    record: tl.tensor, blocks: tl.tuple, weights: tl.tensor, shares: tl.tensor, answer: tl.tensor,
    part: tl.tensor, WIDTHS: tl.constexpr, HEAD: tl.constexpr,
) -> None:  # fmt: skip
    """Pools some of the blocks' channels for a graph, and stores their share of the head's first layer.

    The last part to finish sums the shares in a fixed order, so that no bit depends on which one it is, and runs the
    other layers. The head's `weights` are each layer's (inputs, outputs) and then its bias.
    """
    n, first = tl.load(record + HEAD.nodes), tl.load(record + HEAD.first)
    c = part * HEAD.lanes + tl.arange(0, HEAD.lanes)
    x, stride, start, width = blocks[0], HEAD.strides[0], 0, HEAD.widths[0]
    for k in tl.static_range(1, len(HEAD.starts)):
        if part * HEAD.lanes >= HEAD.starts[k]:
            x, stride, start, width = blocks[k], HEAD.strides[k], HEAD.starts[k], HEAD.widths[k]
    x, real = x + first * stride + (c - start), c - start < width
    on, off = _pool(x, stride, real, n, True, HEAD), _pool(x, stride, real, n, False, HEAD)
    for offset in range(0, WIDTHS[0], HEAD.columns):
        h = offset + tl.arange(0, HEAD.columns)
        at, inside = weights + c[:, None] * WIDTHS[0] + h[None, :], (h < WIDTHS[0])[None, :]
        share = on[:, None] * tl.load(at, inside, 0.0)
        share += off[:, None] * tl.load(at + HEAD.channels * WIDTHS[0], inside, 0.0)
        tl.store(shares + part * WIDTHS[0] + h, tl.sum(share, 0), h < WIDTHS[0])
    if _is_last(record, HEAD.parts):
        LAST: tl.constexpr = len(WIDTHS) - 1
        layer, hidden = weights + 2 * HEAD.channels * WIDTHS[0], shares + HEAD.parts * WIDTHS[0]
        _head_layer(None, shares, layer, hidden if LAST else answer, HEAD.parts, WIDTHS[0], LAST > 0, HEAD)
        for k in tl.static_range(1, LAST + 1):
            layer += WIDTHS[k - 1]
            bias, result = layer + WIDTHS[k - 1] * WIDTHS[k], hidden + WIDTHS[k - 1]
            _head_layer(hidden, layer, bias, result if k < LAST else answer, WIDTHS[k - 1], WIDTHS[k], k < LAST, HEAD)
            layer, hidden = bias, result


@triton.jit
def read_out(
    packed: tl.tensor, head: tl.tensor, shares: tl.tensor, answers: tl.tensor, blocks: tl.tuple,
    WIDTHS: tl.constexpr, HEAD: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    graph, graphs, records = tl.program_id(1), tl.load(packed + ITEMS), packed + tl.load(packed + RECORDS_AT)
    take_turn(ARCH)
    while graph < graphs:
        own, answer = shares + graph * HEAD.room, answers + graph * WIDTHS[len(WIDTHS) - 1]
        _read_part(records + HEAD.record * graph, blocks, head, own, answer, tl.program_id(0), WIDTHS, HEAD)
        graph += tl.num_programs(1)


@triton.jit
def linear_and_read_out(
    packed: tl.tensor, x: tl.tensor, weights: tl.tensor, input_weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    head: tl.tensor, shares: tl.tensor, answers: tl.tensor, blocks: tl.tuple, sources: tl.tuple,
    LAYER: tl.constexpr, INPUT: tl.constexpr, ADDEND: tl.constexpr, TILE: tl.constexpr, WIDTHS: tl.constexpr,
    HEAD: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """The last layer of a single graph, and `read_out`. A part of the pools is as wide as a tile of the layer.

    The first programs pool the earlier blocks meanwhile. The others take a tile each, and the last tile of each
    column to finish pools that column.
    """
    ACROSS: tl.constexpr = (LAYER.width + TILE.columns - 1) // TILE.columns
    part, rows, at = tl.program_id(0), tl.load(packed + HEADER + LAYER.slot), (packed, sources)
    record = packed + tl.load(packed + RECORDS_AT)
    tile = part - (HEAD.parts - ACROSS)
    across, down, tiles = tile % ACROSS, tile // ACROSS, (rows + TILE.rows - 1) // TILE.rows
    if (tile >= 0) & (down < tiles):
        linear_tile(at, x, weights, input_weights, bias, out, across, down, 0, LAYER, INPUT, ADDEND, TILE, ARCH)
        part, pools = HEAD.parts - ACROSS + across, _is_last(packed + COUNTERS + across, tiles)
    else:
        pools = (tile < 0) & (rows > 0)
        if pools:
            take_turn(ARCH)
    if pools:
        _read_part(record, blocks, head, shares, answers, part, WIDTHS, HEAD)
