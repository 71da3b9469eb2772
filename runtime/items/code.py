"""A binary linear code, given by its parity checks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.tanner import Tanner


@dataclass(frozen=True)
class Code:
    """`checks[c]` lists the bits, from 0, whose sum is even. Checks may depend on each other."""

    bits: int
    checks: tuple[tuple[int, ...], ...]
    punctured: tuple[int, ...] = ()  # The bits that are never sent.

    def __post_init__(self) -> None:
        if not self.checks or not all(self.checks):
            raise InputError("a code needs at least one check, and each check at least one bit")
        if not all(0 <= bit < self.bits for check in (*self.checks, self.punctured) for bit in check):
            raise InputError(f"a check names a bit outside 0 to {self.bits - 1}")
        limits.check_limit("bits times checks", self.bits * len(self.checks), 100 * limits.TABLE_ENTRIES)

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """All checks' bits in a row, and where each check starts."""
        return np.concatenate(self.checks), np.cumsum([0, *map(len, self.checks[:-1])])

    @cached_property
    def tanner(self) -> Tanner:
        members, starts = self._edges
        return Tanner.of(self.bits, members, np.diff(starts, append=len(members)))

    @property
    def scaled_degrees(self) -> tuple[np.ndarray, np.ndarray]:
        """The degrees of the bits and of the checks, on the log scale on which the decoder reads them."""
        bits, checks = np.bincount(self._edges[0], minlength=self.bits), np.array([*map(len, self.checks)])
        return 2 * np.log((bits + 1) / 4), np.log(checks / 6)

    def unpunctured(self, llr: np.ndarray) -> np.ndarray:
        """The LLRs of the bits that were sent, with a 0 for each of the others."""
        word = np.zeros(self.bits)
        word[np.setdiff1d(np.arange(self.bits), self.punctured)] = llr
        return word

    def syndrome(self, words: np.ndarray) -> np.ndarray:
        """(..., bits) of 0 and 1 to (..., checks): 1 where a check is broken."""
        members, starts = self._edges
        return np.bitwise_xor.reduceat(words[..., members], starts, axis=-1)

    @cached_property
    def _reduced(self) -> tuple[np.ndarray, np.ndarray]:
        """Gauss-Jordan elimination over GF(2): the pivot bits, and their rows, packed.

        Pivots are taken from the last bit down, so the message leads the word wherever the code allows.
        """
        rows = np.zeros((len(self.checks), (self.bits + 7) // 8), np.uint8)
        for row, check in zip(rows, self.checks, strict=True):
            row[:] = np.packbits(np.bincount(check, minlength=self.bits) & 1)
        pivots: list[int] = []
        for bit in reversed(range(self.bits)):
            rank = len(pivots)
            ones = np.flatnonzero(rows[:, bit // 8] & (128 >> bit % 8))
            if len(ones) and ones[-1] >= rank:
                pivot = rows[ones[-1]].copy()
                rows[ones] ^= pivot
                rows[ones[-1]], rows[rank] = rows[rank], pivot
                pivots.append(bit)
        return np.array(pivots), rows[: len(pivots)]

    @cached_property
    def message_bits(self) -> np.ndarray:
        """The n - rank positions at which `encode` places the message."""
        last = [*{max(check) for check in self.checks}]  # If all differ, as in a staircase, they are the pivots.
        return np.setdiff1d(np.arange(self.bits), last if len(last) == len(self.checks) else self._reduced[0])

    @cached_property
    def _parity_matrix(self) -> np.ndarray:
        return np.unpackbits(self._reduced[1], axis=1)[:, self.message_bits].T.astype(np.float32)

    def encode(self, messages: np.ndarray) -> np.ndarray:
        """(words, message bits) to (words, bits) codewords."""
        words = np.empty((len(messages), self.bits), np.uint8)
        words[:, self.message_bits] = messages
        words[:, self._reduced[0]] = messages.astype(np.float32) @ self._parity_matrix % 2
        return words
