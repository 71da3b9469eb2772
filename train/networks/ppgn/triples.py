"""Third-order networks: features on triples of nodes (the PPGN paper, section 5 and the end of section 6)."""

import torch
from torch import Tensor

from graphkiln.train.networks.ppgn.pairs import DensePairs, Pairs


class Triples(Pairs):
    """Row (i n + j) n + k is the triple (i, j, k). Its "diagonal" is the triples (i, i, i)."""

    def __init__(self, pairs: DensePairs) -> None:
        self.pairs, self.shape = pairs, (pairs.n,) * 3
        nodes, same = pairs.nodes, pairs.diagonal
        real = nodes[:, :, None, None] & nodes[:, None, :, None] & nodes[:, None, None, :]
        diagonal = same[:, :, None] & same[None, :, :]
        self.real = real[..., None]
        self.size = torch.stack([real & diagonal, real & ~diagonal], dim=-1).flatten(1, 3).float()

    @staticmethod
    def channels(pair_channels: int) -> int:
        return 6 * pair_channels + 3

    def lift(self, x: Tensor) -> Tensor:
        """Pairs (B, n n, C) -> each triple's isomorphism type: its three nodes, and its three pairs."""
        x = x.unflatten(1, self.shape[:2])
        same = self.pairs.diagonal[None, ..., None].to(x.dtype)
        node, pair = (x * same).sum(2), torch.cat([x, same.expand(x.shape[0], -1, -1, -1)], dim=-1)
        parts = [node[:, :, None, None], node[:, None, :, None], node[:, None, None, :]]
        parts += [pair[:, :, :, None], pair[:, :, None, :], pair[:, None, :, :]]
        return torch.cat([part.expand(-1, *self.shape, -1) for part in parts], dim=-1).flatten(1, 3)

    def product(self, *factors: Tensor) -> Tensor:
        """The generalised product, as strong as 3-FWL: the sum over v of A[v, j, k] B[i, v, k] C[i, j, v]."""
        a, b, c = map(self._cleared, factors)
        # Axes (B, i, j, k, v, C).
        a, b = a.permute(0, 2, 3, 1, 4)[:, None], b.transpose(2, 3)[:, :, None]
        return (a * b * c[:, :, :, None]).sum(4).flatten(1, 3)

    def neighbourhood_sums(self, *factors: Tensor) -> Tensor:
        """Section 5's layer, as strong as 3-WL: the j-th factor summed over position j, and copied back along it."""
        sums = [self._cleared(x).sum(axis, keepdim=True) for axis, x in enumerate(factors, start=1)]
        return torch.cat([part.expand(-1, *self.shape, -1) for part in sums], dim=-1).flatten(1, 3)

    def carry(self, x: Tensor) -> Tensor:
        return x

    def _cleared(self, x: Tensor) -> Tensor:
        return torch.where(self.real, x.unflatten(1, self.shape), 0.0)
