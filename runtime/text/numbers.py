"""Text files of numbers, as people and spreadsheets save them.

Blank lines and lines that start with # are skipped, and so is a title or header above the first row.
Fields are separated by semicolons, tabs, commas or spaces; with the first two, a comma is a decimal mark.
"""

import csv
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.text.files import File

_MOST_TITLE_LINES = 5
# How spreadsheets, R and Python write a value that is missing. These are bad data, never a comment or a title.
_MISSING = re.compile(r"#(n/a|div/0!|value!|num!|ref!|name\?|null!|#+)|n/?a|null|none", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


@dataclass(slots=True)
class Row:
    file: File
    number: int
    fields: list[str]

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.number}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def reals(self, start: int = 0, stop: int | None = None) -> list[float]:
        values = [_number(field) for field in self.fields[start:stop]]
        for field, value in zip(self.fields[start:stop], values, strict=True):
            if value is None or not math.isfinite(value):
                found = repr(field[:40]) if field else "an empty field"
                raise self.error(f"expected a finite number, found {found}; correct or remove it")
            if value == 0 and "e" in field.lower() and _number(field.lower().partition("e")[0]):
                raise self.error(f"{field[:40]} is too small for a float, and would be read as 0; rescale it")
        return [value for value in values if value is not None]

    def integers(self, start: int = 0, stop: int | None = None) -> list[int]:
        fields = self.fields[start:stop]
        if "".join(fields).isdecimal() and all(0 < len(field) < 16 for field in fields):
            return list(map(int, fields))
        values = self.reals(start, stop)
        for field, value in zip(fields, values, strict=True):
            if not value.is_integer() or abs(value) > 2**53:
                raise self.error(f"expected a whole number, found {field[:40]!r}; correct it")
        return list(map(int, values))

    def expect(self, count: int, what: str) -> "Row":
        if len(self.fields) != count:
            found = " ".join(self.fields)[:60]
            raise self.error(f"expected {what}, found {len(self.fields)} fields: {found!r}; correct the line")
        return self


def rows(file: File) -> Iterator[Row]:
    titles = 0
    for number, line in file.lines():
        fields = _split(line)
        if not fields or _is_comment(fields):
            continue
        if titles < _MOST_TITLE_LINES and _is_title(fields):
            titles += 1
            continue
        titles = _MOST_TITLE_LINES
        yield Row(file, number, fields)


class Numbers:
    """Rows as one stream of numbers, for formats in which line breaks mean nothing. Errors still name the line."""

    def __init__(self, file: File, *sources: Iterable[Row]) -> None:
        self.file = file
        self._stream = ((row, value) for source in sources for row in source for value in row.reals())

    def reals(self, count: int, what: str, low: float, high: float = math.inf) -> list[float]:
        return [value for _, value in self._take(count, what, low, high, padded=False)]

    def integers(
        self, count: int, what: str, low: int, high: int, *, distinct: bool = False, padded: bool = False
    ) -> list[int]:
        """`padded` passes over zeros."""
        values: dict[int, None] = {}
        found = []
        for row, value in self._take(count, what, low, high, padded=padded):
            if not value.is_integer():
                raise row.error(f"found {value:g} in {what}, where a whole number should be; correct it")
            if distinct and value in values:
                raise row.error(f"{what} lists {value:.0f} twice; correct it, or its length")
            values[int(value)] = None
            found.append(int(value))
        return found

    def finish(self, last: str, *, padded: bool = False) -> None:
        for row, value in self._stream:
            if value or not padded:
                raise row.error(f"{value:g} follows {last}; remove it, or correct the counts before it")

    def _take(self, count: int, what: str, low: float, high: float, *, padded: bool) -> Iterator[tuple[Row, float]]:
        while count:
            row, value = next(self._stream, (None, 0.0))
            if row is None:
                raise InputError(f"{self.file} ends before {what}; is it cut off?")
            if padded and not value:
                continue
            if not low <= value <= high:
                allowed = f"{low:.0f}" if low == high else f"{low:.0f} to {high:.0f}"
                raise row.error(f"found {value:g} in {what}, where {allowed} is allowed; correct it")
            count -= 1
            yield row, value


def read_table(file: File, *, whole: bool, width: int | None = None) -> tuple[np.ndarray, list[int]]:
    """A file of equally long rows as a matrix, and each row's line number."""
    values: list[list[int] | list[float]] = []
    numbers = []
    for row in rows(file):
        width = width or len(row.fields)
        row.expect(width, "one number" if width == 1 else f"{width} numbers")
        values.append(row.integers() if whole else row.reals())
        numbers.append(row.number)
    return np.array(values, np.int64 if whole else np.float64).reshape(len(values), width or 0), numbers


def is_missing(cell: object) -> bool:
    return cell is None or str(cell).strip().lower() in ("", "nan", "-", "?") or bool(_MISSING.fullmatch(str(cell)))


def real_cell(cell: object, column: str) -> float:
    """One cell of a table; NaN if its value is missing."""
    if type(cell) is float and not math.isinf(cell):
        return cell
    if is_missing(cell):
        return math.nan
    text = str(cell).strip()
    if _THOUSANDS.fullmatch(text) and text.count(",") == 1 and "." not in text:
        raise InputError(f"{column} is {text!r}, where the comma may be a decimal mark or not; write it with a point")
    value = _number(text.replace(",", "" if _THOUSANDS.fullmatch(text) else "."))
    if value is None or not math.isfinite(value):
        raise InputError(f"{column} is {text[:40]!r}, not a finite number; correct it, or leave it empty")
    return value


def _split(line: str) -> list[str]:
    line = line.strip()
    if '"' in line and ";" not in line and "\t" not in line and "," in line:
        # A comma inside quotes is a decimal mark, unless it could separate thousands: then it is reported.
        cells = [c if _THOUSANDS.fullmatch(c) else c.replace(",", ".") for c in _quoted_cells(line)]
    elif ";" in (line := line.replace('"', "")) or ("\t" in line and "," in line and ",\t" not in line):
        cells = line.replace(",", ".").split(";" if ";" in line else "\t")
    elif "," in line:
        cells = line.split(",")
    else:
        return line.split()
    while cells and not cells[-1].strip():  # Spreadsheets pad short rows.
        cells.pop()
    return [field for cell in cells for field in cell.split() or [""]]


def _quoted_cells(line: str) -> list[str]:
    try:
        return next(csv.reader([line], skipinitialspace=True))
    except csv.Error:
        return [line]


def _is_comment(fields: list[str]) -> bool:
    ruler = not "".join(fields).strip("#") or (fields[0].startswith("##") and not any(map(_number, fields)))
    return fields[0].startswith("#") and (ruler or not _MISSING.fullmatch(fields[0]))


def _number(field: str) -> float | None:
    try:
        return None if "_" in field else float(field.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _is_title(fields: list[str]) -> bool:
    """Mostly words. A row of numbers with one bad field is no title, and is reported."""
    data = [_number(field) is not None or bool(_MISSING.fullmatch(field)) for field in fields]
    return not data[0] and not fields[0][:1].isdigit() and 2 * sum(data) < len(fields)
