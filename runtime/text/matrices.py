"""Rows of real numbers, from a .npy file or from text."""

from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.text.files import File, files_in
from graphkiln.runtime.text.numbers import Row, rows
from graphkiln.runtime.text.records import ReadOptions, Record, attempt, checked

_MAPPED_ROWS = 4096


def read_rows(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each row with its place."""
    return ((record.place, record.item) for record in checked(row_records(path), path, ReadOptions()))


def row_records(path: Path) -> Iterator[Record]:
    """A row that is not all numbers comes as its error."""
    files = files_in(path)
    if files != [File(path)]:
        raise InputError(f"{path} is a folder or zip; give a .npy or text file with one row an item")
    if path.suffix.lower() == ".npy":
        for start in range(0, len(_load(path)), _MAPPED_ROWS):  # Mapped afresh, or all its pages would stay resident.
            for index, row in enumerate(np.array(_load(path)[start : start + _MAPPED_ROWS]), start):
                yield Record(row, None, index, f"{path}, row {index}")
        return
    for index, line in enumerate(dropwhile(_is_pandas_header, rows(files[0]))):
        yield Record(attempt(lambda line: np.array(line.reals()), line), None, index, line.place)


def _is_pandas_header(row: Row) -> bool:
    """pandas names the columns of a plain array 0, 1, 2 and so on."""
    return len(row.fields) > 2 and row.fields == list(map(str, range(len(row.fields))))


def _load(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser lets many kinds through.
        raise InputError(f"{path} is not a whole .npy array ({error}); write it with numpy.save") from None
    if array.ndim not in (1, 2):
        raise InputError(f"{path} has shape {array.shape}; give a matrix with one row an item")
    return np.atleast_2d(array)
