"""The general linear equivariant layer on pairs: Maron et al., "Invariant and Equivariant Graph Networks".

This is section 3.1 of the PPGN paper.
"""

import torch
from torch import Tensor, nn

from graphkiln.train.networks.ppgn.pairs import DensePairs


class Equivariant(nn.Module):
    """All 15 operations but the identity, which the block has already, and the bias on the diagonal.

    They are the transpose (1); the diagonal, the row means or the column means, copied to the diagonal, the
    rows or the columns (9); and the mean of the diagonal or of everything, copied to the diagonal or
    everywhere (4). Weights are applied before the copy, so only the transpose costs n^2 products.
    """

    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        self.transposed = nn.Linear(a, b, bias=False)
        self.from_nodes = nn.Linear(3 * a, 3 * b, bias=False)
        self.from_graph = nn.Linear(2 * a, 2 * b)

    def forward(self, x: Tensor, pairs: DensePairs) -> Tensor:
        """(B, n n, a) -> (B, n n, b). Means are over the real nodes."""
        x = pairs.clear(x).unflatten(1, (pairs.n, pairs.n))
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        on_diagonal = pairs.diagonal[..., None].to(x.dtype)
        n = pairs.nodes.to(x.dtype).sum(1).clamp(min=1)[:, None, None]
        diagonal, rows, columns = (x * on_diagonal).sum(2), x.sum(2) / n, x.sum(1) / n  # (B, n, a)
        whole = torch.cat([diagonal, rows], dim=-1).sum(1, keepdim=True) / n  # (B, 1, 2a)

        to_diagonal, to_rows, to_columns = self.from_nodes(torch.cat([diagonal, rows, columns], dim=-1)).chunk(3, -1)
        all_diagonal, everywhere = self.from_graph(whole).chunk(2, -1)
        out = self.transposed(x.transpose(1, 2)) + (to_rows + everywhere)[:, :, None] + to_columns[:, None]
        return (out + (to_diagonal + all_diagonal)[:, :, None] * on_diagonal).flatten(1, 2)
