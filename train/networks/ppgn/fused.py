"""`normalise` in two Triton kernels, for bf16 training on a GPU. Unfused, it moves most of a block's bytes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphkiln.train.networks.ppgn.pairs import DensePairs

_TILE = 32  # Pairs at a time. A program has one row of one graph's matrix.


class FusedPairs(DensePairs):
    def standardise(self, x: Tensor, epsilon: float) -> Tensor:
        return _Standardise.apply(x.contiguous(), self.nodes.sum(1), self.n, epsilon)

    def _sums(self, x: Tensor) -> Tensor:
        """Row by row, since one product over a large graph's pairs would occupy little of a GPU."""
        x = self.clear(x).unflatten(1, (self.n, self.n))
        diagonal = x.diagonal(0, 1, 2).sum(-1, dtype=torch.float32)
        return torch.stack([diagonal, x.sum(2, dtype=torch.float32).sum(1) - diagonal], dim=1)


class _Standardise(torch.autograd.Function):
    """y = s (x - E x), with s = (Var x + epsilon)^-1/2. Then dx = s (dy - E dy - y E[y dy])."""

    @staticmethod
    def forward(context: Any, x: Tensor, nodes: Tensor, n: int, epsilon: float) -> Tensor:
        mean, square = _means(x, x, nodes, n)
        scale = ((square - mean * mean).clamp(min=0) + epsilon).rsqrt()
        y = _residual(x, x, mean, torch.zeros_like(mean), scale, nodes, n)
        context.save_for_backward(y, scale, nodes)
        context.n = n
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (y, scale, nodes), dy, n = context.saved_tensors, gradients[0].contiguous(), context.n
        mean, slope = _means(dy, y, nodes, n)
        return _residual(dy, y, mean, slope, scale, nodes, n), None, None, None


def _means(a: Tensor, b: Tensor, nodes: Tensor, n: int) -> Tensor:
    """(B, n n, C) twice -> (2, B, C): the means of a and of a b over each graph's real pairs."""
    batch, _, width = a.shape
    rows = a.new_empty(2, batch, n, width, dtype=torch.float32)
    _means_kernel[batch, n](a, b, nodes, rows[0], rows[1], width, triton.next_power_of_2(width), _TILE)
    return rows.sum(2)


def _residual(a: Tensor, b: Tensor, mean: Tensor, slope: Tensor, scale: Tensor, nodes: Tensor, n: int) -> Tensor:
    """scale (a - mean - slope b) on the real pairs, and 0 on the padding."""
    out, (batch, _, width) = torch.empty_like(a), a.shape
    _residual_kernel[batch, n](a, b, mean, slope, scale, nodes, out, width, triton.next_power_of_2(width), _TILE)
    return out


@triton.jit
def _means_kernel(
    a: tl.tensor, b: tl.tensor, nodes: tl.tensor, first: tl.tensor, second: tl.tensor,
    C: tl.constexpr, LANES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    graph, i, n, c = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.arange(0, LANES)
    size, row = tl.load(nodes + graph).to(tl.int32), graph * n + i
    sums, products = tl.zeros((TILE, LANES), tl.float32), tl.zeros((TILE, LANES), tl.float32)
    start = 0
    while (start < size) & (i < size):
        j = start + tl.arange(0, TILE)[:, None]
        at, real = (row * n + j) * C + c[None, :], (j < size) & (c[None, :] < C)
        values = tl.load(a + at, real, 0.0).to(tl.float32)
        sums += values
        products += values * tl.load(b + at, real, 0.0).to(tl.float32)
        start += TILE
    count = tl.maximum(size * size, 1).to(tl.float32)
    tl.store(first + row * C + c, tl.sum(sums, 0) / count, c < C)
    tl.store(second + row * C + c, tl.sum(products, 0) / count, c < C)


@triton.jit
def _residual_kernel(
    a: tl.tensor, b: tl.tensor, mean: tl.tensor, slope: tl.tensor, scale: tl.tensor, nodes: tl.tensor, out: tl.tensor,
    C: tl.constexpr, LANES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    graph, i, n, c = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.arange(0, LANES)[None, :]
    size, own = tl.load(nodes + graph).to(tl.int32), graph * C + c
    m, k, s = tl.load(mean + own, c < C, 0.0), tl.load(slope + own, c < C, 0.0), tl.load(scale + own, c < C, 0.0)
    start = 0
    while start < n:
        j = start + tl.arange(0, TILE)[:, None]
        at, real = ((graph * n + i) * n + j) * C + c, (i < size) & (j < size) & (c < C)
        y = s * (tl.load(a + at, real, 0.0).to(tl.float32) - m - k * tl.load(b + at, real, 0.0).to(tl.float32))
        tl.store(out + at, tl.where(real, y, 0.0), (j < n) & (c < C))
        start += TILE
