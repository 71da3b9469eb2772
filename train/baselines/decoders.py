"""Classical decoders. LLRs are log p(1)/p(0)."""

import numpy as np

from graphkiln.runtime.decoding.code import Code

_ALMOST_ONE = 1 - 1e-15


def sum_product(code: Code, llr: np.ndarray, iterations: int = 50) -> np.ndarray:
    """Flooding belief propagation, (words, n) -> posterior LLRs. A word stops once it is a codeword."""
    sizes = [len(check) for check in code.checks]
    bit, check = np.concatenate(code.checks), np.repeat(np.arange(len(sizes)), sizes)
    starts, by_bit = np.cumsum([0, *sizes[:-1]]), np.argsort(bit, kind="stable")
    checked, bit_starts = np.unique(bit[by_bit], return_index=True)

    prior = -llr  # The tanh rule is written for log p(0)/p(1).
    belief, active = prior.copy(), np.arange(len(llr))
    to_bits = np.zeros((len(llr), len(bit)))
    for _ in range(iterations):
        unsolved = code.syndrome(belief[active] < 0).any(axis=1)
        active, to_bits = active[unsolved], to_bits[unsolved]
        if not len(active):
            break
        t = np.tanh((belief[active][:, bit] - to_bits) / 2)
        t = np.where(np.abs(t) < 1e-9, 1e-9, t)
        others = np.multiply.reduceat(t, starts, axis=1)[:, check] / t
        to_bits = 2 * np.arctanh(others.clip(-_ALMOST_ONE, _ALMOST_ONE))
        updated = prior[active]
        updated[:, checked] += np.add.reduceat(to_bits[:, by_bit], bit_starts, axis=1)
        belief[active] = updated
    return -belief
