"""A code's Tanner graph, as tables whose size is linear in its edges."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Tanner:
    """Nodes of like degree share a table (degree, nodes), so that padding never doubles one.

    A slot is an entry of the checks' tables, counted through all of them; each holds one message. One more bit,
    which is certainly 0, pads the checks' tables, and one more slot, whose message is 0, pads the bits'.
    """

    checks: tuple[np.ndarray, ...]  # Each check's bits.
    bits: tuple[np.ndarray, ...]  # Each bit's slots.
    column: np.ndarray  # Each bit's column, counted through the bits' tables.
    # For each slot, from 0 to 1: how much of the code lies two steps away. Sum-product is exact until messages
    # come round again, so this is how far a message may be corrected.
    loopiness: np.ndarray

    @classmethod
    def of(cls, bits: int, members: np.ndarray, sizes: np.ndarray) -> Self:
        """`members` has the bits of all checks, end to end. `sizes` says how many each check has."""
        checks, _ = _tables(members, sizes, padding=bits)
        bit = np.concatenate([table.ravel() for table in checks])
        real = np.flatnonzero(bit < bits)
        degrees = np.bincount(members, minlength=bits + 1)
        slots, order = _tables(real[np.argsort(bit[real], kind="stable")], degrees, padding=len(bit))
        near = degrees[bit] * np.concatenate([np.tile((table < bits).sum(0), len(table)) for table in checks])
        return cls(checks, slots, np.argsort(order).astype(np.int32), (near / (near + bits / 8)).astype(np.float32))

    @cached_property
    def bit(self) -> np.ndarray:
        """Each slot's bit."""
        return np.concatenate([table.ravel() for table in self.checks])

    @cached_property
    def check(self) -> np.ndarray:
        """Each slot's check, counted through the checks' tables."""
        firsts = np.cumsum([0, *(table.shape[1] for table in self.checks)])
        own = (np.tile(np.arange(*firsts[k : k + 2]), len(table)) for k, table in enumerate(self.checks))
        return np.concatenate(list(own), dtype=np.int32)

    @cached_property
    def edges(self) -> np.ndarray:
        """The slots that are no padding."""
        return np.flatnonzero(self.bit < len(self.column) - 1)

    @property
    def slots(self) -> int:
        return len(self.loopiness)


def _tables(entries: np.ndarray, sizes: np.ndarray, padding: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Runs of `entries` as the columns of padded tables, the longest first; and the run in each column."""
    starts, order, padded = np.cumsum(sizes) - sizes, np.argsort(-sizes, kind="stable"), np.append(entries, [padding])
    tables, left = [], order
    while len(left):
        height = max(1, sizes[left[0]])
        count = int(np.count_nonzero(2 * np.maximum(sizes[left], 1) > height))
        count = len(left) if height * len(left) <= 1.25 * sizes[left].sum() else count  # A few short ones may join.
        row, own, left = np.arange(height)[:, None], left[:count], left[count:]
        tables.append(padded[np.where(row < sizes[own], starts[own] + row, -1)].astype(np.int32))
    return tuple(tables), order
