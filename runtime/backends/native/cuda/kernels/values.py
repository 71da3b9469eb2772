"""Works out a reads.Read on a tile. `at` is the packed input and the launch's sources.

Rows are (R, 1) and channels (1, C), or either is (R, C). Rows count from the start of the item whose `record` it is.
Where a row or a channel is not `real` nothing is read. There, and past the value's width, the result is anything.
"""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.kernels.chain import HEADER, first_row, length
from graphkiln.runtime.backends.native.cuda.kernels.functions import binary, larger, unary


@triton.jit
def value(at: tl.tuple, record: tl.tensor, row: tl.tensor, c: tl.tensor, real: tl.tensor, E: tl.constexpr) -> tl.tensor:
    packed, sources = at
    if E.kind == "number":
        y = tl.full((1, 1), E.number, tl.float32)
    elif E.kind == "stored":
        y = tl.load(sources[E.source] + (first_row(record, E.slot) + row) * E.number + c, real & (c < E.width), 0.0)
        y = y.to(tl.float32)
    elif E.kind == "rows":  # A constant.
        y = tl.load(sources[E.source] + row * E.width + c, real & (c < E.width), 0)
    elif E.kind == "row":
        y = tl.load(sources[E.source] + c, (c >= 0) & (c < E.width), 0)
    elif E.kind == "input":
        start = packed + tl.load(packed + HEADER + E.number) + (first_row(record, E.slot) + row) * E.width
        y = tl.load(start + c, real & (c < E.width), 0)
        if E.how == "real":
            y = y.to(tl.float32, bitcast=True)
    elif E.kind == "index":  # One that counts through all items.
        y = value(at, record, row, c, real, E.a) - first_row(record, E.slot)
    elif E.kind == "diagonal":
        y = tl.where((row % (length(record, E.lengths) + 1) == 0) == (c == 0), 1.0, 0.0)
    elif E.kind == "position":
        y = (row + tl.zeros((1, 1), tl.int32)).to(tl.float32)
    elif E.kind == "whole":  # The operator Index.
        count, wanted = length(record, E.lengths), value(at, record, row, c, real, E.a)
        y = tl.maximum(tl.where(wanted > 0, tl.minimum(wanted, count - 1.0), 0.0), 0.0).to(tl.int32)
        if E.b is not None:
            y += value(at, record, row, c, real, E.b) * count
    elif E.kind == "dot":
        y = _dot(at, record, row, c, real, E)
    elif E.kind == "one channel":
        y = _first(at, record, row, real, E.a)
    elif E.kind == "unary":
        y = unary(value(at, record, row, c, real, E.a), E.how)
    elif E.kind == "binary":
        y = binary(value(at, record, row, c, real, E.a), value(at, record, row, c, real, E.b), E.how)
    elif E.kind == "where":
        condition = value(at, record, row, c, real, E.a) != 0
        y = tl.where(condition, value(at, record, row, c, real, E.b), value(at, record, row, c, real, E.c))
    elif E.kind == "slice":
        y = value(at, record, row, c + E.number, real, E.a)
    elif E.kind == "pick":
        y = value(at, record, row, value(at, record, row, c, real, E.b), real, E.a)
    elif E.kind == "join":
        later = value(at, record, row, tl.maximum(c - E.width, 0), real, E.b)
        y = tl.where(c < E.width, value(at, record, row, c, real, E.a), later)
    elif E.kind == "moved":
        y = value(at, record, _moved(record, row, E.terms), c, real, E.a)
    elif E.kind == "gather":
        y = value(at, record, tl.where(real, _first(at, record, row, real, E.b), 0), c, real, E.a)
    elif E.kind == "reshape":
        place = row * E.width + c
        y = value(at, record, place // E.number, place % E.number, real & (c < E.width), E.a)
    elif E.kind == "fold":
        y = _fold(at, record, row, c, real, E)
    elif E.kind == "scatter":
        y = _scatter(at, record, row, c, real, E)
    else:
        y = _stack(at, record, row, c, real, E)
    return y


@triton.jit
def _first(at: tl.tuple, record: tl.tensor, row: tl.tensor, real: tl.tensor, E: tl.constexpr) -> tl.tensor:
    return value(at, record, row + tl.zeros(real.shape, tl.int32), tl.zeros((1, 1), tl.int32), real, E)


@triton.jit
def _moved(record: tl.tensor, row: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    found = row * 0
    for k in tl.static_range(len(TERMS)):
        position = row // length(record, TERMS[k].inner) % length(record, TERMS[k].own)
        found += position * length(record, TERMS[k].stride)
    return found


@triton.jit
def filled(row: tl.tensor, c: tl.tensor, real: tl.tensor, number: tl.constexpr) -> tl.tensor:
    return tl.full(((row + c == 0) & real).shape, number, tl.float32)


@triton.jit
def counted(total: tl.tensor, x: tl.tensor, count: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    return tl.where(count > 0, larger(total, x) if HOW == "max" else total + x * count, total)


@triton.jit
def finished(total: tl.tensor, count: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    return tl.where(count > 0, total / count if HOW == "mean" else total, 0.0)


@triton.jit
def _fold(at: tl.tuple, record: tl.tensor, row: tl.tensor, c: tl.tensor, real: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The operator Reduce, one row after another. `b` has the counts, and `width` is the operand's."""
    total, counts = filled(row, c, real, float("-inf") if E.how == "max" else 0.0), filled(row, c, real, 0.0)
    first, k = _moved(record, row, E.terms), tl.zeros((), tl.int32)
    while k < length(record, E.lengths):
        own = first + _moved(record, k, E.more_terms)
        count = value(at, record, own, c // E.width, real, E.b)
        total = counted(total, value(at, record, own, c % E.width, real, E.a), count, E.how)
        counts += count
        k += 1
    return finished(total, counts, E.how)


@triton.jit
def _dot(at: tl.tuple, record: tl.tensor, row: tl.tensor, c: tl.tensor, real: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The operator Dot, on `width` groups of `number` channels."""
    total, own = filled(row, c, real, 0.0), real & (c < E.width)
    for k in range(E.number):
        total += value(at, record, row, c * E.number + k, own, E.a) * value(at, record, row, c * E.number + k, own, E.b)
    return total


@triton.jit
def _scatter(
    at: tl.tuple, record: tl.tensor, row: tl.tensor, c: tl.tensor, real: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """The operator Scatter. `E.c` lists the rows by group, and `E.b` has each group's start and length there."""
    one = tl.full((1, 1), 1, tl.int32)
    start = _first(at, record, row, real, E.b)
    count = value(at, record, row + tl.zeros(real.shape, tl.int32), one, real, E.b)
    total, k, most = filled(row, c, real, float("-inf") if E.how == "max" else 0.0), 0, tl.max(count)
    while k < most:
        x = value(at, record, _first(at, record, start + k, k < count, E.c), c, k < count, E.a)
        total = tl.where(k < count, larger(total, x) if E.how == "max" else total + x, total)
        k += 1
    return tl.where(count > 0, total, E.number)


@triton.jit
def _stack(
    at: tl.tuple, record: tl.tensor, row: tl.tensor, c: tl.tensor, real: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """A stack of layers. `E.b` picks each row's layer. `E.c` has `width` rows of weights and a bias for each."""
    first = tl.where(real, _first(at, record, row, real, E.b), 0) * (E.width + 1)
    total = value(at, record, first + E.width, c, real, E.c) + filled(row, c, real, 0.0)
    for k in range(E.width):
        x = value(at, record, row + tl.zeros(real.shape, tl.int32), tl.zeros((1, 1), tl.int32) + k, real, E.a)
        total += x * value(at, record, first + k, c, real, E.c)
    return total
