"""The FGNN layer: Zhang, Wu and Lee, "Factor Graph Neural Network", Algorithm 1.

g_c = max over i in c of Q(t_ci) M([g_c, f_i])      variable to factor
f_i = max over c of i of Q(t_ci) M([g_c, f_i])      factor to variable

f_i are the features of variable i, and g_c those of factor c. M is an MLP. Q(t_ci) is a matrix that depends on the
edge's features t_ci. This is section 3.1 of the paper.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from graphkiln.runtime.tasks.factors.config import Aggregate
from graphkiln.train.networks.fgnn.structure import Structure
from graphkiln.train.networks.mlp import MLP


@dataclass(frozen=True)
class EdgeKind:
    """How one factor type's Q depends on the edge.

    shared:    one matrix.
    position:  one of `matrices`, by the variable's position in the factor.
    type:      one of `matrices`, by the edge's one-hot type.
    features:  a mixture of `matrices`, weighted by a small MLP of the edge's `features` numbers.
    """

    q: Literal["shared", "position", "type", "features"] = "shared"
    matrices: int = 1
    features: int = 0


class Message(nn.Module):
    """Q(t) M([g, f]). M's first layer is split, so that each half runs on nodes and not on edges."""

    def __init__(self, factor: int, variable: int, hidden: Sequence[int], out: int, kind: EdgeKind) -> None:
        super().__init__()
        self.kind = kind
        self.from_factor = nn.Linear(factor, hidden[0])
        self.from_variable = nn.Linear(variable, hidden[0], bias=False)
        self.deeper = MLP(hidden, activate=len(hidden) > 1)
        self.q = nn.Linear(hidden[-1], kind.matrices * out, bias=False)
        self.mixture = MLP([kind.features, 32, kind.matrices], activate=False) if kind.q == "features" else None

    def m(self, x: Tensor) -> Tensor:
        """M, from the sum of the two halves of its first layer."""
        hidden: Tensor = self.deeper(x.relu())
        return hidden

    def forward(self, g: Tensor, f: Tensor, structure: Structure) -> Tensor:
        """g (B, F, .) and f (B, V, .) -> each edge's message, by factor."""
        m = self.m(structure.by_factor(self.from_factor(g), self.from_variable(f)))
        if self.kind.q == "shared":
            return self.q(m)
        matrices = self.q.weight.unflatten(0, (self.kind.matrices, -1)).transpose(1, 2)  # (T, hidden, out)
        m = m.to(matrices.dtype)
        if self.kind.q == "position":
            return structure.by_position(m, matrices)
        assert structure.features is not None
        weights = structure.features.to(m.dtype)
        weights = weights if self.mixture is None else self.mixture(weights)  # (B, A, F, T)
        if weights.shape[0] == 1 and m.shape[0] != 1:
            # One structure for all items: form Q(t) once for each edge. An export folds it to a constant.
            q = (weights[0].to(m.dtype) @ matrices.flatten(1)).unflatten(-1, matrices.shape[1:])
            return (m.permute(1, 2, 0, 3) @ q).permute(2, 0, 1, 3)
        return (self.q(m).unflatten(-1, (self.kind.matrices, -1)) * weights[..., None]).sum(-2)

    def at_variables(self, g: Tensor, f: Tensor, structure: Structure, aggregate: Aggregate) -> Tensor:
        """The same messages by variable; or for "sum" their sum (B, V, out)."""
        if self.kind.q != "shared":
            messages = structure.regrouped(self(g, f, structure))
            return structure.sum_at_variables(messages) if aggregate == "sum" else messages
        m = self.m(structure.by_variable(self.from_factor(g), self.from_variable(f)))
        return self.q(structure.sum_at_variables(m) if aggregate == "sum" else m)


class VariableToFactor(nn.ModuleList):
    """Line 2 of Algorithm 1, with one Message for each factor type."""

    def forward(self, g: Sequence[Tensor], f: Tensor, structures: Sequence[Structure]) -> list[Tensor]:
        return [
            structure.max_at_factors(message(own, f, structure))
            for message, own, structure in zip(self, g, structures, strict=True)
        ]


class FactorToVariable(nn.ModuleList):
    """Line 4 of Algorithm 1, over the factors of all types. A variable in no factor gets 0."""

    def __init__(self, messages: Sequence[Message], aggregate: Aggregate = "max") -> None:
        super().__init__(messages)
        self.aggregate = aggregate

    def forward(self, g: Sequence[Tensor], f: Tensor, structures: Sequence[Structure]) -> Tensor:
        first, *rest = (
            message.at_variables(own, f, structure, self.aggregate)  # type: ignore[operator]
            for message, own, structure in zip(self, g, structures, strict=True)
        )
        return (
            sum(rest, first) if self.aggregate == "sum" else structures[0].max_at_variables([first, *rest], structures)
        )
