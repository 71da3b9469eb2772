"""FGNN: a stack of Algorithm 1's layers, with residual connections and a LayerNorm on each node."""

from collections.abc import Sequence

from torch import Tensor, nn

from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.train.networks.fgnn.layer import (
    EdgeKind,
    FactorToVariable,
    Message,
    VariableToFactor,
)
from graphkiln.train.networks.fgnn.mpnn import PairwiseLayer
from graphkiln.train.networks.fgnn.structure import Structure
from graphkiln.train.networks.mlp import MLP


class Update(nn.Module):
    """A node's new features, from its old ones and its message."""

    def __init__(self, config: FGNNConfig) -> None:
        super().__init__()
        self.reinject = config.reinject
        self.mlp = MLP([config.width] * 3, activate=False) if config.node_mlp else None
        self.norm = nn.LayerNorm(config.width)

    def forward(self, x: Tensor, message: Tensor, first: Tensor) -> Tensor:
        x = x + message + first if self.reinject else x + message
        return self.norm(x if self.mlp is None else x + self.mlp(x))


class FGNNLayer(nn.Module):
    """One layer of an `FGNN`: messages from the variables to the factors, and back."""

    def __init__(self, config: FGNNConfig, kinds: Sequence[EdgeKind]) -> None:
        super().__init__()
        self.simultaneous = config.simultaneous
        w, hidden = config.width, [config.width] * config.depth
        self.to_factors = VariableToFactor(Message(w, w, hidden, w, kind) for kind in kinds)
        self.to_variables = FactorToVariable([Message(w, w, hidden, w, kind) for kind in kinds], config.aggregate)
        self.factor_updates = nn.ModuleList(Update(config) for _ in kinds)
        self.variable_update = Update(config)

    def forward(
        self,
        f: Tensor,
        g: Sequence[Tensor],
        structures: Sequence[Structure],
        f0: Tensor,
        g0: Sequence[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        """f (B, V, width) and each type's g (B, F, width) -> the next f and g. `reinject` adds f0 and g0 again."""
        messages = self.to_factors(g, f, structures)
        new = [update(*parts) for update, *parts in zip(self.factor_updates, g, messages, g0, strict=True)]
        return self.variable_update(f, self.to_variables(g if self.simultaneous else new, f, structures), f0), new


class FGNN(nn.Module):
    """A stack of layers at `config.width`, with no embedding and no head. `kinds` has an entry for each factor type."""

    def __init__(self, config: FGNNConfig, kinds: Sequence[EdgeKind]) -> None:
        super().__init__()
        self.repeats = config.repeats
        self.layers = nn.ModuleList(
            PairwiseLayer(config.width, len(kinds), Update(config)) if config.pairwise else FGNNLayer(config, kinds)
            for _ in range(config.layers)
        )

    def forward(self, f0: Tensor, g0: Sequence[Tensor], structures: Sequence[Structure]) -> list[Tensor]:
        """f0 (B, V, width) and each type's g0 (B, F, width) -> the variables' features after each layer."""
        f, g, features = f0, g0, []
        for layer in list(self.layers) * self.repeats:
            f, g = layer(f, g, structures, f0, g0)
            features.append(f)
        return features


def fgnn_cost(config: FGNNConfig, variables: int, types: Sequence[tuple[int, int, EdgeKind]]) -> float:
    """In the unit of Task.cost, from each type's (factors, padded edges, kind)."""
    w = config.width
    nodes = variables + sum(factors for factors, _, _ in types)
    per_edge = [config.depth - 1 + (k.matrices if k.q in ("type", "features") else 1) for _, _, k in types]
    edges = sum(
        count * 2 * w * (2 * w * products + 60) for (_, count, _), products in zip(types, per_edge, strict=True)
    )
    return float(config.rounds * (edges + nodes * w * ((4 + 4 * config.node_mlp) * w + 150)))
