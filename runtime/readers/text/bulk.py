"""Reads millions of numbers quickly, as arrays. For an error's message, `Numbers` reads the place again."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.numbers import Numbers
from graphkiln.runtime.readers.text.quotes import Line
from graphkiln.runtime.readers.text.records import attempt
from graphkiln.runtime.readers.text.tables import Row

_BLOCK = 1 << 18  # Characters.


class Bulk:
    def __init__(self, file: File, lines: Iterator[Line]) -> None:
        self.file, self._lines = file, lines
        self._blocks: deque[tuple[list[Line], np.ndarray]] = deque()
        self._used = 0  # How many of the first block's numbers have been used.

    def ahead(self, count: int) -> np.ndarray:
        """The next numbers. NaN stands for what is no number, and for those that the file lacks."""
        missing = self._used + count - sum(len(values) for _, values in self._blocks)
        while missing > 0 and (block := self._block()):
            self._blocks.append((block, values := self._parsed(block)))
            missing -= len(values)
        parts = [*(values for _, values in self._blocks), np.full(max(0, missing), np.nan)]
        return np.concatenate(parts)[self._used : self._used + count]

    def skip(self, count: int) -> None:
        self._used += count
        while self._blocks and len(self._blocks[0][1]) < self._used:
            self._used -= len(self._blocks.popleft()[1])

    def one_by_one(self, start: int = 0) -> Numbers:
        """A slower reader for the rest, from `start` numbers ahead. Nothing can be read in bulk afterwards."""
        lines = chain(*(block for block, _ in self._blocks), self._lines)
        numbers = Numbers(self.file, (Row(self.file, number, text.split()) for number, text in lines))
        numbers.reals(self._used + start, "its end", -math.inf)
        return numbers

    def _block(self) -> list[Line]:
        block, size = [], 0
        for line in self._lines:
            block.append(line)
            if (size := size + len(line[1]) + 1) > _BLOCK:
                break
        return block

    def _parsed(self, block: list[Line]) -> np.ndarray:
        row = Row(self.file, 0, " ".join([text for _, text in block]).split())
        try:
            return np.array(row.reals(infinite=True))
        except InputError:
            each = (attempt(lambda k: row.reals(k, k + 1, infinite=True)[0], k) for k in range(len(row.fields)))
            return np.array([np.nan if isinstance(value, InputError) else value for value in each])
