"""The forecaster's architecture."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.factors.config import FGNNConfig

EDGE_FEATURES = 8  # The learned numbers on each edge.


@dataclass(frozen=True)
class MotionConfig(FGNNConfig):
    factors: Literal["parts", "bones"] = "parts"  # "bones" is the pairwise baseline.
    dropout: float = 0.1
    cosines: int = 0  # Predict this many DCT coefficients of the trajectory, as Mao et al. do; 0 for each frame.
    members: int = 1  # Networks whose answers are averaged.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.dropout < 1, "dropout", self.dropout, "at least 0 and below 1")
        require(self.cosines >= 0, "cosines", self.cosines, "at least 0")
        require(self.members >= 1, "members", self.members, "at least 1")


def cosine_basis(count: int, future: int) -> np.ndarray:
    """(future, count): the DCT-II basis over the last frame and those to come, less its value at the last frame."""
    frames, orders = np.arange(future + 1)[:, None], np.arange(1, count + 1)
    waves = np.cos(np.pi * (frames + 0.5) * orders / (future + 1))
    return (waves[1:] - waves[0]) / orders  # Motion has less of each higher frequency.
