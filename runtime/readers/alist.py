"""MacKay's alist format for a parity-check matrix.

`n m`; the largest column and row degree; n column degrees; m row degrees; each column's rows; each row's
columns. Indices start at 1, and lists may be padded with 0.
"""

from collections.abc import Iterator
from pathlib import Path

from graphkiln.runtime import limits
from graphkiln.runtime.decoding.code import Code
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.files import File, files_in
from graphkiln.runtime.readers.numbers import Row, rows


def read_alist(path: Path) -> Code:
    files = files_in(path)
    if files != [File(path)]:
        files = [file for file in files if file.key.suffix == ".alist"]
    if len(files) != 1:
        raise InputError(f"{path} holds {len(files)} alist files; give one code's alist file")
    [file] = files
    stream = _Numbers(file)

    n, m = stream.take(2, "the numbers of bits and checks", 1, limits.CODE_BITS)
    most_checks, most_bits = stream.take(2, "the largest degrees", 1, max(n, m))
    bit_degrees = stream.take(n, "the column degrees", 0, min(m, most_checks))
    check_degrees = stream.take(m, "the row degrees", 0, min(n, most_bits))
    columns = [stream.take_list(degree, f"column {i + 1}", m) for i, degree in enumerate(bit_degrees)]
    checks = [stream.take_list(degree, f"row {c + 1}", n) for c, degree in enumerate(check_degrees)]
    stream.finish()

    by_column = {(c, i) for i, column in enumerate(columns) for c in column}
    by_row = {(c, i) for c, check in enumerate(checks) for i in check}
    if by_column != by_row:
        c, i = min(by_column ^ by_row)
        raise InputError(
            f"{file}: the column lists and the row lists disagree on row {c + 1}, column {i + 1}; "
            "both halves must describe the same matrix"
        )
    with located(file):
        return Code(n, tuple(tuple(sorted(check)) for check in checks if check))


class _Numbers:
    """The file as a stream of whole numbers, each with its line."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.stream: Iterator[tuple[Row, int]] = ((row, v) for row in rows(file) for v in row.integers())

    def take(self, count: int, what: str, low: int, high: int, *, padded: bool = False) -> list[int]:
        values: list[int] = []
        while len(values) < count:
            row, value = next(self.stream, (None, 0))
            if row is None:
                raise InputError(f"{self.file} ends before {what}; is it a whole alist file?")
            if padded and value == 0:
                continue
            if not low <= value <= high:
                raise row.error(f"found {value} in {what}, where {low} to {high} is allowed; correct it")
            if padded and value in values:
                raise row.error(f"{what} lists {value} twice; correct it, or its degree")
            values.append(value)
        return values

    def take_list(self, degree: int, what: str, high: int) -> list[int]:
        return [value - 1 for value in self.take(degree, what, 1, high, padded=True)]

    def finish(self) -> None:
        for row, value in self.stream:
            if value:
                raise row.error(f"{value} follows the last row's list; remove it, or correct the row degrees")
