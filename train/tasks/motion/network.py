"""An FGNN that continues a skeleton's motion. Joints are the variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.network import FGNN
from graphkiln.train.networks.fgnn.structure import Structure

_MIXTURE, _EDGE_FEATURES = 4, 8


@dataclass(frozen=True)
class MotionConfig(FGNNConfig):
    factors: Literal["parts", "bones"] = "parts"  # "bones" is the pairwise baseline.
    dropout: float = 0.1
    cosines: int = 0  # Predict this many DCT coefficients of the trajectory, as Mao et al. do; 0 for each frame.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.dropout < 1, "dropout", self.dropout, "at least 0 and below 1")
        require(self.cosines >= 0, "cosines", self.cosines, "at least 0")


def cosine_basis(count: int, future: int) -> Tensor:
    """(future, count): the DCT-II basis over the last frame and those to come, less its value at the last frame."""
    frames, orders = torch.arange(future + 1)[:, None], torch.arange(1, count + 1)
    waves = torch.cos(torch.pi * (frames + 0.5) * orders / (future + 1))
    return (waves[1:] - waves[0]) / orders  # Motion has less of each higher frequency.


class Forecaster(Network):
    """poses (B, past, joints, 6) -> each future pose's difference from the last one, (B, future, joints, 6).

    Joints are not interchangeable, so each has its own input and output layer, and each edge a learned t.
    """

    def __init__(
        self, config: MotionConfig, table: tuple[int, int], mean: Tensor, deviation: Tensor, past: int, future: int
    ) -> None:
        """`table` is the shape of the factors' table: (factors, arity)."""
        super().__init__()
        joints = len(mean)
        self.mean, self.deviation = nn.Buffer(mean, persistent=False), nn.Buffer(deviation, persistent=False)
        self.basis = nn.Buffer(cosine_basis(config.cosines, future), persistent=False) if config.cosines else None
        self.read = nn.Parameter(torch.randn(joints, 6 * past, config.width) / (6 * past) ** 0.5 / 4)
        self.read_shared = nn.Linear(6 * past, config.width)
        self.joint = nn.Parameter(torch.randn(joints, config.width) / 2)
        self.factor = nn.Parameter(torch.randn(1, table[0], config.width) / 2)
        self.edge = nn.Parameter(torch.randn(1, *table, _EDGE_FEATURES))
        self.fgnn = FGNN(config, [EdgeKind("features", _MIXTURE, _EDGE_FEATURES)])
        self.write = nn.Parameter(torch.zeros(joints, config.width + 6 * past, 6 * (config.cosines or future)))
        self.dropout = nn.Dropout(config.dropout)

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        x = (inputs["poses"] - self.mean) * torch.where(self.deviation > 0, 1 / self.deviation.clamp(min=0.05), 0.0)
        x = torch.cat([4 * (x[:, 1:] - x[:, :-1]), x[:, -1:]], dim=1).permute(2, 0, 1, 3).flatten(2)  # (J, B, 6 past)
        f = self.dropout((x @ self.read + self.read_shared(x)).transpose(0, 1) + self.joint)
        structure = Structure({**inputs, "edge_features": self.edge})
        features = self.fgnn(f, [self.factor.expand(f.shape[0], -1, -1)], [structure])
        y = (torch.cat([self.dropout(features[-1]).transpose(0, 1), x], dim=-1) @ self.write).unflatten(2, (-1, 6))
        if self.basis is not None:
            y = (y.transpose(2, 3) @ self.basis.T).transpose(2, 3)
        # A channel that never moved in training has a deviation of 0, and stays where it is.
        return y.permute(1, 2, 0, 3) * (self.deviation / 4), features

    def bulk_layers(self) -> list[str]:
        return [name for name in self.linear_layers("fgnn.") if ".mixture." not in name]
