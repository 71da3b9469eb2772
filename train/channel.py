"""The FGNN paper's channel: Gaussian noise with occasional bursts (section 4.2).

With g = 10^(snr_db / 20), bit t is received as g (2t - 1) + N(0, 1); with the burst probability it also
gets N(0, (g burst)^2). The receiver knows g but not the bursts, so its LLR is 2 g y.
"""

import numpy as np

from graphkiln.runtime.decoding.code import Code

BURST_PROBABILITY = 0.05


def transmit(
    code: Code,
    words: int,
    snr_db: float | np.ndarray,
    burst: float | np.ndarray,
    rng: np.random.Generator,
    probability: float = BURST_PROBABILITY,
) -> tuple[np.ndarray, np.ndarray]:
    """Random codewords (words, n) and their received LLRs. A level is one number, or one a word (words, 1)."""
    sent = code.encode(rng.integers(0, 2, (words, len(code.message_bits))))
    g = 10 ** (snr_db / 20)
    bursts = (rng.random(sent.shape) < probability) * g * burst * rng.standard_normal(sent.shape)
    received = g * (2.0 * sent - 1) + rng.standard_normal(sent.shape) + bursts
    return sent, 2 * g * received
