"""The kernels. Graphs are packed with no padding: a matrix has a row for each pair of each graph, in turn.

A matrix's width is a multiple of 16, and its spare columns hold zeros. It has rows for a whole tile past the last
pair; those hold anything, and no real row ever reads them. `packed` is the input that packing.py describes. The grids
are fixed when a CUDA graph is captured, so each program reads from there how much work there is.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphkiln.runtime.backends.native.cuda import packing
from graphkiln.runtime.backends.native.cuda.decoder_kernel import decode  # noqa: F401  (kernels are found here)

BAND, RECORD = tl.constexpr(packing.BAND), tl.constexpr(packing.RECORD)


@triton.jit
def _take_turn(CHAINED: tl.constexpr) -> None:
    """From sm 90 on, a kernel starts while the one before it runs, and waits here for that one's results."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def expand(
    packed: tl.tensor, out: tl.tensor, counters: tl.tensor,
    CHANNELS: tl.constexpr, DISTANCES: tl.constexpr, RADIAL: tl.constexpr, LOW: tl.constexpr, DENSITY: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The step Pairs. It also clears `read_out`'s counters, of which there is one for each band."""
    _take_turn(CHAINED)
    reals = packed.to(tl.pointer_type(tl.float32))
    band, bands = tl.program_id(0), tl.load(packed + 2)
    while band < bands:
        record = packed + RECORD * (1 + band)
        n, first, i, data = tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
        tl.store(counters + band, 0)
        start, end = i * n, tl.minimum(i + BAND, n) * n
        while start < end:
            pair = start + tl.arange(0, ROWS)[:, None]
            row = reals + data + (1 + DISTANCES) * n * n + tl.load(packed + data + pair, pair < end, 0) * CHANNELS
            for offset in range(0, WIDTH, 16):
                c = offset + tl.arange(0, 16)[None, :]
                x = tl.load(row + c, c < CHANNELS, 0.0)
                if DISTANCES:
                    distance = tl.load(reals + data + n * n + pair, pair < end, 0.0)
                    away = (tl.log(distance + 1e-3) - LOW) * DENSITY - (c - CHANNELS - 1)
                    x = tl.where((c > CHANNELS) & (c <= CHANNELS + RADIAL), tl.exp(-tl.minimum(away * away, 30.0)), x)
                    x = tl.where(c == CHANNELS, distance, x)
                tl.store(out + (first + pair) * WIDTH + c, x, pair < end)
            start += ROWS
        band += tl.num_programs(0)


