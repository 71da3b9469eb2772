"""An FGNN that labels the variables of any factor graph."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import MIXTURE, FGNNConfig
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.network import FGNN
from graphkiln.train.networks.fgnn.structure import Structure, structure_of


def edge_kind(kind: FactorType) -> EdgeKind:
    if kind.edge_features.width:
        return EdgeKind("features", MIXTURE, kind.edge_features.width)
    return EdgeKind("position", kind.positions) if kind.positions else EdgeKind("shared")


def structures_of(inputs: Mapping[str, Tensor], types: int) -> list[Structure]:
    """Type k's tensors end in k."""
    own: list[dict[str, Tensor]] = [{} for _ in range(types)]
    for name, tensor in inputs.items():
        if (stem := name.rstrip("0123456789")) != name:
            own[int(name.removeprefix(stem))][stem] = tensor
    return list(map(structure_of, own))


def real_rows(features: Tensor) -> Tensor:
    """The last column is the mask. Padding becomes zeros, whatever it held."""
    return torch.where(features[..., -1:] > 0, features[..., :-1], 0.0)


class FactorNetwork(Network):
    def __init__(self, config: FGNNConfig, codec: FactorCodec) -> None:
        super().__init__()
        widths = [codec.variable_features.width, *(kind.features.width for kind in codec.types)]
        self.embed = nn.ModuleList(nn.Linear(width + 1, config.width) for width in widths)
        self.fgnn = FGNN(config, [edge_kind(kind) for kind in codec.types])
        self.head = nn.Linear(config.width, len(codec.classes))

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        types = len(self.embed) - 1
        rows = [inputs["variable_features"], *(inputs[f"features{k}"] for k in range(types))]
        f, *g = (embed(torch.where(x[..., -1:] > 0, x, 0.0)) for embed, x in zip(self.embed, rows, strict=True))
        features = self.fgnn(f, g, structures_of(inputs, types))
        return self.head(features[-1]), features

    def bulk_layers(self) -> list[str]:
        return [name for name in self.linear_layers("fgnn.") if ".mixture." not in name]
