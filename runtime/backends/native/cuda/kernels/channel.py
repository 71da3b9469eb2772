"""The decoder's module Channel, which turns a word's LLRs into priors."""

import triton
import triton.language as tl

from graphkiln.runtime.items import llr_scale
from graphkiln.runtime.tasks.decoding import config

INFINITE, SATURATED, CERTAIN = map(tl.constexpr, (llr_scale.INFINITE, llr_scale.SATURATED, config.CERTAIN))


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
def store_priors(
    llr: tl.tensor, weights: tl.tensor, prior: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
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
