"""Row lookup and masked maximum: the two operations that stand in for a scatter."""

import torch
from torch import Tensor


def take(rows: Tensor, index: Tensor) -> Tensor:
    """rows (B, R, C) at index (B, ...) -> (B, ..., C), as one Gather. An index (1, ...) serves all items."""
    if index.shape[0] == 1:
        return rows.index_select(1, index.flatten()).unflatten(1, index.shape[1:])
    start = torch.arange(rows.shape[0], dtype=index.dtype, device=index.device) * rows.shape[1]
    flat = index.flatten(1) + start[:, None]
    return rows.flatten(0, 1).index_select(0, flat.flatten()).view(*index.shape, rows.shape[2])


def masked_max(x: Tensor, real: Tensor | None) -> Tensor:
    """The maximum of x (B, R, ..., C) over the rows R that are `real` (B, R, ...); 0 if there are none.

    Padding is pushed to minus infinity: zeros would win over negative values, and a large finite number
    would overflow fp16.
    """
    if real is None:
        return x.amax(1)
    largest = (x + torch.where(real, 0.0, -torch.inf).to(x.dtype)[..., None]).amax(1)
    return torch.where(real.float().amax(1)[..., None] > 0, largest, 0.0)
