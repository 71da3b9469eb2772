"""Standardised feature columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphkiln.runtime.errors import InputError


@dataclass(frozen=True)
class Scaling:
    """Real columns are read as (value - mean) / deviation."""

    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        return len(self.mean)

    @classmethod
    def fit(cls, rows: np.ndarray) -> "Scaling":
        deviation = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0), 1.0)
        return cls(tuple(rows.mean(axis=0).tolist()), tuple(deviation.tolist()))

    @classmethod
    def identity(cls, width: int) -> "Scaling":
        return cls((0.0,) * width, (1.0,) * width)

    def invent(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(self.mean, self.deviation, (rows, self.width))

    def apply(self, name: str, rows: np.ndarray) -> np.ndarray:
        if len(rows) and rows.shape[1] != self.width:
            raise InputError(f"the model takes {name} of width {self.width}, and these have {rows.shape[1]}")
        mean, deviation = self._arrays
        return (rows.reshape(len(rows), self.width) - mean) / deviation + 0.0  # Adding 0 turns -0 into 0.

    @property
    def described(self) -> dict[str, np.ndarray]:
        """For the C++ encoders."""
        return {"mean": np.array(self.mean, np.float64), "deviation": np.array(self.deviation, np.float64)}

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean), np.array(self.deviation)
