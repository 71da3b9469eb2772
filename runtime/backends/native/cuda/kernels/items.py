"""Kernels in which a program works on one item at a time. X is a reads.Read, and TILE a launches.Tile."""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.kernels.chain import ITEMS, RECORDS_AT, first_row, length, take_turn
from graphkiln.runtime.backends.native.cuda.kernels.functions import larger
from graphkiln.runtime.backends.native.cuda.kernels.values import counted, filled, finished, value


@triton.jit
def _record(packed: tl.tensor, item: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return packed + tl.load(packed + RECORDS_AT) + item * TILE.record


@triton.jit
def _store(
    out: tl.tensor, record: tl.tensor, row: tl.tensor, c: tl.tensor, real: tl.tensor, y: tl.tensor, TILE: tl.constexpr
) -> None:
    y = tl.where(c < TILE.width, y + filled(row, c, real, -0.0), 0.0).to(out.dtype.element_ty)
    tl.store(out + (first_row(record, TILE.slot) + row) * TILE.stride + c, y, real & (c < TILE.written))


@triton.jit
def fill(
    packed: tl.tensor, out: tl.tensor, sources: tl.tuple,
    X: tl.constexpr, NORM: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Stores X, or with NORM its layer norm. NORM's `a` is the gain, and its `b` is the bias."""
    ACROSS: tl.constexpr = (TILE.written + TILE.columns - 1) // TILE.columns
    item, items, at = tl.program_id(1), tl.load(packed + ITEMS), (packed, sources)
    take_turn(ARCH)
    while item < items:
        record, tile = _record(packed, item, TILE), tl.program_id(0)
        rows = length(record, TILE.lengths)
        while tile // ACROSS * TILE.rows < rows:
            row = tile // ACROSS * TILE.rows + tl.arange(0, TILE.rows)[:, None]
            c = tile % ACROSS * TILE.columns + tl.arange(0, TILE.columns)[None, :]
            y = value(at, record, row, c, row < rows, X)
            if NORM is not None:
                y = tl.where(c < TILE.width, y + filled(row, c, row < rows, -0.0), 0.0)
                y = tl.where(c < TILE.width, y - tl.sum(y, 1)[:, None] / TILE.width, 0.0)
                y /= tl.sqrt_rn(tl.sum(y * y, 1)[:, None] / TILE.width + NORM.number)
                y = y * value(at, record, row, c, row < rows, NORM.a) + value(at, record, row, c, row < rows, NORM.b)
            _store(out, record, row, c, row < rows, y, TILE)
            tile += tl.num_programs(0)
        item += tl.num_programs(1)


@triton.jit
def _over_rows(
    at: tl.tuple, record: tl.tensor, c: tl.tensor, part: tl.tensor, centre: tl.tensor,
    X: tl.constexpr, COUNTS: tl.constexpr, HOW: tl.constexpr, SQUARED: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reduces X - centre over an item's rows, to (1, columns). Channel `part` of COUNTS weights the rows."""
    rows, start, first = length(record, TILE.lengths), 0, tl.arange(0, TILE.rows)[:, None]
    total = tl.full((TILE.rows, TILE.columns), float("-inf") if HOW == "max" else 0.0, tl.float32)
    counts = filled(first, part, first < rows, 0.0)
    while start < rows:
        row = start + first
        count = tl.where(row < rows, value(at, record, row, part, row < rows, COUNTS), 0.0)
        x = value(at, record, row, c, row < rows, X) - centre
        total = counted(total, x * x if SQUARED else x, count, HOW)
        counts += count
        start += TILE.rows
    # A reduction by the maximum drops a NaN, so the sum brings it back.
    whole = tl.max(total, 0) + tl.sum(tl.where(total == total, 0.0, total), 0) if HOW == "max" else tl.sum(total, 0)
    return finished(whole[None, :], tl.sum(counts, 0)[None, :], HOW)


@triton.jit
def reduce(
    packed: tl.tensor, out: tl.tensor, sources: tl.tuple,
    X: tl.constexpr, COUNTS: tl.constexpr, HOW: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Reduces all of an item's rows, which are WIDTH wide."""
    item, items, zero = tl.program_id(1), tl.load(packed + ITEMS), tl.zeros((1, 1), tl.int32)
    c = tl.program_id(0) * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    take_turn(ARCH)
    while item < items:
        record = _record(packed, item, TILE)
        y = _over_rows((packed, sources), record, c % WIDTH, c // WIDTH, 0.0, X, COUNTS, HOW, False, TILE)
        _store(out, record, zero, c, zero == 0, y, TILE)
        item += tl.num_programs(1)


@triton.jit
def standardise(
    packed: tl.tensor, out: tl.tensor, sources: tl.tuple,
    X: tl.constexpr, COUNTS: tl.constexpr, EPSILON: tl.constexpr, RELU: tl.constexpr, TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    item, items, at, zero = tl.program_id(1), tl.load(packed + ITEMS), (packed, sources), tl.zeros((1, 1), tl.int32)
    c = tl.program_id(0) * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    take_turn(ARCH)
    while item < items:
        record = _record(packed, item, TILE)
        mean = _over_rows(at, record, c, zero, 0.0, X, COUNTS, "mean", False, TILE)
        # Once more, for the first mean's rounding, which a nearly constant channel would magnify.
        rest = _over_rows(at, record, c, zero, mean, X, COUNTS, "mean", False, TILE)
        variance = _over_rows(at, record, c, zero, mean + rest, X, COUNTS, "mean", True, TILE) + EPSILON
        scale = tl.sqrt_rn(variance) / variance  # NaN if that overflowed, where its reciprocal would be 0.
        rows, start = length(record, TILE.lengths), 0
        while start < rows:
            row = start + tl.arange(0, TILE.rows)[:, None]
            y = (value(at, record, row, c, row < rows, X) - mean - rest) * scale
            _store(out, record, row, c, row < rows, larger(y, 0.0) if RELU else y, TILE)
            start += TILE.rows
        item += tl.num_programs(1)
