"""How a PPGN block sees the node pairs of a batch: each one by itself, or by colour class.

Either way features are rows, (B, rows, C), so the same block runs on both.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.train.networks.gather import masked_max, take


class Pairs(ABC):
    """`size` (B, rows, 2) counts the real pairs behind each output row, on the diagonal and off it."""

    size: Tensor

    @abstractmethod
    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """The matrix product of each channel, from the block's input rows to its output rows."""

    @abstractmethod
    def carry(self, x: Tensor) -> Tensor:
        """Input rows as output rows."""

    def pool(self, x: Tensor) -> Tensor:
        """The invariant layer h: (B, 2C), the maximum over the diagonal and over the rest."""
        return torch.cat([masked_max(x, self.size[..., part] > 0) for part in (0, 1)], dim=-1)


class DensePairs(Pairs):
    """Row i n + j is the pair (i, j). `mask` (B, n) marks the real nodes; None means all."""

    def __init__(self, x: Tensor, mask: Tensor | None) -> None:
        batch, self.n = x.shape[:2]
        real = x.new_ones(batch, self.n, dtype=torch.bool) if mask is None else mask > 0
        both = real[:, :, None] & real[:, None, :]
        nodes = torch.arange(self.n, device=x.device)
        diagonal = nodes[:, None] == nodes[None, :]
        self.real = None if mask is None else both.flatten(1)[..., None]
        self.size = torch.stack([both & diagonal, both & ~diagonal], dim=-1).flatten(1, 2).float()

    def clear(self, x: Tensor) -> Tensor:
        return x if self.real is None else torch.where(self.real, x, 0.0)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        # A bias has made the padding non-zero, and the product would sum it.
        shape = (self.n, self.n)
        return _channel_product(self.clear(left).unflatten(1, shape), right.unflatten(1, shape))

    def carry(self, x: Tensor) -> Tensor:
        return x


class ColourPairs(Pairs):
    """A row is a colour class. The tensors are one round's, from `runtime.graphs.colours`."""

    def __init__(self, index: Tensor, pick: Tensor, size: Tensor, mask: Tensor) -> None:
        self.real = (mask[:, :, None] > 0) & (mask[:, None, :] > 0)
        self.index, self.size = index, size
        # Padded rows become copies of a real pair, so that nothing in them can overflow.
        i, j, self.parent = torch.where(size.sum(-1, keepdim=True) > 0, pick, 0).unbind(-1)
        self.pair = i * index.shape[1] + j

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        # Padded pairs look up a row of zeros, which is cheaper than masking n x n x C values.
        index = torch.where(self.real, self.index + 1, 0)
        left, right = (take(functional.pad(rows, (0, 0, 1, 0)), index) for rows in (left, right))
        return take(_channel_product(left, right), self.pair)

    def carry(self, x: Tensor) -> Tensor:
        return take(x, self.parent)


def _channel_product(left: Tensor, right: Tensor) -> Tensor:
    """(B, n, n, C) twice -> (B, n n, C)"""
    return (left.permute(0, 3, 1, 2) @ right.permute(0, 3, 1, 2)).flatten(2).transpose(1, 2)
