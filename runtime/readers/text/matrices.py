"""Rows of real numbers, from a .npy file or from text: one at a time, in blocks, or whole."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import filterfalse, islice
from pathlib import Path

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.cells import is_missing, number
from graphkiln.runtime.readers.text.files import File, only_file
from graphkiln.runtime.readers.text.headers import Header, read_header
from graphkiln.runtime.readers.text.quotes import Line
from graphkiln.runtime.readers.text.records import ReadOptions, Record, attempt, checked
from graphkiln.runtime.readers.text.tables import Row, Table, number_table

_MAPPED_VALUES = 1 << 19
_BLOCK_CHARACTERS = 1 << 15


def read_rows(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each row with its place."""
    return ((record.place, record.item) for record in checked(row_records(path), path, ReadOptions()))


def row_records(path: Path) -> Iterator[Record]:
    """A row that is not all numbers comes as its error. Infinity is a number here."""
    file = only_file(path, (".csv", ".tsv", ".txt"))
    if path.suffix.lower() == ".npy":
        count, width = _load(path).shape
        step = max(1, _MAPPED_VALUES // width)
        for start in range(0, count, step):  # Mapped afresh, or all its pages would stay resident.
            for index, values in enumerate(np.array(_load(path)[start : start + step]), start):
                yield Record(values, None, index, f"{path}, row {index}")
        return
    header, table = read_header(number_table(file), items=True)
    for index, row in enumerate(filterfalse(header.is_another, header.rows(table))):
        name = row.fields[header.id] if header.id is not None and header.id < len(row.fields) else ""
        found = attempt(lambda row: np.array(header.pick(row).reals(infinite=True)), row)
        yield Record(found, None, int(name) if re.fullmatch(r"0|[1-9]\d{0,14}", name) else name or index, row.place)


def blocks(
    file: File, *, whole: bool, width: int | None = None, items: bool = False
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """A file of equally long rows, some thousands at a time, each block with its rows' line numbers."""
    header, table = read_header(number_table(file), items=items)
    if not (first := list(islice(header.rows(table), 1))):
        return
    width = width or len(header.pick(first[0]).fields)
    yield _by_row(first, header, whole, width)
    plain = header.values is None and not table.decimal_comma and not any(map(number, header.names))
    for lines in _batches(table.lines):
        block = _at_once(table, lines, whole, width) if plain else None
        if block is None:
            yield _by_row(list(header.rows(replace(table, lines=iter(lines)))), header, whole, width)
        else:
            yield block, [line[0] for line in lines]


def read_table(file: File, *, whole: bool, width: int | None = None, items: bool = False) -> np.ndarray:
    found = [block for block, _ in blocks(file, whole=whole, width=width, items=items)]
    return np.concatenate(found) if found else np.zeros((0, width or 0), np.int64 if whole else np.float64)


def rows_with_gaps(file: File, *, empty: bool) -> Iterator[list[float]]:
    """Rows in which a missing value is NaN, and is left off at the end. With `empty`, separators alone are a row."""
    header, table = read_header(number_table(file), items=False)
    for row in map(header.pick, header.rows(table, empty=empty)):
        yield [math.nan if is_missing(cell) else row.reals(k, k + 1)[0] for k, cell in enumerate(row.fields)]


def _batches(lines: Iterator[Line]) -> Iterator[list[Line]]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        if (size := size + len(line[1])) > _BLOCK_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _at_once(table: Table, lines: list[Line], whole: bool, width: int) -> np.ndarray | None:
    """Parse plain lines with NumPy. None if anything is unusual; `_by_row` then reads them and reports the error."""
    try:
        block = np.loadtxt([text for _, text in lines], float, None, table.separator.strip() or None, ndmin=2)
    except ValueError:
        return None
    if block.shape != (len(lines), width) or not (np.abs(block) <= 2**53).all():
        return None
    return block if not whole else block.astype(np.int64) if (block % 1 == 0).all() else None


def _by_row(rows: list[Row], header: Header, whole: bool, width: int) -> tuple[np.ndarray, list[int]]:
    picked = (header.pick(row).expect(width, "one number" if width == 1 else f"{width} numbers") for row in rows)
    values = [row.integers() if whole else row.reals() for row in picked]
    return np.array(values, np.int64 if whole else np.float64).reshape(len(rows), width), [row.number for row in rows]


def _load(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser lets many kinds through.
        raise InputError(f"{path} is not a whole .npy array ({error}); write it with numpy.save") from None
    if array.ndim not in (1, 2) or not array.shape[-1] * array.itemsize:
        raise InputError(f"{path} has shape {array.shape}; give a matrix with one row an item")
    return np.atleast_2d(array)
