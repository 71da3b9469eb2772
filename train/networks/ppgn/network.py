"""PPGN: Maron, Ben-Hamu, Serviansky and Lipman, "Provably Powerful Graph Networks", sections 5 to 7."""

import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import RADIAL_RANGE
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.gather import take
from graphkiln.train.networks.mlp import MLP
from graphkiln.train.networks.ppgn.equivariant import Equivariant
from graphkiln.train.networks.ppgn.joined.pairs import JoinedPairs
from graphkiln.train.networks.ppgn.pairs import ColourPairs, DensePairs, Pairs
from graphkiln.train.networks.ppgn.triples import Triples

# Above this many values in a block's output, training recomputes the block in the backward pass, to save memory.
_TOO_MANY_TO_KEEP = 2e7
PER = "graph", "node", "pair"
INPUT_LAYERS = tuple(f"blocks.0.{name}" for name in ("m1.0", "m2.0", "m3.0", "m4_input", "equivariant"))


class Block(nn.Module):
    """Figure 2: m4([X, m1(X) m2(X)]). m4 is linear, so it is kept as its two halves and nothing is joined."""

    def __init__(self, a: int, b: int, config: PPGNConfig) -> None:
        super().__init__()
        self.config = config
        factors = config.order if config.product or config.order == 3 else 1
        self.m1, self.m2, self.m3 = (
            MLP([a] + [b] * config.depth, activate=True) if k < factors else None for k in range(3)
        )
        self.m4_input = nn.Linear(a, b)
        self.m4_product = nn.Linear(b if config.product else factors * b, b, bias=False)
        self.equivariant = Equivariant(a, b) if config.linear else None

    def forward(self, x: Tensor, pairs: Pairs) -> Tensor:
        w = self._combine([pairs.each(m, x) for m in (self.m1, self.m2, self.m3) if m is not None], pairs)
        w = pairs.standardise(w, self.config.epsilon) if self.config.normalise else w
        y = pairs.carry(pairs.each(self.m4_input, x)) + pairs.each(self.m4_product, w)
        y = y if self.equivariant is None else y + self.equivariant(x, pairs)
        if self.config.normalise:
            standard = pairs.standardise(y, self.config.epsilon)
            y = standard + y * pairs.lone() if self.config.lone_nodes else standard
        return y.relu() if self.config.relu_after_m4 else y

    def _combine(self, factors: list[Tensor], pairs: Pairs) -> Tensor:
        if self.config.product:
            w = pairs.product(*factors)
        elif isinstance(pairs, Triples):
            w = pairs.neighbourhood_sums(*factors)
        else:
            return factors[0]
        return w if self.config.sum_scale == 1 else w * self.config.sum_scale


