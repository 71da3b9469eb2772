"""Max-product on a join graph, with a small network that corrects the messages on cycles.

It follows Satorras and Welling, "Neural Enhanced Belief Propagation on Factor Graphs", 2021. The last layer starts at
zero, so training starts from damped max-product. Messages off the cycles are left alone, which keeps trees exact.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.factors.map_codec import LOWEST
from graphkiln.runtime.tasks.factors.normal_form import FORBIDDEN
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.gather import take
from graphkiln.train.networks.mlp import MLP

_ABSENT = -1e9  # Padding, which loses every maximum.
_SHARPNESS = 4  # From beliefs to scores.
_NOTES = 4  # The numbers that go with each message, for the network's own use.


@dataclass(frozen=True)
class CorrectedConfig:
    width: int = 24
    rounds: int = 32  # All with the same weights.
    value_weight: float = 2.0  # In the loss: of the answer's log value, against its agreement with the optimum.

    def __post_init__(self) -> None:
        for name in ("width", "rounds"):
            require(getattr(self, name) >= 1, name, getattr(self, name), "at least 1")
        require(self.value_weight >= 0, "value_weight", self.value_weight, "at least 0")


class CorrectedMaxProduct(Network):
    """The tensors of `MapCodec` -> scores (B, variables, states). Below, E counts edges and K states."""

    def __init__(self, config: CorrectedConfig) -> None:
        super().__init__()
        self.rounds = config.rounds
        self.context = nn.Linear(4, config.width)
        self.clock = nn.Parameter(torch.zeros(config.width))
        self.read = nn.Linear(6 + 3 * _NOTES, config.width, bias=False)
        self.mlp = MLP([config.width, config.width, 3 + _NOTES], activate=False)
        self.joint_damping = nn.Parameter(torch.zeros(()))
        for weight in self.mlp[-1].parameters():
            nn.init.zeros_(weight[:4])

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        unary = torch.where(inputs["allowed"] > 0, inputs["unary"], _ABSENT)
        variable, edges_at = inputs["edge_variable"], inputs["variable_edges"]
        edge_entries, joint_entries = inputs["edge_entries"].long(), inputs["joint_entries"].long()
        entry_edges = _flat(inputs["entry_edges"], edge_entries.shape[-1])
        entry_joints = _flat(inputs["entry_joints"], joint_entries.shape[-1])
        allowed = take(inputs["allowed"], variable)[..., None]  # (B, E, K, 1)
        per_state = allowed / allowed.sum(2, keepdim=True).clamp(min=1)
        per_edge = 1 / (edges_at > 0).to(unary.dtype).sum(1).clamp(min=1)[..., None, None]
        states = inputs["allowed"].sum(-1, True).clamp(min=1)
        on_cycle, context = inputs["edge_features"][..., :1], self.context(inputs["edge_features"])[:, :, None]
        joint_kept = inputs["joint_on_cycle"][..., None, None] * self.joint_damping.sigmoid()

        belief, scores = take(_top_at_zero(unary), variable), []
        message = push = torch.zeros_like(belief)
        joint = torch.zeros_like(joint_entries[:, 0], dtype=unary.dtype)  # (B, joints, 2, joint states)
        notes = heard = torch.zeros_like(allowed).expand(-1, -1, -1, _NOTES)
        for t in range(self.rounds):
            arriving, across = _normalised(belief - message + push), torch.cat([joint[:, :, 1:], joint[:, :, :1]], 2)
            total = inputs["tables"] + _pick(_after_zeros(arriving), entry_edges).sum(1)
            total = total + _pick(_after_zeros(across.flatten(1, 2)), entry_joints).sum(1)
            total = functional.pad(total, (1, 0), value=_ABSENT)
            new = _normalised(_pick(total, edge_entries).amax(1) - arriving)
            new_joint = _normalised(_pick(total, joint_entries).amax(1) - across)
            joint = new_joint + joint_kept * (joint - new_joint)

            seen = torch.stack([new, message, belief], -1).clamp(-8, 1)
            x = torch.cat(
                [seen / 2, (2 * seen).exp(), notes, heard, (notes * per_state).sum(2, True).expand_as(notes)], -1
            )
            y = self.mlp((self.read(x) + context + self.clock * (t / self.rounds - 0.5)).relu()).to(unary.dtype)
            message = new + on_cycle * (y[..., 0].sigmoid() * (message - new) + y[..., 1])
            push, notes = on_cycle * y[..., 2], on_cycle[..., None] * y[..., 3:].tanh()

            arrived = take(_after_zeros(torch.cat([message[..., None], notes], -1).flatten(2)), edges_at).sum(1)
            arrived = arrived.unflatten(2, (-1, 1 + _NOTES))
            beliefs, noted = _top_at_zero(unary + arrived[..., 0]), arrived[..., 1:] * per_edge
            belief, heard = take(beliefs, variable), take(noted.flatten(2), variable).unflatten(2, (-1, _NOTES))
            # The first note says how far to trust the beliefs, so that doubt need not bend the messages.
            trust = (noted[..., 0] * inputs["allowed"]).sum(-1, True) / states
            scores.append((_SHARPNESS * (3 * trust).exp() * beliefs).clamp(min=LOWEST))
        return scores[-1], scores

    def bulk_layers(self) -> list[str]:
        return ["read", "mlp.0"]


def expected_value(inputs: Mapping[str, Tensor], scores: Tensor) -> Tensor:
    """(B,): the mean log value of assignments that are drawn from the scores, with a mild cost for log 0.

    It needs one more input, `entry_states` (B, arity, entries, 2): each entry's variables, from 1, and their states.
    """
    logs = scores.log_softmax(-1)
    chances = _pick(_after_zeros(logs), _flat(inputs["entry_states"], scores.shape[-1])).sum(1).exp()
    return (chances * inputs["tables"].clamp(min=-5)).sum(1) + (logs.exp() * inputs["unary"]).sum((1, 2))


def _top_at_zero(x: Tensor) -> Tensor:
    return x - x.amax(-1, keepdim=True)


def _normalised(messages: Tensor) -> Tensor:
    return _top_at_zero(messages).clamp(min=FORBIDDEN)


def _after_zeros(rows: Tensor) -> Tensor:
    """(B, R, C) with a first row of zeros, which an index of 0 finds."""
    return functional.pad(rows, (0, 0, 1, 0))


def _flat(pairs: Tensor, columns: int) -> Tensor:
    return pairs[..., 0].long() * columns + pairs[..., 1]


def _pick(values: Tensor, index: Tensor) -> Tensor:
    """Each item's values, end to end, at its own index (B, ...)."""
    return values.flatten(1).gather(1, index.flatten(1)).view_as(index)
