"""CSV files with named columns, as people and spreadsheets save them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.text.files import File
from graphkiln.runtime.text.records import normal

_HEADER_WITHIN = 20  # Lines.


def read_columns(
    file: File, is_header: Callable[[Sequence[str]], bool], wanted: str
) -> Iterator[tuple[str, dict[str, str] | InputError]]:
    """Each row's place, and its cells by column or what is wrong with them. Any separator will do."""
    lines = file.lines()
    first = list(islice(lines, _HEADER_WITHIN))
    start, separator = _find_header(file, [line for _, line in first], is_header, wanted)
    rest = (line for _, line in chain(first[start:], lines))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        header = [name.strip() for name in next(reader)]
        while not header[-1]:
            header.pop()
        named = [normal(name) for name in header if name]
        if len(set(named)) < len(named):
            twice = next(name for name in named if named.count(name) > 1)
            raise InputError(f"{file}, line {start + 1}: two columns are called {twice!r}; rename one")
        for cells in ([cell.strip() for cell in row] for row in reader):
            place = f"{file}, line {start + reader.line_num}"
            if not any(cells) or (cells[: len(header)] == header and not any(cells[len(header) :])):
                continue
            if any(cells[len(header) :]):
                remedy = f"quote any that has a {separator!r}"
                yield place, InputError(f"{len(cells)} cells under {len(header)} columns; {remedy}")
                continue
            cells += [""] * (len(header) - len(cells))
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(f"{file}, line {start + reader.line_num}: not valid CSV ({error}); check its quotes") from None


def _find_header(
    file: File, lines: list[str], is_header: Callable[[Sequence[str]], bool], wanted: str
) -> tuple[int, str]:
    """The first line that passes. A title may pass too, but then the header follows it at once."""
    found: list[tuple[int, int, bool, str]] = []
    for number, line in enumerate(lines):
        passing = [(cells, separator) for separator in ",;\t|" if is_header(cells := _cells(line, separator))]
        if found and not passing and line.strip(",;\t| \n"):
            break
        found += [(sum(map(bool, cells)), -number, separator == ",", separator) for cells, separator in passing]
    if not found:
        shown = f"it starts {lines[0].strip()[:80]!r}" if lines else "it is empty"
        raise InputError(f"{file} has no header with {wanted}; {shown}")
    _, number, _, separator = max(found)
    return -number, separator


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []
