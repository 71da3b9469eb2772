"""The decoder that contains sum-product, as one kernel. train/tasks/decoding/sum_product.py is its original.

A program decodes one word, from its LLRs until its checks hold. CODE is a decoder.Shape. The correction's weights are
parameters of the launch, which an instruction reads with no load and no register.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda.libdevice import fast_dividef

from graphkiln.runtime.backends.native.cuda.decoder import HEADER_WORDS
from graphkiln.runtime.backends.native.cuda.kernels.channel import CERTAIN, store_priors
from graphkiln.runtime.tasks.decoding import config

HEADER, LARGEST_MESSAGE = tl.constexpr(HEADER_WORDS), tl.constexpr(config.LARGEST_MESSAGE)


@triton.jit
def _partner(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """In each row, entry j gets the entry j xor DISTANCE. It compiles to a shuffle."""
    bits = tl.reshape(x.to(tl.int32, bitcast=True), (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(bits ^ tl.xor_sum(bits, 2, keep_dims=True), x.shape).to(tl.float32, bitcast=True)


@triton.jit
def _tanh_rule(q: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The messages' sizes, for a tile (checks, 2 ** LEVELS), in Gallager's form.

    Two bits that are wrong with the chances a and b have the wrong sum with the chance a + b (1 - 2 a). No term is
    negative, so nothing cancels. Ever larger groups of a check are joined, and each entry takes all but its own.
    """
    odds = tl.exp(-tl.minimum(tl.maximum(tl.abs(q), 1e-6), 60.0))
    group, others = fast_dividef(odds, 1 + odds), tl.zeros(q.shape, tl.float32)
    for level in tl.static_range(LEVELS):
        other = _partner(group, 1 << level)
        others, group = other + others * (1 - 2 * other), other + group * (1 - 2 * other)
    return tl.minimum(tl.log(fast_dividef(1 - others, tl.maximum(others, 1e-12))), LARGEST_MESSAGE)


@triton.jit
def _squashed(x: tl.tensor, knee: tl.constexpr) -> tl.tensor:
    return fast_dividef(x, knee + tl.abs(x))


@triton.jit
def _corrected(weights: tl.tuple, new: tl.tensor, old: tl.tensor, q: tl.tensor, loopiness: tl.tensor) -> tl.tensor:
    """The module Correction."""
    u, v, w = _squashed(new, 2.0), _squashed(old, 2.0), _squashed(q, 2.0)
    features, zeros = (tl.abs(u), tl.abs(v), tl.abs(w), u * v, u * w, loopiness), tl.zeros(q.shape, tl.float32)
    scale, damping = zeros + weights[len(weights) - 2], zeros + weights[len(weights) - 1]
    for unit in tl.static_range(0, len(weights) - 2, 9):
        x = weights[unit + 6]
        for k in tl.static_range(6):
            x = tl.fma(features[k], weights[unit + k], x)
        scale += weights[unit + 7] * tl.maximum(x, 0.0)
        damping += weights[unit + 8] * tl.maximum(x, 0.0)
    new += loopiness * _squashed(scale, 1.0) * new
    new += loopiness * _squashed(damping, 1.0) * (old - new)
    return tl.minimum(tl.maximum(new, -LARGEST_MESSAGE), LARGEST_MESSAGE)


