"""Classical decoders, as baselines. An LLR is a bit's log-likelihood ratio, log p(1)/p(0)."""

from collections.abc import Callable

import numpy as np

from graphkiln.runtime.items.code import Code

_ALMOST_ONE = 1 - 1e-15
_MIN_SUM_SCALE = 0.75
_CHUNK = 200_000  # Messages at a time, so that they stay in the cache.

# A rule makes the checks' messages. It takes the arriving ones (words, edges), each check's first edge, and each
# edge's check.
Rule = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def sum_product(code: Code, llr: np.ndarray, iterations: int = 50) -> np.ndarray:
    """Flooding belief propagation, (words, n) -> posterior LLRs. A word stops once it is a codeword."""
    return _in_chunks(code, llr, iterations, _tanh_rule)


def min_sum(code: Code, llr: np.ndarray, iterations: int = 50) -> np.ndarray:
    """Like `sum_product`, with the usual scaled minimum in place of the tanh rule."""
    return _in_chunks(code, llr, iterations, _minimum_rule)


def _tanh_rule(arriving: np.ndarray, starts: np.ndarray, check: np.ndarray) -> np.ndarray:
    t = np.tanh(arriving / 2)
    t = np.where(np.abs(t) < 1e-9, 1e-9, t)
    others = np.multiply.reduceat(t, starts, axis=1)[:, check] / t
    return 2 * np.arctanh(others.clip(-_ALMOST_ONE, _ALMOST_ONE))


def _minimum_rule(arriving: np.ndarray, starts: np.ndarray, check: np.ndarray) -> np.ndarray:
    size, sign = np.abs(arriving), np.where(arriving < 0, -1.0, 1.0)
    least = np.minimum.reduceat(size, starts, axis=1)[:, check]
    is_least = size == least
    alone = is_least & (np.add.reduceat(is_least, starts, axis=1, dtype=int)[:, check] == 1)
    second = np.minimum.reduceat(np.where(is_least, 1e30, size), starts, axis=1)[:, check]
    return _MIN_SUM_SCALE * np.where(alone, second, least) * sign * np.multiply.reduceat(sign, starts, axis=1)[:, check]


def _in_chunks(code: Code, llr: np.ndarray, iterations: int, rule: Rule) -> np.ndarray:
    step = max(1, _CHUNK // sum(map(len, code.checks)))
    # The rules are written for log p(0)/p(1).
    return -np.concatenate([_flood(code, -llr[k : k + step], iterations, rule) for k in range(0, len(llr), step)])


def _flood(code: Code, prior: np.ndarray, iterations: int, rule: Rule) -> np.ndarray:
    sizes = [len(check) for check in code.checks]
    bit, check = np.concatenate(code.checks), np.repeat(np.arange(len(sizes)), sizes)
    starts, by_bit = np.cumsum([0, *sizes[:-1]]), np.argsort(bit, kind="stable")
    checked, bit_starts = np.unique(bit[by_bit], return_index=True)

    belief, active = prior.copy(), np.arange(len(prior))
    to_bits = np.zeros((len(prior), len(bit)))
    for _ in range(iterations):
        unsolved = code.syndrome(belief[active] < 0).any(axis=1)
        active, to_bits = active[unsolved], to_bits[unsolved]
        if not len(active):
            break
        to_bits = rule(belief[active][:, bit] - to_bits, starts, check)
        updated = prior[active]
        updated[:, checked] += np.add.reduceat(to_bits[:, by_bit], bit_starts, axis=1)
        belief[active] = updated
    return belief
