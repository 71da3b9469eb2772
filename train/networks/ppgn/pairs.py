"""How a PPGN block sees the node pairs of a batch: each one by itself, or by colour class.

Either way features are rows, (B, rows, C), so the same block runs on both.

A colour class is a set of pairs that have the same 2-FWL colour after t rounds. Such pairs have the same features after
t blocks, whatever the weights, so one row serves them all.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphkiln.runtime.program.operators import Pooling
from graphkiln.train.networks.gather import masked_max, take
from graphkiln.train.networks.mlp import MLP
from graphkiln.train.networks.operators import operator


class Pairs(ABC):
    """`size` (B, rows, 2) counts the real pairs behind each output row, on the diagonal and off it.

    It is float32, so sums over rows are taken in float32 or wider, whatever the features' type.
    """

    size: Tensor

    def each(self, layers: MLP | nn.Linear, x: Tensor) -> Tensor:
        """The layers, on each row. An MLP here ends in a ReLU."""
        return layers(x)

    @abstractmethod
    def product(self, *factors: Tensor) -> Tensor:
        """The matrix product of each channel, from the block's input rows to its output rows."""

    @abstractmethod
    def carry(self, x: Tensor) -> Tensor:
        """Copy values from the block's input rows to its output rows."""

    @operator
    def pool(self, x: Tensor, how: Pooling, sum_scale: float) -> Tensor:
        """The invariant layer h: (B, 2C), over the diagonal and over the rest. An empty part gives 0."""
        if how == "max":
            return self._largest(x)
        sums = self._sums(x)
        if how == "mean":
            return (sums / self._counts().clamp(min=1)).flatten(1)
        return torch.cat([sums[:, 0] * sum_scale, sums[:, 1] * sum_scale**2], dim=-1)

    @operator
    def standardise(self, x: Tensor, epsilon: float) -> Tensor:
        """Each channel to mean 0 and variance 1 over each graph's own real pairs."""
        size = self.size.sum(2, keepdim=True)
        count = size.sum(1, keepdim=True).clamp(min=1)
        centred = x - self._sums(x).sum(1, keepdim=True) / count
        # Once more, for the first mean's rounding, which a nearly constant channel would magnify.
        centred = centred - self._sums(centred.detach()).sum(1, keepdim=True) / count
        variance = self._sums(centred * centred).sum(1, keepdim=True) / count + epsilon
        scale = variance.sqrt() / variance  # NaN if that overflowed, where rsqrt would give 0.
        # Padding is far from the mean, and would grow without bound.
        return centred * scale * size.clamp(max=1)

    def lone(self) -> Tensor:
        """A factor for the output rows: 1 in a graph of one node, and 0 in any other."""
        return 1 - self.pool(self.size[..., 1:], "max", 1)[:, None, 1:].clamp(max=1)

    def _largest(self, x: Tensor) -> Tensor:
        return torch.cat([masked_max(x, self.size[..., part] > 0) for part in (0, 1)], dim=-1)

    def _counts(self) -> Tensor:
        """(B, 2, 1)"""
        return self.size.sum(1)[..., None]

    def _sums(self, x: Tensor) -> Tensor:
        """(B, 2, C). A product adds in blocks; ONNX Runtime's ReduceSum adds in one run, and drifts on large graphs."""
        dtype = torch.promote_types(x.dtype, self.size.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return self.size.to(dtype).transpose(1, 2) @ x.to(dtype)


class DensePairs(Pairs):
    """Row i n + j is the pair (i, j). `mask` (B, n) marks the real nodes; None means all."""

    def __init__(self, x: Tensor, mask: Tensor | None) -> None:
        batch, self.n = x.shape[:2]
        self.nodes = x.new_ones(batch, self.n, dtype=torch.bool) if mask is None else mask > 0
        both = self.nodes[:, :, None] & self.nodes[:, None, :]
        positions = torch.arange(self.n, device=x.device)
        self.diagonal = positions[:, None] == positions[None, :]
        self.real = None if mask is None else both.flatten(1)[..., None]
        self.size = torch.stack([both & self.diagonal, both & ~self.diagonal], dim=-1).flatten(1, 2).float()

    def clear(self, x: Tensor) -> Tensor:
        return x if self.real is None else torch.where(self.real, x, 0.0)

    @operator
    def pool_nodes(self, x: Tensor, how: Pooling, sum_scale: float) -> Tensor:
        """(B, n, 2C): each node's own pair, and a pool over the rest of its row."""
        x, size = x.unflatten(1, (self.n, self.n)), self.size.unflatten(1, (self.n, self.n))
        own, rest = (size.to(x.dtype).transpose(2, 3) @ x).unbind(2)
        if how == "max":
            rest = masked_max(x.transpose(1, 2), size[..., 1].transpose(1, 2) > 0)
        else:
            rest = rest * sum_scale if how == "sum" else rest / size[..., 1:].sum(2).clamp(min=1)
        return torch.cat([own, rest], dim=-1)

    def product(self, *factors: Tensor) -> Tensor:
        # A bias has made the padding non-zero, and the product would sum it.
        left, right, shape = *factors, (self.n, self.n)
        return _channel_product(self.clear(left).unflatten(1, shape), right.unflatten(1, shape))

    def carry(self, x: Tensor) -> Tensor:
        return x


class ColourPairs(Pairs):
    """A row is a colour class. The tensors are one round's, from `runtime.tasks.graphs.colours`."""

    def __init__(self, index: Tensor, pick: Tensor, size: Tensor, mask: Tensor) -> None:
        self.real = (mask[:, :, None] > 0) & (mask[:, None, :] > 0)
        self.index, self.size = index, size
        # Padded rows become copies of a real pair, so that nothing in them can overflow.
        i, j, self.parent = torch.where(size.sum(-1, keepdim=True) > 0, pick, 0).unbind(-1)
        self.pair = i * index.shape[1] + j

    def product(self, *factors: Tensor) -> Tensor:
        # Padded pairs look up a row of zeros, which is cheaper than masking n x n x C values.
        index = torch.where(self.real, self.index + 1, 0)
        left, right = (take(functional.pad(rows, (0, 0, 1, 0)), index) for rows in factors)
        return take(_channel_product(left, right), self.pair)

    def carry(self, x: Tensor) -> Tensor:
        return take(x, self.parent)


def _channel_product(left: Tensor, right: Tensor) -> Tensor:
    """(B, n, n, C) twice -> (B, n n, C)"""
    if not left.requires_grad:
        left, right = (x.permute(0, 3, 1, 2).contiguous() for x in (left, right))  # Saves a copy of each matrix.
        return (left @ right).flatten(2).transpose(1, 2)
    left, right = (_Transpose.apply(x.flatten(1, 2)).unflatten(2, x.shape[1:3]) for x in (left, right))
    return _Transpose.apply((left @ right).flatten(2))


class _Transpose(torch.autograd.Function):
    """Transposes by copying, in both directions. A view would give strided gradients, which slow the next kernels."""

    @staticmethod
    def forward(context: object, x: Tensor) -> Tensor:
        return _transposed(x)

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> Tensor:
        return _transposed(gradients[0])


def _transposed(x: Tensor) -> Tensor:
    """(B, R, C) -> (B, C, R), contiguous. On a CPU, a channels-last shuffle is PyTorch's one vectorised transpose."""
    if not x.is_cpu:
        return x.transpose(1, 2).contiguous()
    batch, rows, channels = x.shape
    as_image = x.contiguous().view(batch, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(as_image, rows).reshape(batch, channels, rows)
