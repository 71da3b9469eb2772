"""CSV files with named columns, as people and spreadsheets save them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.files import File
from graphkiln.runtime.records import normal

_HEADER_WITHIN = 20  # Lines.


def read_columns(
    file: File, is_header: Callable[[Sequence[str]], bool], wanted: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells by column. The header is the first line that passes, with any separator."""
    lines = file.lines()
    first = list(islice(lines, _HEADER_WITHIN))
    start, separator = _find_header(file, [line for _, line in first], is_header, wanted)
    rest = (line for _, line in chain(first[start:], lines))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        header = [name.strip() for name in next(reader)]
        named = [normal(name) for name in header if name]
        if len(set(named)) < len(named):
            twice = next(name for name in named if named.count(name) > 1)
            raise InputError(f"{file}, line {start + 1}: two columns are called {twice!r}; rename one")
        for cells in ([cell.strip() for cell in row] for row in reader):
            place = f"{file}, line {start + reader.line_num}"
            if not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells under {len(header)} columns; quote any that has a {separator!r}"
                )
            cells += [""] * (len(header) - len(cells))
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(f"{file}, line {start + reader.line_num}: not valid CSV ({error}); check its quotes") from None


def _find_header(
    file: File, lines: list[str], is_header: Callable[[Sequence[str]], bool], wanted: str
) -> tuple[int, str]:
    found = []
    for number, line in enumerate(lines):
        for separator in ",;\t|":
            cells = [cell.strip().strip('"') for cell in line.split(separator)]
            if is_header(cells):
                found.append((sum(map(bool, cells)), -number, separator == ",", separator))
    if not found:
        shown = f"it starts {lines[0].strip()[:80]!r}" if lines else "it is empty"
        raise InputError(f"{file} has no header with {wanted}; {shown}")
    _, number, _, separator = max(found)  # A title may pass too, but has fewer cells.
    return -number, separator
