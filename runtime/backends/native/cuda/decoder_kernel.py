"""The decoder that contains sum-product, as one kernel. train/tasks/decoding/sum_product.py is its original.

A program decodes one word, from its LLRs until its checks hold. Its priors, beliefs and messages lie in scratch memory
of its own, which stays in the cache where the code is small, and puts no limit on a large one.
"""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.decoder import HEADER_WORDS
from graphkiln.runtime.tasks.decoding import config

HEADER, INFINITE = tl.constexpr(HEADER_WORDS), tl.constexpr(config.INFINITE)
SATURATED, CERTAIN = tl.constexpr(config.SATURATED), tl.constexpr(config.CERTAIN)
LARGEST_MESSAGE = tl.constexpr(config.LARGEST_MESSAGE)


@triton.jit
def _sizes(llr: tl.tensor, i: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.abs(tl.load(llr + i, i < BITS, 0.0)), SATURATED)


@triton.jit
def _read_bits(
    weights: tl.tensor, size: tl.tensor, mean: tl.tensor, limit: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    relative, own = tl.minimum(size / mean, 100.0), weights + tl.arange(0, WIDTH)[None, :]
    h = (2 * tl.log(1 + relative) - 1.4)[:, None] * tl.load(own) + tl.load(own + 2 * WIDTH)
    return relative, tl.maximum(h + tl.where((size == limit)[:, None], tl.load(own + WIDTH), 0.0), 0.0)


@triton.jit
def _priors(
    llr: tl.tensor, weights: tl.tensor, prior: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """The module Channel."""
    rows, j = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    tops, fractions = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, BITS, ROWS):
        size = _sizes(llr, start + rows, BITS)
        tops, fractions = tl.maximum(tops, size), fractions + (size - tl.floor(size))
    top, tied = tl.max(tops), tl.zeros([ROWS], tl.float32)
    for start in range(0, BITS, ROWS):
        tied += ((_sizes(llr, start + rows, BITS) == top) & (start + rows < BITS)).to(tl.float32)
    at_top = tl.sum(tied)
    limit = tl.where((at_top > 1) | (top == SATURATED), top, INFINITE)  # The size of the clipped bits.
    counts, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, BITS, ROWS):
        size = _sizes(llr, start + rows, BITS)
        noisy = ((size > 0) & (size < limit)).to(tl.float32)
        counts, sums = counts + noisy, sums + noisy * size
    count = tl.sum(counts) + 1e-3
    mean = tl.maximum((tl.sum(sums) + 1e-3 * top) / count, 1e-20)
    level = tl.minimum(tl.maximum(tl.log(mean), -3.0), 5.0)

    pooled = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(0, BITS, ROWS):
        size = _sizes(llr, start + rows, BITS)
        _, h = _read_bits(weights, size, mean, limit, WIDTH)
        pooled += tl.where(((size > 0) & (size < limit))[:, None], h, 0.0)
    square = j[:, None] * WIDTH + j[None, :]
    first, facts = weights + 3 * WIDTH, weights + (3 + WIDTH) * WIDTH + j
    word = tl.sum((4 * tl.sqrt(tl.sum(pooled, 0) / count + 0.01) - 2)[:, None] * tl.load(first + square), 0)
    word += (level - 1.5) * tl.load(facts) + (tl.sum(fractions) == 0).to(tl.float32) * tl.load(facts + WIDTH)
    word += tl.where(limit == top, 4 * at_top / BITS, 0.0) * tl.load(facts + 2 * WIDTH)
    word += 8 / tl.sqrt(count + 16) * tl.load(facts + 3 * WIDTH) + tl.load(facts + 4 * WIDTH)
    second = first + (WIDTH + 5) * WIDTH
    word = tl.sum(tl.maximum(word, 0.0)[:, None] * tl.load(second + square), 0) + tl.load(second + WIDTH * WIDTH + j)

    mix = second + (WIDTH + 1) * WIDTH
    last = mix + WIDTH * WIDTH
    for start in range(0, BITS, ROWS):
        i = start + rows
        relative, h = _read_bits(weights, _sizes(llr, i, BITS), mean, limit, WIDTH)
        h = tl.maximum(tl.dot(h, tl.load(mix + square), input_precision="tf32x3") + word[None, :], 0.0)
        gain = tl.sum(h * tl.load(last + j)[None, :], 1) + tl.load(last + WIDTH)
        x, size = tl.load(llr + i, i < BITS, 0.0), relative * tl.exp(tl.minimum(level + gain, 10.0))
        size = tl.where(tl.abs(x) >= INFINITE, CERTAIN, tl.minimum(size, SATURATED))
        tl.store(prior + i, tl.where(x > 0, size, -size), i < BITS)


