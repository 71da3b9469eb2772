"""The FGNN paper's channel: Gaussian noise with occasional bursts (section 4.2).

With g = 10^(snr_db / 20), bit t is received as g (2t - 1) + N(0, 1); with the burst probability it also
gets N(0, (g burst)^2). The receiver knows g but not the bursts, so its LLR is 2 g y.
"""

from pathlib import Path

import numpy as np

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec

BURST_PROBABILITY = 0.05
_LARGEST_ENCODED = 20_000_000  # The most bits times checks to encode, since the encoder's matrix is dense.


def capacity_db(code: Code) -> float:
    """The SNR at which a Gaussian channel's capacity is the design rate of the bits sent: 0 dB for rate 1/2."""
    rate = (code.bits - len(code.checks)) / max(1, code.bits - len(code.punctured))
    return float(10 * np.log10(4 ** np.clip(rate, 0.1, 1) - 1))


def transmit(
    code: Code,
    words: int,
    snr_db: float | np.ndarray,
    burst: float | np.ndarray,
    rng: np.random.Generator,
    probability: float = BURST_PROBABILITY,
) -> tuple[np.ndarray, np.ndarray]:
    """Random codewords (words, n) and their received LLRs. A level is one number, or one a word (words, 1).

    A long code sends the all-zero word. That stands for any other, since the channel and the decoders are symmetric.
    """
    sent = np.zeros((words, code.bits), np.uint8)
    if code.bits * len(code.checks) <= _LARGEST_ENCODED:
        sent = code.encode(rng.integers(0, 2, (words, len(code.message_bits))))
    g = 10 ** (snr_db / 20)
    bursts = (rng.random(sent.shape) < probability) * g * burst * rng.standard_normal(sent.shape)
    received = g * (2.0 * sent - 1) + rng.standard_normal(sent.shape) + bursts
    received[:, list(code.punctured)] = 0
    return sent, 2 * g * received


def mixture_llr(llr: np.ndarray, snr_db: float, burst: float, probability: float) -> np.ndarray:
    """The true LLRs, for a receiver that knows how likely and how strong the bursts are."""
    g = 10 ** (snr_db / 20)
    received, variances = llr / (2 * g), np.array([1, 1 + (g * burst) ** 2])[:, None, None]
    with np.errstate(divide="ignore"):
        weights = np.log([1 - probability, probability])[:, None, None] - np.log(variances) / 2
    one, zero = (np.logaddexp(*(weights - (received - mean) ** 2 / (2 * variances))) for mean in (g, -g))
    return np.asarray(one - zero)


def read_recorded(code: Code, llrs: str, sent: str) -> tuple[np.ndarray, np.ndarray]:
    """A user's own channel: the words sent, which are all zeros if no file is given, and the LLRs received."""
    codec = DecoderCodec(code)

    def read(path: str) -> np.ndarray:
        rows = []
        for record in codec.read(Path(path), ReadOptions({"llr": True})):
            with located(record.place):
                rows.append(codec.accept(record.item).llr)
        return np.array(rows)

    llr = read(llrs)
    words = read(sent) if sent else np.zeros(llr.shape)
    if words.shape != llr.shape or not np.isin(words, (0, 1)).all() or code.syndrome(words > 0).any():
        raise InputError(f"{sent} must hold one codeword, in 0 and 1, for each of the {len(llr)} rows of {llrs}")
    if (wrong := np.mean((llr > 0) != words)) > 0.4:
        raise InputError(
            f"{llrs}: {wrong:.0%} of the signs are wrong. LLRs are log p(1)/p(0); and unless the all-zero word "
            "was sent, give the words with --set sent=FILE"
        )
    return words.astype(np.uint8), llr
