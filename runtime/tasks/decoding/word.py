"""The decoder's input type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks import arrays


@dataclass(frozen=True, eq=False)
class Word:
    """One received word, as a log-likelihood ratio log p(1)/p(0) for each bit.

    A bit that is known may be infinite, which is kept as the largest float32. A punctured one is 0.
    """

    llr: Any

    def __post_init__(self) -> None:
        llr = arrays.reals("the word", self.llr, infinite=True)
        if llr.ndim != 1:
            raise InputError(f"a word is one row of values, but this has shape {llr.shape}; pass each row")
        llr.flags.writeable = False
        object.__setattr__(self, "llr", llr)

    @classmethod
    def received(cls, values: Any, snr_db: float) -> "Word":
        """From channel values: bit t was sent as g (2t - 1), g = 10^(snr_db / 20), into unit noise."""
        if not -100 <= snr_db <= 100:
            raise InputError(f"the SNR is {snr_db} dB; give one between -100 and 100")
        return cls(2 * 10 ** (snr_db / 20) * arrays.reals("the word", values))


@dataclass(frozen=True, eq=False)
class OneRound(Word):
    """For the parity check: only the round of this number, from 1, is run, and it starts from these messages."""

    messages: Any
    number: int


def stacked(items: Sequence[Any], bits: int) -> np.ndarray | None:
    """The LLRs (words, bits), if there are items and all are plain words of that length."""
    rows = [item.llr for item in items if type(item) is Word and len(item.llr) == bits]
    return np.concatenate(rows).reshape(-1, bits) if rows and len(rows) == len(items) else None
