"""The decoder's input type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items import arrays
from graphkiln.runtime.items.llr_scale import is_usual, rescaled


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
        read = llr if type(self) is not Word or is_usual(llr) else rescaled(_no_bits(llr), whole=True)
        vars(self).update(llr=llr, _read=read)  # Compiled code reads `_read`.

    @classmethod
    def received(cls, values: Any, snr_db: float) -> "Word":
        """From channel values: bit t was sent as g (2t - 1), g = 10^(snr_db / 20), into unit noise."""
        if not -100 <= snr_db <= 100:
            raise InputError(f"the SNR is {snr_db} dB; give one between -100 and 100")
        return cls(2 * 10 ** (snr_db / 20) * _no_bits(arrays.reals("the word", values)))


@dataclass(frozen=True, eq=False)
class OneRound(Word):
    """For the parity check: only the round of this number, from 1, is run, and it starts from these messages."""

    messages: Any
    number: int


def as_read(word: Word) -> np.ndarray:
    """The word's LLRs as the recipe `decoder` reads them, which may be rescaled."""
    return np.asarray(vars(word)["_read"])


def _no_bits(values: np.ndarray) -> np.ndarray:
    if values.any() and not values.all() and ((values == 0) | (values == 1)).all():
        raise InputError(
            "the word has only 0s and 1s, and 0 stands for an erased bit; give hard decisions as -L for 0 and L for 1, "
            "where L = log((1 - p)/p) if a share p of them is wrong"
        )
    return values


def stacked(items: Sequence[Any], bits: int) -> np.ndarray | None:
    """The LLRs (words, bits), if there are items and all are plain words of that length."""
    rows = [vars(item)["_read"] for item in items if type(item) is Word and len(item.llr) == bits]
    return np.concatenate(rows).reshape(-1, bits) if rows and len(rows) == len(items) else None
