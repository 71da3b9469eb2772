"""The steps that mix a graph's pairs: the matrix product, and standardising."""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.kernels.chain import (
    BAND,
    BANDS,
    BANDS_AT,
    GRAPHS,
    GRAPHS_AT,
    RECORD,
    take_turn,
)
from graphkiln.runtime.backends.native.cuda.kernels.layers import relu


@triton.jit
def _band(records: tl.tensor, band: tl.tensor, bands: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    record, real = records + RECORD * band, band < bands
    return tl.load(record, real, 0), tl.load(record + 1, real, 0), tl.load(record + 2, real, 0)


@triton.jit
def product(
    packed: tl.tensor, x: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, OUT_STRIDE: tl.constexpr, SCALE: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, UNROLL: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A lane is one channel of one tile of pairs. Lanes run over a band's tiles and channels at once, so none idles."""
    band, bands, records = tl.program_id(1), tl.load(packed + BANDS), packed + tl.load(packed + BANDS_AT)
    n, first, top = _band(records, band, bands)
    take_turn(ARCH)
    while band < bands:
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
        n, first, top = _band(records, band, bands)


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
    LANES: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """In place."""
    graph, graphs, records = tl.program_id(1), tl.load(packed + GRAPHS), packed + tl.load(packed + GRAPHS_AT)
    c = tl.program_id(0) * LANES + tl.arange(0, LANES)
    take_turn(ARCH)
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
            tl.store(own[None, :] + row * STRIDE, (relu(y) if RELU else y).to(x.dtype.element_ty), real)
            start += ROWS
        graph += tl.num_programs(1)
