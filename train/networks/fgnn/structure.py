"""One factor type's edges, as FGNN's layers read them."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Structure:
    """From the tables of `runtime.tasks.factors.tables`, each with a leading batch dimension.

    A batch dimension of 1 means one structure for all items. A mask may be left out if its table has no
    padding. `edge_features` (B, factors, arity, E) are the t of Q(t); an edge type is a one-hot row.
    Here the short dimension comes first, so that a maximum over it runs along whole rows.
    """

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.members, self.member_real = _short_first(tables["members"], tables.get("member_mask"))  # (B, A, F)
        factor, position = tables["incidence"].unbind(-1)
        self.factors, self.factor_real = _short_first(factor, tables.get("incidence_mask"))  # (B, D, V)
        position, _ = _short_first(position, tables.get("incidence_mask"))
        self.edges = position * self.members.shape[2] + self.factors  # (B, D, V), into the A F edges.

        self.features = tables["edge_features"].transpose(1, 2) if "edge_features" in tables else None
        if self.features is not None and self.member_real is not None:
            self.features = torch.where(self.member_real[..., None], self.features, 0.0)


def _short_first(index: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if mask is None:
        return index.transpose(1, 2), None
    real = mask.transpose(1, 2) > 0
    return torch.where(real, index.transpose(1, 2), 0), real
