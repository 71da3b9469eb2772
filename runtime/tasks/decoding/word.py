"""The decoder's input type."""

from dataclasses import dataclass
from typing import Any

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks import arrays


@dataclass(frozen=True, eq=False)
class Word:
    """One received word, as a log-likelihood ratio log p(1)/p(0) for each bit."""

    llr: Any

    def __post_init__(self) -> None:
        llr = arrays.reals("the word", self.llr)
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