@triton.jit
def _multiply(
    total: tl.tensor, x: tl.tensor, weights: tl.tensor, real: tl.tensor,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x points at a tile's rows, and `weights` at its columns. In fp32, three TF32 products keep all of the bits."""
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(x[:, None] + k[None, :], k[None, :] < INPUTS, 0.0)
        right = tl.load(weights[None, :] + k[:, None], (k[:, None] < INPUTS) & real[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
    return total


@triton.jit
def linear(
    packed: tl.tensor, x: tl.tensor, weights: tl.tensor, side: tl.tensor, side_weights: tl.tensor, bias: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr, INPUTS: tl.constexpr, SIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Layers side by side, one for each step along the grid's third axis. `side` is a second input, in fp32."""
    first, group, rows = tl.program_id(1) * ROWS, tl.program_id(2), tl.load(packed + 1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    real = column < WIDTH
    column += group * WIDTH
    shift = tl.load(bias + column, real, 0.0)
    _take_turn(CHAINED)
    if first < rows:
        row = first + tl.arange(0, ROWS)
        y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        if SIDE:
            y = _multiply(y, side + row * SIDE, side_weights + column * SIDE, real, SIDE, 16)
        y = _multiply(y, x + row * X_STRIDE + group * INPUTS, weights + column * INPUTS, real, INPUTS, DEPTH)
        y += shift[None, :]
        if RELU:
            y = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
        tl.store(out + row[:, None] * OUT_STRIDE + column[None, :], y.to(out.dtype.element_ty), real[None, :])


@triton.jit
def product(
    packed: tl.tensor, x: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, OUT_STRIDE: tl.constexpr, SCALE: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, UNROLL: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A lane is one channel of one tile of pairs. Lanes run over a band's tiles and channels at once, so none idles."""
    band, bands = tl.program_id(1), tl.load(packed + 2)
    _take_turn(CHAINED)
    while band < bands:
        record = packed + RECORD * (1 + band)
        n, first, top = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        start, end = tl.program_id(0) * LANES, (BAND // TILE) * ((n + TILE - 1) // TILE) * WIDTH
        while start < end:
            lane = (tl.multiple_of(start, LANES) + tl.arange(0, LANES))[None, None, :]
            tile = lane // WIDTH
            c = tl.max_contiguous(lane % WIDTH, (1, 1, VECTOR))  # So that a thread holds a whole tile.
            i = top + tile % (BAND // TILE) * TILE + tl.arange(0, TILE)[:, None, None]
            j = tile // (BAND // TILE) * TILE + tl.arange(0, TILE)[None, :, None]
            left = x + (first + tl.where(i < n, i, 0) * n) * (2 * WIDTH) + c
            right = x + (first + tl.where(j < n, j, 0)) * (2 * WIDTH) + WIDTH + c
            total = tl.full((TILE, TILE, LANES), 0.0, tl.float32)
            k = 0
            while k < n:
                for ahead in tl.static_range(UNROLL):
                    a = tl.load(left + (k + ahead) * (2 * WIDTH), k + ahead < n, 0.0)
                    b = tl.load(right + (k + ahead) * n * (2 * WIDTH), k + ahead < n, 0.0)
                    total += a.to(tl.float32) * b.to(tl.float32)
                k += UNROLL
            total = (total * SCALE).to(out.dtype.element_ty)
            tl.store(out + (first + i * n + j) * OUT_STRIDE + c, total, (i < n) & (j < n))
            start += tl.num_programs(0) * LANES
        band += tl.num_programs(1)


@triton.jit
def _moment(
    x: tl.tensor, real: tl.tensor, rows: tl.tensor, centre: tl.tensor,
    STRIDE: tl.constexpr, POWER: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.full((ROWS, x.shape[0]), 0.0, tl.float32)
    start = 0
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        away = tl.load(x[None, :] + row * STRIDE, (row < rows) & real[None, :], 0.0).to(tl.float32) - centre[None, :]
        total += tl.where(row < rows, away * away if POWER == 2 else away, 0.0)
        start += ROWS
    return tl.sum(total, 0) / rows


@triton.jit
def standardise(
    packed: tl.tensor, x: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, EPSILON: tl.constexpr, RELU: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """In place."""
    graph, graphs, records = tl.program_id(1), tl.load(packed), packed + tl.load(packed + 3)
    c = tl.program_id(0) * LANES + tl.arange(0, LANES)
    _take_turn(CHAINED)
    while graph < graphs:
        n, first = tl.load(records + RECORD * graph), tl.load(records + RECORD * graph + 1)
        own = x + first * STRIDE + c
        mean = _moment(own, c < WIDTH, n * n, tl.full((LANES,), 0.0, tl.float32), STRIDE, 1, ROWS)
        # Once more, for the first mean's rounding, which a nearly constant channel would magnify.
        rest = _moment(own, c < WIDTH, n * n, mean, STRIDE, 1, ROWS)
        variance = _moment(own, c < WIDTH, n * n, mean + rest, STRIDE, 2, ROWS) + EPSILON
        scale = tl.sqrt_rn(variance) / variance  # NaN if that overflowed, where its reciprocal would be 0.
        start = 0
        while start < n * n:
            row = start + tl.arange(0, ROWS)[:, None]
            real = (row < n * n) & (c < WIDTH)[None, :]
            y = tl.load(own[None, :] + row * STRIDE, real, 0.0).to(tl.float32)
            y = (y - mean[None, :] - rest[None, :]) * scale[None, :]
            if RELU:
                y = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
            tl.store(own[None, :] + row * STRIDE, y.to(x.dtype.element_ty), real)
            start += ROWS
        graph += tl.num_programs(1)


@triton.jit
def _pool(
    x: tl.tensor, real: tl.tensor, n: tl.tensor,
    STRIDE: tl.constexpr, DIAGONAL: tl.constexpr, HOW: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    NOTHING: tl.constexpr = float("-inf") if HOW == "max" else 0.0
    count = n if DIAGONAL else n * n - n
    total = tl.full((ROWS, x.shape[0]), NOTHING, tl.float32)
    start = 0
    while start < count:
        k = start + tl.arange(0, ROWS)[:, None]
        row = k * (n + 1) if DIAGONAL else k + k // n + 1
        y = tl.load(x[None, :] + row * STRIDE, (k < count) & real[None, :], 0.0).to(tl.float32)
        y = tl.where(k < count, y, NOTHING)
        total = tl.maximum(total, y, propagate_nan=tl.PropagateNan.ALL) if HOW == "max" else total + y
        start += ROWS
    if HOW == "max":  # A reduction by the maximum drops a NaN, so the sum brings it back.
        pooled = tl.max(total, 0) + tl.sum(tl.where(total == total, 0.0, total), 0)
    else:
        pooled = tl.sum(total, 0) / count if HOW == "mean" else tl.sum(total, 0) * SCALE
    return tl.where(count > 0, pooled, 0.0)


@triton.jit
def _head_layer(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, RELU: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """On one row, which other programs or threads have written. With no x, it sums the rows of `weights`."""
    for offset in range(0, WIDTH, TILE[1]):
        c = offset + tl.arange(0, TILE[1])
        total = tl.full((TILE[0], TILE[1]), 0.0, tl.float32)
        for start in range(0, INPUTS, TILE[0]):
            k = start + tl.arange(0, TILE[0])[:, None]
            y = tl.load(
                weights + k * WIDTH + c[None, :], (k < INPUTS) & (c < WIDTH)[None, :], 0.0, cache_modifier=".cg"
            )
            total += y if x is None else y * tl.load(x + k, k < INPUTS, 0.0, cache_modifier=".cg")
        result = tl.sum(total, 0) + tl.load(bias + c, c < WIDTH, 0.0)
        if RELU:
            result = tl.maximum(result, 0.0, propagate_nan=tl.PropagateNan.ALL)
        tl.store(out + c, result, c < WIDTH)
    tl.debug_barrier()


@triton.jit
def read_out(
    packed: tl.tensor, x: tl.tensor, columns: tl.tensor, weights: tl.tensor, scratch: tl.tensor, counters: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, HOW: tl.constexpr, SCALES: tl.constexpr, WIDTHS: tl.constexpr,
    ROOM: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Both pools of x's `columns`, and the head. Its `weights` are each layer's (inputs, outputs) and then its bias.

    A program pools some channels of a graph, and stores their share of the first layer. The last one to finish sums
    the shares in a fixed order, so that no bit depends on which one it is, and runs the other layers.
    """
    PARTS: tl.constexpr = (CHANNELS + LANES - 1) // LANES
    graph, graphs, records = tl.program_id(1), tl.load(packed), packed + tl.load(packed + 3)
    c = tl.program_id(0) * LANES + tl.arange(0, LANES)
    column = tl.max_contiguous(tl.multiple_of(tl.load(columns + c, c < CHANNELS, 0), 16), 16)
    _take_turn(CHAINED)
    while graph < graphs:
        n, first = tl.load(records + RECORD * graph), tl.load(records + RECORD * graph + 1)
        on = _pool(x + first * STRIDE + column, c < CHANNELS, n, STRIDE, True, HOW, SCALES[0], ROWS)
        off = _pool(x + first * STRIDE + column, c < CHANNELS, n, STRIDE, False, HOW, SCALES[1], ROWS)
        shares = scratch + graph * ROOM
        for offset in range(0, WIDTHS[0], TILE[1]):
            h = offset + tl.arange(0, TILE[1])
            at, real = weights + c[:, None] * WIDTHS[0] + h[None, :], (c < CHANNELS)[:, None] & (h < WIDTHS[0])[None, :]
            share = on[:, None] * tl.load(at, real, 0.0) + off[:, None] * tl.load(at + CHANNELS * WIDTHS[0], real, 0.0)
            tl.store(shares + tl.program_id(0) * WIDTHS[0] + h, tl.sum(share, 0), h < WIDTHS[0])
        tl.debug_barrier()
        if tl.atomic_add(counters + graph, 1, sem="acq_rel") == PARTS - 1:
            layer, hidden = weights + 2 * CHANNELS * WIDTHS[0], shares + PARTS * WIDTHS[0]
            answer = out + graph * WIDTHS[len(WIDTHS) - 1]
            _head_layer(
                None, shares, layer, hidden if len(WIDTHS) > 1 else answer, PARTS, WIDTHS[0], len(WIDTHS) > 1, TILE
            )
            for k in tl.static_range(1, len(WIDTHS)):
                layer += WIDTHS[k - 1]
                bias, result = layer + WIDTHS[k - 1] * WIDTHS[k], hidden + WIDTHS[k - 1]
                _head_layer(
                    hidden, layer, bias, result if k < len(WIDTHS) - 1 else answer,
                    WIDTHS[k - 1], WIDTHS[k], k < len(WIDTHS) - 1, TILE,
                )  # fmt: skip
                layer, hidden = bias, result
        graph += tl.num_programs(1)