@triton.jit
def _tanh_rule(q: tl.tensor, real: tl.tensor) -> tl.tensor:
    """For a tile (checks, degree). Near 0, series stand in for atanh and tanh, whose closed forms would cancel."""
    e = tl.exp(-tl.minimum(tl.maximum(tl.abs(q), 1e-6), 60.0))
    s = e * e
    halves = tl.where(e < 0.1, e * (1 + s * (1 / 3 + s * (1 / 5 + s / 7))), 0.5 * tl.log((1 + e) / (1 - e)))
    halves = tl.where(real, halves, 0.0)
    # Only the largest term can cancel when it is subtracted from the sum, so that one is left out instead.
    top = tl.max(halves, 1)[:, None]
    ties = tl.sum((halves == top).to(tl.float32), 1)[:, None]
    rest = tl.sum(tl.where(halves < top, halves, 0.0), 1)[:, None] + (ties - 1) * top
    x = tl.maximum(rest + (top - halves), 1e-12)
    s, e = x * x, tl.exp(-2 * x)
    tanh = tl.where(x < 0.1, x * (1 + s * (-1 / 3 + s * (2 / 15 - s * 17 / 315))), (1 - e) / (1 + e))
    size, ones = tl.minimum(-tl.log(tanh), LARGEST_MESSAGE), (q > 0).to(tl.int32)
    return tl.where(((tl.sum(ones, 1)[:, None] - ones) & 1) == 1, size, -size)


@triton.jit
def _corrected(
    weights: tl.tensor, new: tl.tensor, old: tl.tensor, q: tl.tensor, loopiness: tl.tensor, UNITS: tl.constexpr
) -> tl.tensor:
    """The module Correction."""
    u, v, w = new / (2 + tl.abs(new)), old / (2 + tl.abs(old)), q / (2 + tl.abs(q))
    scale = tl.zeros(q.shape, tl.float32) + tl.load(weights + 9 * UNITS)
    damping = tl.zeros(q.shape, tl.float32) + tl.load(weights + 9 * UNITS + 1)
    for unit in tl.static_range(UNITS):
        own = weights + 9 * unit
        x = tl.load(own + 6) + tl.load(own) * tl.abs(u) + tl.load(own + 1) * tl.abs(v) + tl.load(own + 2) * tl.abs(w)
        x = x + tl.load(own + 3) * (u * v) + tl.load(own + 4) * (u * w) + tl.load(own + 5) * loopiness
        scale += tl.load(own + 7) * tl.maximum(x, 0.0)
        damping += tl.load(own + 8) * tl.maximum(x, 0.0)
    new += loopiness * scale / (1 + tl.abs(scale)) * new
    new += loopiness * damping / (1 + tl.abs(damping)) * (old - new)
    return tl.minimum(tl.maximum(new, -LARGEST_MESSAGE), LARGEST_MESSAGE)


