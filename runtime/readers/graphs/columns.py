"""What TUDataset and OGB share: each part of all the graphs is a table of its own, and these are read side by side."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.matrices import blocks, read_table, rows_with_gaps


class Part:
    """Gives a table's rows, one graph at a time. The rows are counted first, so that no graph gets another's."""

    def __init__(
        self,
        file: File,
        count: int,
        per: str,
        *,
        whole: bool,
        width: int | None = None,
        order: np.ndarray | None = None,
    ) -> None:
        """With `order`, the rows come in that order, and all are held in memory."""
        require_rows(file, sum(len(block) for block, _ in blocks(file, whole=whole, width=width)), count, per)
        self._blocks = (block for block, _ in blocks(file, whole=whole, width=width))
        self._left = np.zeros((0, width or 1), int)
        if order is not None:
            self._left = read_table(file, whole=whole, width=width)[order]

    def take(self, count: int) -> np.ndarray:
        found = [self._left]
        missing = count - len(self._left)
        while missing > 0:
            found.append(next(self._blocks))
            missing -= len(found[-1])
        rows = np.concatenate([block for block in found if len(block)]) if len(found) > 1 else self._left
        self._left = rows[count:]
        return rows[:count]


def require_rows(file: File, found: int, count: int, per: str) -> None:
    if found != count:
        raise InputError(f"{file} has {found} rows, but needs one per {per}: {count}")


def measure_targets(file: File, *, empty: bool) -> tuple[int, int]:
    """The rows and the columns of a table of the graphs' labels."""
    count = width = 0
    for row in rows_with_gaps(file, empty=empty):
        count, width = count + 1, max(width, len(row))
    return count, width


def targets(file: File, width: int, *, empty: bool) -> Iterator[dict[str, Any]]:
    """For each graph, the `target` or the `fields` of its Record. Several columns are target_0, target_1 and so on."""
    for row in rows_with_gaps(file, empty=empty):
        values = [int(value) if value.is_integer() and abs(value) < 1e15 else value for value in row]
        values += [np.nan] * (max(1, width) - len(row))
        yield {"fields": {f"target_{k}": v for k, v in enumerate(values)}} if width > 1 else {"target": values[0]}
