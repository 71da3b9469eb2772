"""An FGNN that continues a skeleton's motion. Joints are the variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphkiln.runtime.tasks.factors.config import MIXTURE
from graphkiln.runtime.tasks.motion.config import EDGE_FEATURES, MotionConfig, cosine_basis
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.network import FGNN
from graphkiln.train.networks.fgnn.structure import structure_of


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
        basis = torch.tensor(cosine_basis(config.cosines, future), dtype=torch.float32)
        self.basis = nn.Buffer(basis, persistent=False) if config.cosines else None
        self.read = nn.Parameter(torch.randn(joints, 6 * past, config.width) / (6 * past) ** 0.5 / 4)
        self.read_shared = nn.Linear(6 * past, config.width)
        self.joint = nn.Parameter(torch.randn(joints, config.width) / 2)
        self.factor = nn.Parameter(torch.randn(1, table[0], config.width) / 2)
        self.edge = nn.Parameter(torch.randn(1, *table, EDGE_FEATURES))
        self.fgnn = FGNN(config, [EdgeKind("features", MIXTURE, EDGE_FEATURES)])
        self.write = nn.Parameter(torch.zeros(joints, config.width + 6 * past, 6 * (config.cosines or future)))
        self.dropout = nn.Dropout(config.dropout)

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        x = (inputs["poses"] - self.mean) * torch.where(self.deviation > 0, 1 / self.deviation.clamp(min=0.05), 0.0)
        x = torch.cat([4 * (x[:, 1:] - x[:, :-1]), x[:, -1:]], dim=1).permute(2, 0, 1, 3).flatten(2)  # (J, B, 6 past)
        f = self.dropout((x @ self.read + self.read_shared(x)).transpose(0, 1) + self.joint)
        structure = structure_of({**inputs, "edge_features": self.edge})
        features = self.fgnn(f, [self.factor.expand(f.shape[0], -1, -1)], [structure])
        y = (torch.cat([self.dropout(features[-1]).transpose(0, 1), x], dim=-1) @ self.write).unflatten(2, (-1, 6))
        if self.basis is not None:
            y = (y.transpose(2, 3) @ self.basis.T).transpose(2, 3)
        # A channel that never moved in training has a deviation of 0, and stays where it is.
        return y.permute(1, 2, 0, 3) * (self.deviation / 4), features

    def bulk_layers(self) -> list[str]:
        return [name for name in self.linear_layers("fgnn.") if ".mixture." not in name]


class Forecasters(Network):
    """The mean of several forecasters. In training it gives all outputs, (members, B, ...), so each learns alone."""

    def __init__(self, members: Sequence[Forecaster]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        (first, *rest), features = zip(*(member.trace(inputs) for member in self.members), strict=True)
        output = torch.stack([first, *rest]) if self.training else sum(rest, first) / len(self.members)
        return output, [each for own in features for each in own]

    def bulk_layers(self) -> list[str]:
        return [f"members.{k}.{name}" for k, member in enumerate(self.members) for name in member.bulk_layers()]
