"""The one reader of tables, of names or of numbers, as people and spreadsheets save them.

The separator and the decimal mark are settled once for a file, from its first lines.

In a table of named columns, the header settles the separator. In a table of numbers, most of the first 100 lines do.
The decimal mark is a point, unless those lines show a comma, as in 0,5. A number that could be read two ways is
refused: 1,234 among decimal points, or 1.234 among decimal commas.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from graphkiln.runtime.errors import UNDECODED, InputError
from graphkiln.runtime.readers.text.cells import AMBIGUOUS, is_ambiguous, is_missing, number
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.quotes import Line, joined_lines, split_cells
from graphkiln.runtime.readers.text.records import normal, repeated

HEADER_WITHIN = 20  # Lines.
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _SAMPLE_WIDTH = 100, 1 << 20, 1000
_PADDING = ",; \t\n"  # May end a row of numbers with spaces between them, as in MATLAB or from a spreadsheet.
_QUOTED = re.compile(r'"[^"]*"')
_DECIMAL = re.compile(r"(?<![\w.,])[+-]?\d*([.,])\d+(?![\d.,])")


@dataclass(slots=True)
class Row:
    file: File
    number: int
    fields: list[str]
    decimal_comma: bool = False

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.number}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def reals(self, start: int = 0, stop: int | None = None, *, infinite: bool = False) -> list[float]:
        """`infinite` takes infinity where it is spelt out."""
        fields = self.fields[start:stop]
        try:
            values, text = list(map(float, fields)), "".join(fields)
            tiny = 0 in values and "e-" in text.lower()
            if math.isfinite(sum(values)) and not (tiny or "_" in text or self.decimal_comma):
                return values
        except ValueError:
            pass
        return [self._real(field, infinite) for field in fields]

    def _real(self, field: str, infinite: bool) -> float:
        value = number(field, self.decimal_comma)
        if value is None or math.isnan(value) or (math.isinf(value) and (not infinite or field[-1].isdigit())):
            found = repr(field[:40]) if field else "an empty field"
            remedy = f", {AMBIGUOUS}" if is_ambiguous(field, self.decimal_comma) else "; correct or remove it"
            raise self.error(f"expected a finite number, found {found}{remedy}")
        if value == 0 and number(field.lower().partition("e")[0]):
            raise self.error(f"{field[:40]} is too small for a float, and would be read as 0; rescale it")
        return value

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
            found = " ".join(self.fields[:60])[:60]
            raise self.error(f"expected {what}, found {len(self.fields)} fields: {found!r}; correct the line")
        return self


@dataclass(frozen=True)
class Table:
    """`lines` are those not yet read. The separator " " stands for any run of spaces and tabs."""

    file: File
    lines: Iterator[Line]
    separator: str
    decimal_comma: bool

    def row(self, line: Line) -> Row:
        """Its fields, less the empty ones with which spreadsheets pad."""
        fields = _split(line[1], self.separator)
        if self.separator == " " and len(fields) == 1:  # The whole row was saved as one quoted cell.
            fields = fields[0].split()
        return Row(self.file, line[0], fields, self.decimal_comma)


def number_table(file: File, lines: Iterable[Line] | None = None) -> Table:
    """A table of numbers, with the separator that most of its first lines of numbers have."""
    first, rest = _sample(file.lines() if lines is None else lines)
    texts = [text[:_SAMPLE_WIDTH] for _, text in first if not is_comment(text)]
    numeric = [text for text in texts if sum(map(str.isdigit, text)) > sum(map(str.isalpha, text))] or texts
    votes = Counter(filter(None, map(_separator_of, numeric)))
    separator = max(votes, key=votes.__getitem__, default=" ")
    return Table(file, chain(first, rest), separator, _has_decimal_comma(numeric, separator, usual=separator == ";"))


def read_columns(
    file: File,
    find_keys: Callable[[Sequence[str]], Sequence[str]],
    wanted: str,
    is_key: Callable[[str], object] = lambda cell: False,
) -> Iterator[tuple[Row, dict[str, str] | InputError]]:
    """Each row, and its cells by column or what is wrong with them.

    The header is the line in which `find_keys` finds a column, and it settles the separator. A line whose cell in that
    column passes `is_key` is a row, wherever it stands.
    """
    first, rest = _sample(file.lines())
    start, separator = _find_header(file, [text for _, text in first[:HEADER_WITHIN]], find_keys, wanted)
    names = _split(first[start][1], separator)
    key = names.index(find_keys(names)[0])

    def is_row(cells: Sequence[str]) -> bool:
        return len(cells) > max(key, len(names) > 1) and bool(is_key(cells[key].strip()))

    for above, text in first[:start]:
        if not is_comment(text) and is_row(cells := _split(text, separator)) and len(cells) <= len(names):
            raise InputError(
                f"{file}, line {above}: this looks like a row, and the header is on line {first[start][0]}; "
                "move the header to the top, or start a title with #"
            )
    texts = [text[:_SAMPLE_WIDTH] for _, text in first[start + 1 :]]
    comma = _has_decimal_comma(texts, separator)
    lines = joined_lines(file, chain(first[start:], rest), separator, is_row)
    at, top = next(lines)
    head = Row(file, at, _split(top, separator))
    if twice := repeated(normal(name) for name in head.fields if name and UNDECODED not in name):
        raise head.error(f"two columns are called {twice!r}; rename one")
    header = head.fields
    if texts and top.startswith('"') and re.match(r'"\d+"', texts[0]):
        header = [""] * (len(_split(first[start + 1][1], separator)) == len(header) + 1) + header  # R's row names.
    # Leading columns without a name are an index. A later one may hold the `>` before a value.
    header = [name or f"column {k + 1}" * any(header[:k]) for k, name in enumerate(header)]
    alone = len(header) == 1 and separator not in top  # Then pandas writes a missing value as "".
    for at, line in lines:
        row = Row(file, at, _split(line, separator, len(header)), comma)
        if len(row.fields) > len(header):
            yield (
                row,
                InputError(f"{len(row.fields)} cells under {len(header)} columns; quote any with a {separator!r}"),
            )
        elif (row.fields or alone) and row.fields != head.fields:
            cells = row.fields + [""] * (len(header) - len(row.fields))
            yield row, {name: cell for name, cell in zip(header, cells, strict=True) if name}


def is_comment(line: str) -> bool:
    """Whether the line is a comment or Excel's `sep=` line. A spreadsheet's #N/A or #### starts no comment."""
    line = line.lstrip(' \t"')
    if not line.startswith("#"):
        return line.startswith("sep=")
    first, *others = re.split(r'[\s,;|"]+', line[:_SAMPLE_WIDTH])
    return not is_missing(first) or (not first.strip("#") and all(number(other) is None for other in others))


