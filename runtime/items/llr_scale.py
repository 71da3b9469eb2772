"""Rescales LLRs that are too large or too small to be true, such as a 16-bit receiver's, to a size a decoder knows.

The size of a word is the geometric mean of its magnitudes. Zeros and the largest are left out, since they may be
punctured, shortened or saturated bits. Factors are powers of two, so that float32 and float64 agree.
"""

import numpy as np

SATURATED = 127.0  # A larger finite LLR is read as this one.
INFINITE = float(np.finfo(np.float32).max)  # A Word holds this for infinity.
USUAL_SQUARES = 1.0, 1024.0  # A word whose mean square lies between these is left as it is, at next to no cost.
SMALLEST, LARGEST = 0.2, 64.0  # True LLRs have these sizes at about -15 dB and at 15 dB.
FEWEST = 16  # The fewest values from which to judge a word. Fewer can be small, or alike, by chance.
# The new size: for a decoder that infers the scale of whole numbers, and for any other.
FIXED_POINT, TYPICAL = 16.0, 3.0


def is_usual(llr: np.ndarray) -> bool:
    return bool(USUAL_SQUARES[0] * len(llr) < llr @ llr < USUAL_SQUARES[1] * len(llr))


def rescaled(llr: np.ndarray, *, whole: bool) -> np.ndarray:
    if is_usual(llr):
        return llr
    size = np.abs(llr.astype(np.float32))
    finite = size < INFINITE
    inner = size[(size > 0) & (size < size[finite].max(initial=0))]
    if not len(inner):
        return llr
    level = np.log2(inner).mean()
    if not (level > np.log2(LARGEST) or (level < np.log2(SMALLEST) and len(inner) >= FEWEST)):
        return llr
    scaled = np.sign(llr) * size * 2.0 ** float(np.round(np.log2(FIXED_POINT if whole else TYPICAL) - level))
    return np.where(finite, (scaled.round() if whole else scaled).clip(-SATURATED, SATURATED), llr)
