"""Formats that are rows of whole or real numbers, and give their own counts."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain

from graphkiln.runtime.errors import GraphkilnWarning, InputError
from graphkiln.runtime.readers.text.cells import is_missing, number
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.tables import HEADER_WITHIN, Row, Table, is_comment, number_table

_NUMERIC = re.compile(r"[(\[]*[+\-\N{MINUS SIGN}]?\.?\d")
# What an instrument or a script writes in place of a row.
_FAILURE = re.compile(r"(?i:err(or)?|fail(ed|ure)?|time ?out|invalid|missing|overflow|none)(\s*[:\d(].*)?|(ERR|FAIL).*")


def rows(file: File) -> Iterator[Row]:
    """The file's rows, without comments, empty rows, or a title above the first row."""
    table = number_table(file)
    _, first = skip_titles(table)
    return chain(first, later_rows(table))


def later_rows(table: Table) -> Iterator[Row]:
    return (row for line in table.lines if not is_comment(line[1]) and (row := table.row(line)).fields)


def skip_titles(table: Table) -> tuple[list[Row], list[Row]]:
    """The lines of words at the top, and the row after them if there is one."""
    titles: list[Row] = []
    for row in later_rows(table):
        if len(titles) == HEADER_WITHIN or not is_title(row.fields):
            return titles, [row]
        titles.append(row)
    return titles, []


def is_title(fields: list[str]) -> bool:
    """Whether the line is mostly words, and different ones. A faulty row of numbers must not pass for a title."""
    words = re.findall(r"[^,;|\t]+", ",".join(fields[:1000])) or [""]  # It may have another separator.
    data = [bool(_NUMERIC.match(word)) or is_missing(word) or number(word) is not None for word in words]
    alike = 2 * len(set(words)) <= len(words)
    return not (data[0] or alike or _FAILURE.fullmatch(words[0])) and 2 * sum(data) < len(words)


class Numbers:
    """Rows as one stream of numbers, for formats in which line breaks mean nothing. Errors still name the line."""

    def __init__(self, file: File, *sources: Iterable[Row]) -> None:
        self.file = file
        self._rows = chain(*sources)
        self._row, self._used = Row(file, 0, []), 0

    def reals(self, count: int, what: str, low: float, high: float = math.inf) -> list[float]:
        """The next `count` numbers. Minus infinity is allowed if it is `low`."""
        return [value for _, values in self._take(count, what, low, high, padded=False) for value in values]

    def integers(
        self, count: int, what: str, low: int, high: int, *, distinct: bool = False, padded: bool = False
    ) -> list[int]:
        """`padded` passes over zeros."""
        seen, found = set[float](), list[int]()
        for row, values in self._take(count, what, low, high, padded=padded):
            for value in values:
                if not value.is_integer():
                    raise row.error(f"found {value:g} in {what}, where a whole number should be; correct it")
                if distinct and value in seen:
                    raise row.error(f"{what} lists {value:.0f} twice; correct it, or its length")
                seen.add(value)
            found += map(int, values)
        return found

    def finish(self, last: str, *, padded: bool = False) -> None:
        while self._advance():
            for value in self._next(1000):
                if value or not padded:
                    raise self._row.error(f"{value:g} follows {last}; remove it, or correct the counts before it")

    def pass_over_the_rest(self, last: str) -> None:
        """Skip any further lines of numbers with a warning, since other readers of the format skip them too.

        More numbers on the line of the `last` part are refused, since that part would have been misread.
        """
        if self._used < len(self._row.fields):
            self.finish(last)
        if self._advance():
            [value], place = self._next(1), self._row.place
            note = f"{place}: passing over {value:g} and all after it, since the file's counts end with {last}"
            while self._advance():  # Words, such as those that start a second model, are refused.
                self._next(1000, infinite=True)
            warnings.warn(note, GraphkilnWarning, stacklevel=2)

    def _advance(self) -> bool:
        """Whether a number is left."""
        while self._used >= len(self._row.fields):
            if (row := next(self._rows, None)) is None:
                return False
            self._row, self._used = row, 0
        return True

    def _next(self, most: int, *, infinite: bool = False) -> list[float]:
        self._used += most
        return self._row.reals(self._used - most, self._used, infinite=infinite)

    def _take(
        self, count: int, what: str, low: float, high: float, *, padded: bool
    ) -> Iterator[tuple[Row, list[float]]]:
        while count:
            if not self._advance():
                raise InputError(f"{self.file} ends before {what}; is it cut off?")
            values = [value for value in self._next(count, infinite=low == -math.inf) if value or not padded]
            for value in values:
                if not low <= value <= high or value == math.inf:
                    allowed = f"{low:,.0f}" if low == high else f"{low:,.0f} to {high:,.0f}"
                    raise self._row.error(f"found {value:.15g} in {what}, where {allowed} is allowed; correct it")
            count -= len(values)
            yield self._row, values
