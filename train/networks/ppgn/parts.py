"""PPGN's parts for a network of one's own. Each takes x (B, n, n, channels) and the node mask (B, n).

The padding never changes an answer, whatever it holds.
"""

import torch
from torch import Tensor

from graphkiln.runtime.program.operators import Pooling
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.train.networks.ppgn.network import Block
from graphkiln.train.networks.ppgn.pairs import DensePairs


class PPGNBlock(Block):
    """One block of a `PPGN`, from `channels` to `width`. `config` has its options, such as `normalise`."""

    def __init__(self, channels: int, width: int, config: PPGNConfig | None = None) -> None:
        super().__init__(channels, width, config or PPGNConfig())
        require(self.config.order == 2, "order", self.config.order, "2 for a block by itself")

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        """x (B, n, n, channels) and the node mask (B, n) -> (B, n, n, width), with zeros in the padding."""
        rows, pairs = _rows(x, mask)
        return pairs.clear(super().forward(rows, pairs)).unflatten(1, x.shape[1:3])


def pool_graph(x: Tensor, mask: Tensor, how: Pooling = "max") -> Tensor:
    """(B, n, n, C) -> (B, 2 C): the "max", "sum" or "mean" over the real diagonal, and over the other real pairs."""
    rows, pairs = _rows(x, mask, how)
    return pairs.pool(rows, how, 1.0)


def pool_nodes(x: Tensor, mask: Tensor, how: Pooling = "max") -> Tensor:
    """(B, n, n, C) -> (B, n, 2 C): each node's diagonal entry, and the "max", "sum" or "mean" of its other pairs."""
    rows, pairs = _rows(x, mask, how)
    return pairs.pool_nodes(rows, how, 1.0)


def standardise(x: Tensor, mask: Tensor, epsilon: float = 1e-5) -> Tensor:
    """Each channel of (B, n, n, C) to mean 0 and variance 1 over each graph's real pairs: a masked InstanceNorm."""
    rows, pairs = _rows(x, mask)
    return pairs.standardise(rows, epsilon).unflatten(1, x.shape[1:3])


def masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    """A softmax over the entries where `mask`, which broadcasts to `scores`, is 1. The others get 0."""
    real = (mask > 0).expand_as(scores)
    some = real.to(scores.dtype).amax(dim, keepdim=True) > 0  # Or a row of nothing but padding would give NaN.
    return torch.where(real, scores, torch.where(some, -torch.inf, 0.0)).softmax(dim) * real


def _rows(x: Tensor, mask: Tensor, how: Pooling = "max") -> tuple[Tensor, DensePairs]:
    require(how in ("max", "sum", "mean"), "how", how, "max, sum or mean")
    require(x.ndim == 4 and x.shape[1] == x.shape[2], "x's shape", tuple(x.shape), "(B, n, n, channels)")
    pairs = DensePairs(x, mask)
    return pairs.clear(x.flatten(1, 2)), pairs
