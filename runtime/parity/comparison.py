"""How far outputs are from the original's.

The unit of an error is the output's spread: its standard deviation over the typical cases. The spread is at least 5% of
the root mean square of all outputs, or ten times that of the output itself if this is less.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.runtime.tasks.codec import Codec

# An output that hardly varies is still rounded in proportion to the size of the network's outputs.
_SPREAD_FLOOR = 0.05
# But the floor is at most this many times the output's own size, or one in small units would go unchecked.
_FLOOR_OVER_OWN = 10
# An edge case is measured against its own size once that is this many times the spread.
FAR_LARGER = 10


@dataclass(frozen=True)
class Deviation:
    """One case's outputs against the original's. Errors are in units of the spread."""

    case: Case
    outputs: np.ndarray
    errors: np.ndarray  # Infinite where the output is not finite.
    decisions: int
    flipped: int  # Decisions that differ, although the original is not within the tolerance of a tie.

    @property
    def worst(self) -> float:
        return float(self.errors.max())

    @property
    def where(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.errors.argmax(), self.errors.shape)))

    def describe(self) -> str:
        where = self.where
        if self.flipped and not self.worst:
            return f"{self.flipped} decisions differ from the original's, though the original converges early"
        return (
            f"output {list(where)} is {self.outputs[where]:.7g}, and the original's is "
            f"{self.case.expected[where]:.7g}: an error of {self.worst:.2g} standard deviations of that output"
        )


def measure_spread(codec: Codec, cases: Sequence[Case]) -> np.ndarray:
    """Each output column's standard deviation on the typical cases, without the host's offsets, with a floor."""
    real = [(case.expected - codec.offset(case.item)) / codec.scale for case in cases if not case.edge]
    columns: list[Any] = [codec.columns(case.item) for case in cases if not case.edge]
    if columns[0] is None:
        pooled = isinstance(codec.output.axes[-1], str)  # Items differ in their number of columns.
        columns = [np.arange(x.size) % (1 if pooled else x.shape[-1]) for x in real]
    raw, which = np.concatenate(real, axis=None), np.concatenate(columns, axis=None)

    def means(x: np.ndarray) -> np.ndarray:
        return np.bincount(which, x) / np.bincount(which)

    own = np.where((squares := means(raw**2)) > 0, np.sqrt(squares), np.inf)
    floor = np.minimum(_SPREAD_FLOOR * np.sqrt(np.mean(raw**2)), _FLOOR_OVER_OWN * own).clip(min=1e-12)
    return np.maximum(np.sqrt(means((raw - means(raw)[which]) ** 2)), floor) * np.abs(codec.scale)


def spread_of(codec: Codec, spread: np.ndarray, case: Case) -> np.ndarray:
    """The spread that applies to each of the case's outputs."""
    return spread if (columns := codec.columns(case.item)) is None else spread[columns]


def reach_of(codec: Codec, spread: np.ndarray, case: Case) -> float:
    """The size of the case's largest output, in spreads."""
    return float((np.abs(case.expected - codec.offset(case.item)) / spread_of(codec, spread, case)).max())


def unit_of(codec: Codec, spread: np.ndarray, case: Case) -> np.ndarray:
    """The unit of the case's errors: the spread, or more if the case's outputs are unusually large."""
    # Rounding grows with the outputs, so an invented case gets as much more room as it is larger than any real one.
    room, spread = reach_of(codec, spread, case) / case.reach if case.reach else 1, spread_of(codec, spread, case)
    unit = spread * max(1, room)
    if case.edge:
        size = np.abs((case.expected - codec.offset(case.item)) / codec.scale).max() * np.abs(codec.scale)
        unit = np.where(size > FAR_LARGER * spread, np.maximum(size, unit), unit)
    return unit


def compare(codec: Codec, spread: np.ndarray, case: Case, outputs: np.ndarray) -> Deviation:
    unit = unit_of(codec, spread, case)
    finite = np.isfinite(outputs)
    errors = np.where(finite, np.abs(np.where(finite, outputs, 0) - case.expected) / unit, np.inf)
    wanted, margin = codec.decide(case.expected)
    decided, _ = codec.decide(np.nan_to_num(outputs))
    flipped = (decided != wanted) & (margin > 2 * FP32_TOLERANCE * unit.max())
    if case.held != "outputs":
        errors, flipped = np.where(finite, 0.0, np.inf), (decided != wanted) & (case.held == "decisions")
    return Deviation(case, outputs, errors, wanted.size, int(flipped.sum()))
