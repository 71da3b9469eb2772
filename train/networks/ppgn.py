"""PPGN: Maron, Ben-Hamu, Serviansky and Lipman, "Provably Powerful Graph Networks", sections 6 and 7."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from graphkiln.runtime.schema import require
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.gather import take
from graphkiln.train.networks.mlp import MLP
from graphkiln.train.networks.pairs import ColourPairs, DensePairs, Pairs


@dataclass(frozen=True)
class PPGNConfig:
    width: int | tuple[int, ...] = 64  # b: one for all blocks, or a list with one for each.
    blocks: int = 3  # Not read if `width` is a list.
    depth: int = 2  # d: the layers in m1 and m2.
    head: Literal["per-block", "mlp"] = "per-block"  # The paper's suffix (ii) or (i).
    head_widths: tuple[int, ...] = (512, 256)  # The hidden layers of the "mlp" head.

    def __post_init__(self) -> None:
        require(self.blocks >= 1, "blocks", self.blocks, "at least 1")
        require(self.widths and min(self.widths) >= 1, "width", self.width, "at least 1 for each block")
        require(self.depth >= 1, "depth", self.depth, "at least 1")
        require(min(self.head_widths, default=1) >= 1, "head_widths", self.head_widths, "positive")

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.width,) * self.blocks if isinstance(self.width, int) else tuple(self.width)


class Block(nn.Module):
    """Figure 2: m4([X, m1(X) m2(X)]). m4 is linear, so it is kept as its two halves and nothing is joined."""

    def __init__(self, a: int, b: int, config: PPGNConfig) -> None:
        super().__init__()
        self.m1 = MLP([a] + [b] * config.depth, activate=True)
        self.m2 = MLP([a] + [b] * config.depth, activate=True)
        self.m4_input = nn.Linear(a, b)
        self.m4_product = nn.Linear(b, b, bias=False)

    def forward(self, x: Tensor, pairs: Pairs) -> Tensor:
        w = pairs.product(self.m1(x), self.m2(x))
        return pairs.carry(self.m4_input(x)) + self.m4_product(w)


class PPGN(Network):
    """Equation 6: blocks, the invariant layer h, and a head."""

    def __init__(self, config: PPGNConfig, channels: int, outputs: int) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(Block(a, b, config) for a, b in pairwise((channels, *config.widths)))
        hidden = config.head_widths if config.head == "mlp" else ()
        read = config.widths[-1:] if config.head == "mlp" else config.widths
        self.heads = nn.ModuleList(MLP([2 * b, *hidden, outputs], activate=False) for b in read)
        self._initialise()

    def forward(self, x: Tensor | Mapping[str, Tensor], mask: Tensor | None = None) -> Tensor:
        """(B, outputs) from a batch made by `collate`, or from x (B, n, n, channels) and a node mask (B, n)."""
        return (self.trace(x) if isinstance(x, Mapping) else self._dense(x, mask))[0]

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output and each block's rows, from an encoded batch in either form."""
        mask = inputs.get("node_mask")
        if "pick1" not in inputs:
            return self._dense(take(inputs["table"], inputs["index0"]), mask)
        rounds = [
            ColourPairs(inputs[f"index{t}"], inputs[f"pick{t + 1}"], inputs[f"size{t + 1}"], inputs["node_mask"])
            for t in range(len(self.blocks))
        ]
        return self._run(inputs["table"], rounds)

    def bulk_layers(self) -> list[str]:
        reading_the_input = {"blocks.0.m1.0", "blocks.0.m2.0", "blocks.0.m4_input"}
        return [name for name in self.linear_layers("blocks.") if name not in reading_the_input]

    def _dense(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        pairs = DensePairs(x, mask)
        return self._run(pairs.clear(x.flatten(1, 2)), [pairs] * len(self.blocks))

    def _run(self, x: Tensor, rounds: Sequence[Pairs]) -> tuple[Tensor, list[Tensor]]:
        features = []
        for block, pairs in zip(self.blocks, rounds, strict=True):
            x = block(x, pairs)
            features.append(x)
        read = -len(self.heads)
        first, *rest = (
            head(pairs.pool(x)) for head, pairs, x in zip(self.heads, rounds[read:], features[read:], strict=True)
        )
        return sum(rest, first), features

    @torch.no_grad()
    def _initialise(self) -> None:
        """Xavier weights and zero biases, as the authors have them."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    layer.bias.zero_()

        for block in self.modules():
            if isinstance(block, Block):
                b, a = block.m4_input.weight.shape
                m4 = nn.init.xavier_uniform_(torch.empty(b, a + b))
                block.m4_input.weight.copy_(m4[:, :a])
                block.m4_product.weight.copy_(m4[:, a:])