@triton.jit
def _renewed(
    weights: tl.tuple, belief: tl.tensor, old: tl.tensor, loopiness: tl.tensor, LEVELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next messages of a tile of checks; and for each check, 1 if it fails on the beliefs."""
    q = belief - old
    ones = (q > 0).to(tl.int32)
    parities = tl.xor_sum(ones + tl.where(belief > 0, 2, 0), 1)
    size = _tanh_rule(q, LEVELS)
    new = tl.where((parities[:, None] & 1) != ones, size, -size)
    return _corrected(weights, new, old, q, loopiness), parities >> 1


@triton.jit
def _entries(TABLE: tl.constexpr, start: tl.tensor) -> tl.tensor:
    """The positions of one tile's entries in a decoder.Table, as (nodes, degree)."""
    return TABLE.first + (start + tl.arange(0, TABLE.tall))[:, None] * TABLE.wide + tl.arange(0, TABLE.wide)[None, :]


@triton.jit
def _looked_up(values: tl.tensor, index: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    """Gathers from a tile in registers, through shared memory."""
    found = tl.gather(tl.ravel(values), tl.ravel(tl.maximum(index, 0)), 0)
    return tl.where(index >= 0, tl.reshape(found, index.shape), otherwise)


@triton.jit
def _rounds_on_the_chip(
    weights: tl.tuple, columns: tl.tensor, loopiness: tl.tensor, entries: tl.tensor, order: tl.tensor,
    priors: tl.tensor, given: tl.tensor, resumed: tl.tensor, out: tl.tensor, left: tl.tensor,
    CODE: tl.constexpr,
) -> None:  # fmt: skip
    """For a code whose checks are one tile, and whose bits are another. A round touches no global memory."""
    CHECKS: tl.constexpr = CODE.at_checks[0]
    BITS: tl.constexpr = CODE.at_bits[0]
    entry, bit = _entries(CHECKS, 0), tl.load(order + tl.arange(0, BITS.tall))
    column, loops, messages = tl.load(columns + entry), tl.load(loopiness + entry), tl.load(given + entry, resumed, 0.0)
    own, prior = tl.load(entries + _entries(BITS, 0)), tl.load(priors + bit, bit >= 0, 0.0)
    beliefs = prior
    while left >= 0:
        beliefs = prior + tl.sum(_looked_up(messages, own, 0.0), 1)
        messages, broken = _renewed(weights, _looked_up(beliefs, column, -CERTAIN), messages, loops, CHECKS.levels)
        left = tl.where(tl.max(broken) != 0, left - 1, -1)
    tl.store(out + bit, beliefs, bit >= 0)


@triton.jit
def _at_bits(
    entries: tl.tensor, order: tl.tensor, priors: tl.tensor, beliefs: tl.tensor, messages: tl.tensor, BITS: tl.constexpr
) -> None:
    for start in range(0, BITS.nodes, BITS.tall):
        own, column = tl.load(entries + _entries(BITS, start)), BITS.first_node + start + tl.arange(0, BITS.tall)
        bit = tl.load(order + column)
        total = tl.sum(tl.load(messages + own, own >= 0, 0.0), 1)
        tl.store(beliefs + column, tl.load(priors + bit, bit >= 0, 0.0) + total)


@triton.jit
def _at_checks(
    weights: tl.tuple, columns: tl.tensor, loopiness: tl.tensor, beliefs: tl.tensor, messages: tl.tensor,
    CHECKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Renews one table's messages. Returns 1 if any of its checks fails on the beliefs, which stay as they are."""
    failing = tl.full((CHECKS.tall,), 0, tl.int32)
    for start in range(0, CHECKS.nodes, CHECKS.tall):
        entry = _entries(CHECKS, start)
        column, old, loops = tl.load(columns + entry), tl.load(messages + entry), tl.load(loopiness + entry)
        new, broken = _renewed(weights, tl.load(beliefs + column, column >= 0, -CERTAIN), old, loops, CHECKS.levels)
        failing |= broken
        tl.debug_barrier()  # Several threads may read one message.
        tl.store(messages + entry, new)
    return tl.max(failing)


@triton.jit
def _rounds_in_memory(
    weights: tl.tuple, columns: tl.tensor, loopiness: tl.tensor, entries: tl.tensor, order: tl.tensor,
    priors: tl.tensor, given: tl.tensor, resumed: tl.tensor, out: tl.tensor, left: tl.tensor,
    CODE: tl.constexpr,
) -> None:  # fmt: skip
    """For a code of any size. The messages and the beliefs follow the priors in scratch memory."""
    messages, beliefs = priors + CODE.columns, priors + CODE.columns + CODE.entries
    for start in range(0, CODE.entries, CODE.tile):
        k = start + tl.arange(0, CODE.tile)
        tl.store(messages + k, tl.load(given + k, (k < CODE.entries) & resumed, 0.0), k < CODE.entries)
    while left >= 0:
        tl.debug_barrier()
        for t in tl.static_range(len(CODE.at_bits)):
            _at_bits(entries, order, priors, beliefs, messages, tl.constexpr(CODE.at_bits[t]))
        tl.debug_barrier()
        broken = tl.zeros([], tl.int32)
        if left > 0:
            for t in tl.static_range(len(CODE.at_checks)):
                broken |= _at_checks(weights, columns, loopiness, beliefs, messages, tl.constexpr(CODE.at_checks[t]))
        left = tl.where(broken != 0, left - 1, -1)
    for start in range(0, CODE.columns, CODE.tile):
        k = start + tl.arange(0, CODE.tile)
        bit = tl.load(order + k, k < CODE.columns, -1)
        tl.store(out + bit, tl.load(beliefs + k, bit >= 0, 0.0), bit >= 0)


@triton.jit
def decode(
    packed: tl.tensor, channel: tl.tensor, columns: tl.tensor, loopiness: tl.tensor, entries: tl.tensor,
    order: tl.tensor, scratch: tl.tensor, out: tl.tensor, numbers: tl.tuple,
    CODE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """The operator Decode. It is the CUDA graph's only launch, so it waits for no other."""
    word, resumed = tl.program_id(0), tl.load(packed + 1) != 0
    if word < tl.load(packed):
        llr = packed.to(tl.pointer_type(tl.float32)) + HEADER + word * CODE.bits
        priors, given, left = scratch + word * CODE.room, llr + CODE.bits, tl.where(resumed, 1, CODE.rounds)
        store_priors(llr, channel, priors, CODE.bits, CODE.channel_width, CODE.channel_rows)
        tl.debug_barrier()
        out += word * CODE.bits
        if CODE.on_the_chip:
            _rounds_on_the_chip(numbers, columns, loopiness, entries, order, priors, given, resumed, out, left, CODE)
        else:
            _rounds_in_memory(numbers, columns, loopiness, entries, order, priors, given, resumed, out, left, CODE)
