"""AFF3CT's format for a quasi-cyclic parity-check matrix.

`columns rows Z`; then the base matrix, in which -1 is a Z x Z block of zeros, and s the identity shifted right by s.
A last line may have a 1 for each column of blocks that is sent, and a 0 for each that is punctured.
"""

from itertools import islice

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.numbers import rows


def read_quasi_cyclic(file: File) -> Code:
    lines = rows(file)
    if (head := next(lines, None)) is None:
        raise InputError(f"{file} is empty; its first line must be `columns rows Z`")
    width, height, z = head.expect(3, "`columns rows Z`").integers()
    if min(width, height, z) < 1:
        raise head.error("the columns, the rows and Z must each be at least 1; correct them")
    with located(head.place):
        limits.check_limit("the number of bits or checks", max(width, height) * z, limits.CODE_BITS)
        limits.check_limit("the size of the base matrix", width * height, limits.TABLE_ENTRIES)
    base, ones = [], 0
    for row in islice(lines, height):
        shifts = row.expect(width, f"{width} shifts, since the first line is `columns rows Z`").integers()
        if min(shifts) < -1:
            raise row.error(f"found the shift {min(shifts)}; a block of zeros is -1")
        base.append([(column * z, shift) for column, shift in enumerate(shifts) if shift >= 0])
        with located(row.place):
            limits.check_limit("the number of ones so far", ones := ones + z * len(base[-1]), limits.QC_ONES)
    if len(base) < height:
        raise head.error(f"announces {height} rows, but the file ends after {len(base)}; is it cut off?")
    sent = [1] * width
    if pattern := next(lines, None):
        sent = pattern.expect(width, f"a puncturing line of {width} zeros and ones").integers()
        if not {1} <= set(sent) <= {0, 1}:
            raise pattern.error(f"after {height} rows only a puncturing line may follow, of 1 for sent and 0 for not")
    if extra := next(lines, None):
        raise extra.error("more lines follow the puncturing line; remove them, or correct the number of rows")
    with located(file):
        checks = (tuple(start + (k + shift) % z for start, shift in row) for row in base if row for k in range(z))
        return Code(width * z, tuple(checks), tuple(bit for bit in range(width * z) if not sent[bit // z]))