def _sample(lines: Iterable[Line]) -> tuple[list[Line], Iterator[Line]]:
    """The first lines that are not blank, and the others."""
    rest, first, size = (line for line in lines if line[1].strip()), [], 0
    for line in rest:
        first.append(line)
        size += len(line[1])
        if len(first) >= (_SAMPLE_LINES if size < _SAMPLE_CHARACTERS else 3) and not is_comment(line[1]):
            break
        if len(first) >= 100 * _SAMPLE_LINES or size > 32 * _SAMPLE_CHARACTERS:
            break
    return first, rest


def _separator_of(line: str) -> str:
    """Empty for a line of one field. Commas between spaces, as in `1,5 2,5`, are decimal."""
    line = _QUOTED.sub("0", line).strip()
    words = line.rstrip(_PADDING).split()
    spaced = len(words) > 1 and all(word.count(",") < 2 and "," not in (word[0], word[-1]) for word in words)
    between = "".join(words) if spaced else line
    return next((mark for mark in ";|" if mark in between), " " if spaced else "," * ("," in line))


def _has_decimal_comma(lines: list[str], separator: str, *, usual: bool = False) -> bool:
    """Whether some number can only have a decimal comma, and none can only have a decimal point.

    Where commas are `usual` and no number is sure, the file's one mark is decimal, unless whole numbers stand beside
    it, as in 1.234;17. Then the other mark is taken, so that such numbers are refused as ambiguous.
    """
    rows = [_split(line, separator)[:50] for line in lines]
    marks = [found for row in rows for cell in row if (found := _DECIMAL.fullmatch(cell))]
    sure = {found[1] for found in marks if not is_ambiguous(found[0], decimal_comma=found[1] == ".")}
    used = {found[1] for found in marks}
    if usual and not sure and len(used) == 1:
        marked = (row[1:] for row in rows if any(map(_DECIMAL.fullmatch, row)))  # The first cell may be an index.
        return (used == {","}) != any(cell.lstrip("+-").isdecimal() for row in marked for cell in row)
    return sure == {","} and (separator != "," or used == {","})


def _split(line: str, separator: str, width: int = 0) -> list[str]:
    if '"' not in line:
        cells = line.rstrip(_PADDING).split() if separator == " " else line.split(separator)
    else:
        cells = split_cells(line.replace("\t", " ").strip() if separator == " " else line, separator, width)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(
    file: File, lines: list[str], is_header: Callable[[Sequence[str]], object], wanted: str
) -> tuple[int, str]:
    """The header's line and its separator. A title may pass `is_header` too, but then the header follows at once."""
    found: list[tuple[int, int, bool, str]] = []
    for index, line in enumerate(lines):
        separators = ",;\t|" + " " * ('" "' in line)  # R's write.table.
        passing = [(cells, separator) for separator in separators if is_header(cells := _split(line, separator))]
        if found and not passing and line.strip(",;\t| \n"):
            break
        found += [(sum(map(bool, cells)), -index, separator == ",", separator) for cells, separator in passing]
    if not found:
        shown = f"it starts {lines[0].strip()[:80]!r}" if lines else "it is empty"
        raise InputError(f"{file} has no header with {wanted}; {shown}")
    _, index, _, separator = max(found)
    return -index, separator