@triton.jit
def _tile(
    start: tl.tensor,
    FIRST: tl.constexpr, NODES: tl.constexpr, DEGREE: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The nodes from `start` on of a decoder.Table; their entries (nodes, degree); and which of those exist."""
    node, row = start + tl.arange(0, TALL), tl.arange(0, WIDE)[None, :]
    return node, FIRST + row * NODES + node[:, None], (node[:, None] < NODES) & (row < DEGREE)


@triton.jit
def _at_checks(
    bit: tl.tensor, loopiness: tl.tensor, weights: tl.tensor, beliefs: tl.tensor, messages: tl.tensor,
    BITS: tl.constexpr, UNITS: tl.constexpr,
    FIRST: tl.constexpr, NODES: tl.constexpr, DEGREE: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Renews one table's messages. Returns 1 if any of its checks fails on the beliefs, which stay as they are."""
    broken = tl.zeros([TALL], tl.int32)
    for start in range(0, NODES, TALL):
        _, slot, inside = _tile(start, FIRST, NODES, DEGREE, TALL, WIDE)
        own = tl.load(bit + slot, inside, BITS)
        real = own < BITS
        belief, old = tl.load(beliefs + own, real, 0.0), tl.load(messages + slot, real, 0.0)
        broken |= tl.sum((belief > 0).to(tl.int32), 1) & 1
        new = _tanh_rule(belief - old, real)
        new = _corrected(weights, new, old, belief - old, tl.load(loopiness + slot, real, 0.0), UNITS)
        tl.debug_barrier()  # Several threads may read one message.
        tl.store(messages + slot, new, real)
    return tl.max(broken)


@triton.jit
def _at_bits(
    slots: tl.tensor, order: tl.tensor, prior: tl.tensor, beliefs: tl.tensor, messages: tl.tensor,
    BITS: tl.constexpr, SLOTS: tl.constexpr,
    FIRST: tl.constexpr, NODES: tl.constexpr, DEGREE: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    for start in range(0, NODES, TALL):
        node, entry, inside = _tile(start, FIRST, NODES, DEGREE, TALL, WIDE)
        slot, own = tl.load(slots + entry, inside, SLOTS), tl.load(order + FIRST + node, node < NODES, BITS)
        total = tl.sum(tl.load(messages + slot, slot < SLOTS, 0.0), 1)
        tl.store(beliefs + own, tl.load(prior + own, own < BITS, 0.0) + total, own < BITS)


@triton.jit
def decode(
    packed: tl.tensor, channel: tl.tensor, correction: tl.tensor, bit: tl.tensor, loopiness: tl.tensor,
    slots: tl.tensor, order: tl.tensor, scratch: tl.tensor, out: tl.tensor,
    BITS: tl.constexpr, SLOTS: tl.constexpr, ROUNDS: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr,
    CHECKS: tl.constexpr, BIT_TABLES: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The step Decode. It is a graph's only launch, so it has no other to wait for."""
    word, resumed = tl.program_id(0), tl.load(packed + 1)
    if word < tl.load(packed):
        llr = packed.to(tl.pointer_type(tl.float32)) + HEADER + word * BITS
        prior = scratch + word * (2 * BITS + SLOTS)
        beliefs, messages = prior + BITS, prior + 2 * BITS
        _priors(llr, channel, prior, BITS, WIDTH, ROWS)
        for start in range(0, SLOTS, RUN):
            k = start + tl.arange(0, RUN)
            tl.store(messages + k, tl.load(llr + BITS + k, (k < SLOTS) & (resumed != 0), 0.0), k < SLOTS)
        left = tl.where(resumed != 0, 1, ROUNDS)
        while left >= 0:
            tl.debug_barrier()
            for t in tl.static_range(len(BIT_TABLES)):
                _at_bits(slots, order, prior, beliefs, messages, BITS, SLOTS, *BIT_TABLES[t])
            tl.debug_barrier()
            broken = tl.zeros([], tl.int32)
            if left > 0:
                for t in tl.static_range(len(CHECKS)):
                    broken |= _at_checks(bit, loopiness, correction, beliefs, messages, BITS, UNITS, *CHECKS[t])
            left = tl.where(broken != 0, left - 1, -1)
        for start in range(0, BITS, RUN):
            k = start + tl.arange(0, RUN)
            tl.store(out + word * BITS + k, tl.load(beliefs + k, k < BITS, 0.0), k < BITS)
