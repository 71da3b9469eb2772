"""The operator Product."""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.kernels.chain import BAND, BAND_WORDS, BANDS, BANDS_AT, take_turn


@triton.jit
def _band(records: tl.tensor, band: tl.tensor, bands: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    record, real = records + BAND_WORDS * band, band < bands
    return tl.load(record, real, 0), tl.load(record + 1, real, 0), tl.load(record + 2, real, 0)


@triton.jit
def product(
    packed: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, STRIDES: tl.constexpr, SCALE: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, UNROLL: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A lane is one channel of one tile of pairs. Lanes run over a band's tiles and channels at once, so none idles."""
    WIDE: tl.constexpr = (WIDTH + 15) // 16 * 16
    band, bands, records = tl.program_id(1), tl.load(packed + BANDS), packed + tl.load(packed + BANDS_AT)
    n, first, top = _band(records, band, bands)
    take_turn(ARCH)
    while band < bands:
        start, end = tl.program_id(0) * LANES, (BAND // TILE) * ((n + TILE - 1) // TILE) * WIDE
        while start < end:
            lane = (tl.multiple_of(start, LANES) + tl.arange(0, LANES))[None, None, :]
            tile = lane // WIDE
            c = tl.max_contiguous(lane % WIDE, (1, 1, VECTOR))  # So that a thread holds a whole tile.
            i = top + tile % (BAND // TILE) * TILE + tl.arange(0, TILE)[:, None, None]
            j = tile // (BAND // TILE) * TILE + tl.arange(0, TILE)[None, :, None]
            left = a + (first + tl.where(i < n, i, 0) * n) * STRIDES[0] + c
            right = b + (first + tl.where(j < n, j, 0)) * STRIDES[1] + c
            total = tl.full((TILE, TILE, LANES), 0.0, tl.float32)
            k = 0
            while k < n:
                for ahead in tl.static_range(UNROLL):
                    x = tl.load(left + (k + ahead) * STRIDES[0], k + ahead < n, 0.0)
                    y = tl.load(right + (k + ahead) * n * STRIDES[1], k + ahead < n, 0.0)
                    total += x.to(tl.float32) * y.to(tl.float32)
                k += UNROLL
            total = total * SCALE if WIDTH == WIDE else tl.where(c < WIDTH, total * SCALE, 0.0)
            tl.store(out + (first + i * n + j) * STRIDES[2] + c, total.to(out.dtype.element_ty), (i < n) & (j < n))
            start += tl.num_programs(0) * LANES
        band += tl.num_programs(1)
        n, first, top = _band(records, band, bands)
