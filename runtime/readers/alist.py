"""MacKay's alist format for a parity-check matrix.

`n m`; the largest column and row degree; n column degrees; m row degrees; each column's rows; each row's
columns. Indices start at 1, and lists may be padded with 0. Some programs write the transpose, rows first.
"""

from contextvars import ContextVar
from pathlib import Path

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.readers.quasi_cyclic import read_quasi_cyclic
from graphkiln.runtime.readers.text.files import only_file
from graphkiln.runtime.readers.text.numbers import Numbers, rows

ORDER = ContextVar("alist_order", default="")  # --alist-order: "columns", "rows", or empty if not given.


def read_alist(path: Path) -> Code:
    """Read an alist file, or a quasi-cyclic code if the name ends in .qc."""
    file = only_file(path, (".alist", ".qc"))
    if file.key.suffix == ".qc":
        return read_quasi_cyclic(file)
    stream = Numbers(file, rows(file))

    def indices(degree: int, what: str, high: int) -> list[int]:
        return [value - 1 for value in stream.integers(degree, what, 1, high, distinct=True, padded=True)]

    n, m = stream.integers(2, "the numbers of bits and checks", 1, limits.CODE_BITS)
    if n < m and not ORDER.get():
        raise InputError(
            f"{file} starts with {n} and {m}. If it lists rows first, for a code of {m} bits and {n} checks, pass "
            f"--alist-order rows; if it lists columns first, and has {m} checks on {n} bits, --alist-order columns"
        )
    most_checks, most_bits = stream.integers(2, "the largest degrees", 1, max(n, m))
    bit_degrees = stream.integers(n, "the column degrees", 0, min(m, most_checks))
    check_degrees = stream.integers(m, "the row degrees", 0, min(n, most_bits))
    columns = [indices(degree, f"column {i + 1}", m) for i, degree in enumerate(bit_degrees)]
    checks = [indices(degree, f"row {c + 1}", n) for c, degree in enumerate(check_degrees)]
    stream.finish("the last row's list", padded=True)

    by_column = {(c, i) for i, column in enumerate(columns) for c in column}
    by_row = {(c, i) for c, check in enumerate(checks) for i in check}
    if by_column != by_row:
        c, i = min(by_column ^ by_row)
        raise InputError(
            f"{file}: the column lists and the row lists disagree on row {c + 1}, column {i + 1}; "
            "both halves must describe the same matrix"
        )
    if ORDER.get() == "rows":
        n, checks = m, columns
    with located(file):
        return Code(n, tuple(tuple(sorted(check)) for check in checks if check))
