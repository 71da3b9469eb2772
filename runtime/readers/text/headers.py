"""Which columns of a table of numbers hold its values, by the headers that pandas, R and graphkiln write."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile, islice, tee

from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.readers.text.cells import is_missing, number
from graphkiln.runtime.readers.text.numbers import later_rows, skip_titles
from graphkiln.runtime.readers.text.records import field_name
from graphkiln.runtime.readers.text.tables import Row, Table, is_comment

_INDEX = re.compile(r"|unnamed: ?\d+|index|\.\.\.1", re.IGNORECASE)
_NUMBERED = re.compile(r"(\D*)(\d{1,9})([\])]?)")
# A number in a cell that is none, as in np.float64(1.5), >127 and llr=-3; but not in a name, such as PM2.5 or bit 0.
_VALUE = re.compile(r"(?<![\w.])\d*[.,]\d|[=<>~]\s*[+-]?\d|\w\([+-]\d|^\W*\d+\W*$")
_SURELY_A_HEADER = 16  # So many values in a row do not count 1, 2, 3 by chance.


@dataclass(frozen=True)
class Header:
    names: list[str] = field(default_factory=list)  # As written.
    width: int = 0  # The number of fields in a row under the header.
    values: list[int] | None = None  # The columns that hold values; None if all do.
    id: int | None = None

    def pick(self, row: Row) -> Row:
        if self.values is None:
            return row
        if len(row.fields) > self.width:
            row.expect(self.width, f"{self.width} fields, as in the header")
        cells = row.fields + [""] * (self.width - len(row.fields))
        return Row(row.file, row.number, [cells[k] for k in self.values], row.decimal_comma)

    def rows(self, table: Table, *, empty: bool = False) -> Iterator[Row]:
        """The table's rows, without the repeated headers of joined files. Under an id column, #1 is an id."""
        for line in table.lines:
            row, comment = table.row(line), is_comment(line[1])
            if comment and self.id == 0 and len(row.fields) == self.width:
                comment = not re.match(r"#\w", row.fields[0])
            if not comment and (row.fields != self.names if row.fields else empty):
                yield row

    def is_another(self, row: Row) -> bool:
        """Whether the row only numbers the columns: as a header's second line, or the header of a joined file."""
        width, last = len(row.fields), number(row.fields[-1]) or 0
        if width < _SURELY_A_HEADER or last not in (width - 2, width - 1, width) or number(row.fields[-2]) != last - 1:
            return False
        if (found := _counts_up(row.fields)) and self.values and self.values != sorted(self.values):
            raise row.error("this header has the columns in another order than the first; pass the files separately")
        return found


def read_header(table: Table, *, items: bool) -> tuple[Header, Table]:
    """The header, and the table under it.

    With `items`, a row is one vector, whose length the caller checks. Then a header may be bare numbers, and
    columns beside a numbered run, such as the id beside llr_0 to llr_95, are left out.
    """
    ahead, lines = tee(table.lines)
    top = replace(table, lines=ahead)
    titles, first = skip_titles(top)
    if items and first and _counts_up(first[0].fields):
        following = list(islice(later_rows(top), 1))
        width = len(_joined(first[0].fields))
        fits = any(len(row.fields) - width in (0, 1) and row.fields != first[0].fields for row in following)
        if width >= _SURELY_A_HEADER or fits:
            titles, first = [*titles, *first], following
    header, above = _find_header(titles, first, items) if first else (None, titles)
    for title in above if first else ():
        note = f"{title.place}: passing over {' '.join(title.fields[:20])[:60]!r}, which is taken for a title"
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    last = titles[len(above) - (header is None)].number if above or header else 0
    return header or Header(), replace(table, lines=dropwhile(lambda line: line[0] <= last, lines))


def _find_header(top: list[Row], first: list[Row], items: bool) -> tuple[Header | None, list[Row]]:
    """The header among the lines of words, and the titles above it. Any later line is a faulty row.

    A line of words is a faulty row too if it is as wide as a row and has a value in it.
    """
    numbered = next((k for k, line in enumerate(top) if _run(_joined(line.fields))), None)
    for k, line in enumerate(top):
        has_value = any(_VALUE.search(cell) or (cell and is_missing(cell)) for cell in line.fields)
        if numbered is None and has_value and len(line.fields) == len(first[0].fields):
            return None, top[:k]
        if numbered in (None, k) and (header := _header(line.fields, first, items)):
            return header, top[:k]
    return None, top


def _header(written: list[str], first: list[Row], items: bool) -> Header | None:
    """None if the line does not fit the row under it, and so is a title."""
    names, width = _joined(written), len(first[0].fields)
    run = _run(names)
    if run and width == len(names) + 1:  # R's write.table has no name for its row names.
        names, run = ["", *names], [k + 1 for k in run]
    if not run and width != len(names):
        return None
    own = field_name(names, "id") if items else None
    values = run if run and items else [k for k, name in enumerate(names) if not _INDEX.fullmatch(name) and name != own]
    everything = values == list(range(len(names)))
    return Header(written, len(names), None if everything else values, names.index(own) if own else None)


def _joined(names: list[str]) -> list[str]:
    """Rejoin names such as `bit 0`, which come apart where spaces are the separator."""
    return re.findall(r"[^\d\s]\S*(?: \d+\b)?", " ".join(names)) if _came_apart(names) else names


def _came_apart(names: list[str]) -> bool:
    return len(names) > 4 and names[-1].isdecimal() and names[-3].isdecimal() and names[-2] == names[-4]


def _run(names: list[str]) -> list[int]:
    """The columns whose names count up, as llr_0 to llr_95 do, in that order. Empty unless they are the majority."""
    families = defaultdict(list)
    for k, name in enumerate(names):
        value = number(name)  # numpy.savetxt writes 2 as 2.0e+00.
        if found := _NUMBERED.fullmatch(f"{value:.0f}" if value is not None and value.is_integer() else name):
            families[found[1].casefold(), found[3]].append((int(found[2]), k))
    largest: list[tuple[int, int]] = max(families.values(), key=len, default=[])
    run = sorted(largest)
    long = len(run) >= _SURELY_A_HEADER or (len(run) > 2 and run[0][0] < 2)
    counts = long and [n for n, _ in run] == list(range(run[0][0], run[0][0] + len(run)))
    return [k for _, k in run] if counts and 2 * len(run) > len(names) else []


def _counts_up(fields: list[str]) -> bool:
    """Whether a row that is mostly numbers is a header all the same: `,0,1,2`, `1,2,3` or `bit 0 bit 1 bit 2`."""
    names = _joined(fields)
    run = _run(names)
    others = set(range(len(names))) - set(run)
    ordered = run == sorted(run) or (len(run) >= _SURELY_A_HEADER and run == sorted(run, reverse=True))
    return bool(run) and ordered and not any(re.match(r"[+-]?\.?\d", names[k]) for k in others)