class PPGN(Network):
    """The network of the PPGN paper's equation 6: blocks, a pooling, and a head.

    It answers `per` "graph", "node" or "pair". For a node, the head reads the node's diagonal entry and a pool of its
    row. For the pair (i, j), it reads the entries (i, j) and (j, i). With coordinates, the last input channel is the
    distance.
    """

    def __init__(self, config: PPGNConfig, channels: int, outputs: int, per: str = "graph") -> None:
        super().__init__()
        require(per in PER, "per", per, "graph, node or pair")
        require(per == "graph" or config.order == 2, "order", config.order, f"2 to answer for each {per}")
        self.config, self.per = config, per
        channels += config.radial_basis
        channels = Triples.channels(channels) if config.order == 3 else channels
        self.blocks = nn.ModuleList(Block(a, b, config) for a, b in pairwise((channels, *config.widths)))
        hidden = config.head_widths if config.head == "mlp" else ()
        read = config.widths[-1:] if config.head == "mlp" else config.widths
        self.heads = nn.ModuleList(MLP([2 * b, *hidden, outputs], activate=False) for b in read)
        self._initialise()

    @property
    def amplifies_rounding(self) -> bool:
        return self.config.normalise

    def forward(self, x: Tensor | Mapping[str, Tensor], mask: Tensor | None = None) -> Tensor:
        """From a batch made by `collate`, or from x (B, n, n, channels) and a node mask (B, n).

        It gives (B, outputs), (B, n, outputs) or (B, n, n, outputs).
        """
        return (self.trace(x) if isinstance(x, Mapping) else self._dense(x, mask))[0]

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        if "starts" in inputs:
            return self._run(inputs["table"], [JoinedPairs(inputs, t) for t in range(len(self.blocks))])
        if "pick1" in inputs:
            mask = inputs["node_mask"]
            rounds = [
                ColourPairs(inputs[f"index{t}"], inputs[f"pick{t + 1}"], inputs[f"size{t + 1}"], mask)
                for t in range(len(self.blocks))
            ]
            return self._run(inputs["table"], rounds)
        return self._dense(_expanded(inputs), inputs.get("node_mask"))

    def bulk_layers(self) -> list[str]:
        return [name for name in self.linear_layers("blocks.") if not name.startswith(INPUT_LAYERS)]

    def _dense(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        pairs = _dense_pairs(x, mask)
        x = pairs.clear(x.flatten(1, 2))
        if self.config.radial_basis:
            x = torch.cat([x, _radial(x[..., -1:], self.config.radial_basis)], dim=-1)
        if self.config.order == 2:
            return self._run(x, [pairs] * len(self.blocks))
        triples = Triples(pairs)
        return self._run(triples.lift(x), [triples] * len(self.blocks))

    def _run(self, x: Tensor, rounds: Sequence[Pairs]) -> tuple[Tensor, list[Tensor]]:
        features = []
        for block, pairs, width in zip(self.blocks, rounds, self.config.widths, strict=True):
            recompute = self.training and pairs.size.numel() / 2 * width > _TOO_MANY_TO_KEEP
            x = (
                checkpoint(block, x, pairs, use_reentrant=False, preserve_rng_state=False)
                if recompute
                else block(x, pairs)
            )
            features.append(x)
        read = -len(self.heads)
        with torch.autocast(x.device.type, enabled=False):  # bf16 outputs would be too coarse for a regression.
            first, *rest = (
                head(_at_least_fp32(self._read(x, pairs)))
                for head, pairs, x in zip(self.heads, rounds[read:], features[read:], strict=True)
            )
        return sum(rest, first), features

    def _read(self, x: Tensor, pairs: Pairs) -> Tensor:
        if self.per == "graph":
            return pairs.pool(x, self.config.pooling, self.config.sum_scale)
        assert isinstance(pairs, DensePairs)
        if self.per == "node":
            return pairs.pool_nodes(_at_least_fp32(x), self.config.pooling, self.config.sum_scale)
        x = x.unflatten(1, (pairs.n, pairs.n))
        return torch.cat([x, x.transpose(1, 2)], dim=-1)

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
                halves = block.m4_input.weight, block.m4_product.weight
                m4 = nn.init.xavier_uniform_(torch.cat(halves, dim=1))
                for half, values in zip(halves, m4.split([half.shape[1] for half in halves], dim=1), strict=True):
                    half.copy_(values)


def dense_inputs(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The dense form as x (B, n, n, channels), with zeros in the padding, and the node mask (B, n)."""
    x = _expanded(inputs)
    mask = inputs["node_mask"] if "node_mask" in inputs else x.new_ones(x.shape[:2])
    return torch.where((mask[:, :, None] * mask[:, None, :] > 0)[..., None], x, 0.0), mask


def _dense_pairs(x: Tensor, mask: Tensor | None) -> DensePairs:
    if x.is_cuda and torch.is_grad_enabled() and torch.is_autocast_enabled("cuda") and find_spec("triton"):
        from graphkiln.train.networks.ppgn.fused import FusedPairs

        return FusedPairs(x, mask)
    return DensePairs(x, mask)


def _expanded(inputs: Mapping[str, Tensor]) -> Tensor:
    x = take(inputs["table"], inputs["index0"])
    return torch.cat([x, inputs["distance"][..., None]], dim=-1) if "distance" in inputs else x


def _radial(distance: Tensor, count: int) -> Tensor:
    low, high = map(math.log, RADIAL_RANGE)
    position = ((distance + 1e-3).log() - low) * (max(1, count - 1) / (high - low))
    return (
        -(position - torch.arange(count, dtype=distance.dtype, device=distance.device)).square().clamp(max=30)
    ).exp()


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
