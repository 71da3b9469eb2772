"""How FGNN's layers see one factor type's edges: in padded tables, or in a list.

A batch dimension of 1 means one structure for all items. `features` are each edge's t of Q(t); an edge type is a
one-hot row.

The padded tables need no scatter, which suits ONNX. There a message step is a gather, a product, a mask and a maximum.

In shapes, B is the batch, F the factors, V the variables, E the edges and C the channels. A is the arity, which is the
most variables in a factor. D is the degree, which is the most factors at a variable.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from graphkiln.train.networks.gather import masked_max, take
from graphkiln.train.networks.operators import operator


class Structure:
    """From `factor_tables`, with a batch dimension. A mask may be left out if its table has no padding.

    A value on edges is (B, A, F, C) by factor, and (B, D, V, C) by variable. The short dimension comes first, so that
    a maximum over it runs along whole rows.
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

    def by_factor(self, g: Tensor, f: Tensor) -> Tensor:
        """On each edge, the sum of its factor's g and its variable's f."""
        return g.unsqueeze(1) + take(f, self.members)

    def by_variable(self, g: Tensor, f: Tensor) -> Tensor:
        return take(g, self.factors) + f.unsqueeze(1)

    def regrouped(self, x: Tensor) -> Tensor:
        """Reorder values on edges from the layout by factor to the layout by variable."""
        return take(x.flatten(1, 2), self.edges)

    def by_position(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each edge by its position's matrix, in one product a position. Broadcasting would copy them."""
        products = x.transpose(0, 1).flatten(1, 2) @ matrices[: x.shape[1]]
        return products.unflatten(1, (x.shape[0], x.shape[2])).transpose(0, 1)

    def from_others(self, x: Tensor, f: Tensor, message: Callable[[Tensor], Tensor]) -> Tensor:
        """On each edge, the largest message(x + f) over the other variables of its factor."""
        positions = torch.arange(self.members.shape[1], device=f.device)
        real = (positions[:, None] != positions)[None, :, :, None]
        real = real if self.member_real is None else real & self.member_real[:, :, None]
        return masked_max(message(take(f, self.members)[:, :, None] + x[:, None]), real)

    def max_at_factors(self, x: Tensor) -> Tensor:
        return masked_max(x, self.member_real)

    def sum_at_variables(self, x: Tensor) -> Tensor:
        return (x if self.factor_real is None else x * self.factor_real[..., None].to(x.dtype)).sum(1)

    @staticmethod
    def max_at_variables(messages: Sequence[Tensor], structures: Sequence[Any]) -> Tensor:
        """Each variable's largest message, over all factor types. A variable in no factor gets 0."""
        if len(messages) == 1:
            return masked_max(messages[0], structures[0].factor_real)
        real = [torch.ones_like(s.factors) > 0 if s.factor_real is None else s.factor_real for s in structures]
        return masked_max(torch.cat(list(messages), dim=1), torch.cat(real, dim=1))


def _short_first(index: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if mask is None:
        return index.transpose(1, 2), None
    real = mask.transpose(1, 2) > 0
    return torch.where(real, index.transpose(1, 2), 0), real


class EdgeList(Structure):
    """One item's `edge_lists`, as an exported program has them. A value on edges is (1, E, C), with no padding."""

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.lists, self.factor, self.variable = tables, tables["edge_factor"], tables["edge_variable"]
        self.count, self.variables = tables["members"].shape[1], tables["incidence"].shape[1]
        self.features = tables.get("edge_rows")
        if self.features is None and "edge_features" in tables:
            self.features = tables["edge_features"][0, self.factor, tables["edge_position"]]

    def by_factor(self, g: Tensor, f: Tensor) -> Tensor:
        return take(g, self.factor) + take(f, self.variable)

    by_variable = by_factor

    def regrouped(self, x: Tensor) -> Tensor:
        return x

    def by_position(self, x: Tensor, matrices: Tensor) -> Tensor:
        return linear_by(x, matrices, self.lists["edge_position"])

    def from_others(self, x: Tensor, f: Tensor, message: Callable[[Tensor], Tensor]) -> Tensor:
        edge, other = self.lists["pair_edge"], self.lists["pair_variable"]
        return scatter(message(take(f, other) + take(x, edge)), edge, x.shape[1], "max")

    def max_at_factors(self, x: Tensor) -> Tensor:
        return scatter(x, self.factor, self.count, "max")

    def sum_at_variables(self, x: Tensor) -> Tensor:
        return scatter(x, self.variable, self.variables, "sum")

    @staticmethod
    def max_at_variables(messages: Sequence[Tensor], structures: Sequence[Any]) -> Tensor:
        empty = -torch.inf if len(messages) > 1 else 0
        each = (
            scatter(x, own.variable, own.variables, "max", empty) for x, own in zip(messages, structures, strict=True)
        )
        largest = reduce(torch.maximum, each)
        return torch.where(largest == empty, 0.0, largest) if empty else largest


def structure_of(tables: Mapping[str, Tensor]) -> Structure:
    return (EdgeList if "edge_factor" in tables else Structure)(tables)


@operator
def scatter(x: Tensor, index: Tensor, count: int, how: str, empty: float = 0) -> Tensor:
    start, places = x.new_full((1, count, x.shape[2]), empty), index.long()[..., None].expand_as(x)
    return start.scatter_reduce(1, places, x, "amax" if how == "max" else how, include_self=False)


@operator
def linear_by(x: Tensor, matrices: Tensor, by: Tensor) -> Tensor:
    return (x[..., None, :] @ matrices[by]).squeeze(-2)
