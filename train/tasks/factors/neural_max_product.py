"""Max-product on a join graph, with a small network that corrects the messages on cycles.

It follows Satorras and Welling, "Neural Enhanced Belief Propagation on Factor Graphs", 2021. The last layer starts at
zero, so training starts from damped max-product. Messages off the cycles are left alone, which keeps trees exact.

A join graph merges factors that cover one another, and lets factors that share several variables pass one joint
message. The runtime builds it. Besides each message, the network passes a few learned numbers, called notes.
"""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphkiln.runtime.program.iterations import NOTES, MaxProduct
from graphkiln.runtime.tasks.factors.config import NeuralMaxProductConfig
from graphkiln.runtime.tasks.factors.map_codec import LOWEST
from graphkiln.runtime.tasks.factors.normal_form import FORBIDDEN
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.mlp import MLP

SHARPNESS = 4  # The factor that turns beliefs into scores.
_ABSENT = -1e9  # Padding, which loses every maximum.


class NeuralMaxProduct(Network):
    """The tensors of `MapCodec` -> scores (B, variables, states). Below, E counts edges and K states."""

    iteration = MaxProduct

    def __init__(self, config: NeuralMaxProductConfig) -> None:
        super().__init__()
        self.rounds = config.rounds
        self.context = nn.Linear(4, config.width)
        self.clock = nn.Parameter(torch.zeros(config.width))
        self.read = nn.Linear(6 + 3 * NOTES, config.width, bias=False)
        self.mlp = MLP([config.width, config.width, 3 + NOTES], activate=False)
        self.joint_damping = nn.Parameter(torch.zeros(()))
        for weight in self.mlp[-1].parameters():
            nn.init.zeros_(weight[:4])

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        rounds = list(self.run(inputs))
        return scores_of(inputs, *rounds[-1]), [beliefs.clamp(min=LOWEST) for beliefs, _ in rounds[::-4][::-1]]

    def run(self, inputs: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """After each round: the variables' beliefs (B, variables, K), and the mean of the notes that they got."""
        unary, edges_at = torch.where(inputs["allowed"] > 0, inputs["unary"], _ABSENT), inputs["variable_edges"]
        _, _, edges, states = inputs["edge_entries"].shape
        at_edges, at_variables = _rows(inputs["edge_variable"], unary.shape[1]), _rows(edges_at, edges + 1)
        from_edges = _picker(_flat(inputs["entry_edges"], states))
        from_joints = _picker(_flat(inputs["entry_joints"], inputs["joint_entries"].shape[-1]))
        for_edges, for_joints = _picker(inputs["edge_entries"].long()), _picker(inputs["joint_entries"].long())
        allowed = at_edges(inputs["allowed"])[..., None]  # (B, E, K, 1)
        per_state = allowed / allowed.sum(2, keepdim=True).clamp(min=1)
        per_edge = 1 / (edges_at > 0).to(unary.dtype).sum(1).clamp(min=1)[..., None, None]
        on_cycle, context = inputs["edge_features"][..., :1], self.context(inputs["edge_features"])[:, :, None]
        joint_kept = inputs["joint_on_cycle"][..., None, None] * self.joint_damping.sigmoid()
        other_side = torch.tensor([1, 0], device=unary.device)

        belief = at_edges(_top_at_zero(unary))
        message = push = torch.zeros_like(belief)
        joint = torch.zeros_like(inputs["joint_entries"][:, 0], dtype=unary.dtype)  # (B, joints, 2, joint states)
        notes = heard = torch.zeros_like(allowed).repeat(1, 1, 1, NOTES)
        for t in range(self.rounds):
            # Max-product.
            arriving, across = _normalised(belief - message + push), joint.index_select(2, other_side)
            total = inputs["tables"] + from_edges(_after_zeros(arriving)).sum(1)
            total = total + from_joints(_after_zeros(across.flatten(1, 2))).sum(1)
            total = functional.pad(total, (1, 0), value=_ABSENT)
            new = _normalised(for_edges(total).amax(1) - arriving)
            new_joint = _normalised(for_joints(total).amax(1) - across)
            joint = new_joint + joint_kept * (joint - new_joint)

            # The correction.
            seen, pooled = torch.stack([new, message, belief], -1).clamp(-8, 1), (notes * per_state).sum(2, True)
            x = torch.cat([seen / 2, (2 * seen).exp(), notes, heard, pooled.expand_as(notes)], -1)
            y = self.mlp((self.read(x) + context + self.clock * (t / self.rounds - 0.5)).relu()).to(unary.dtype)
            message = new + on_cycle * (y[..., 0].sigmoid() * (message - new) + y[..., 1])
            push, notes = on_cycle * y[..., 2], on_cycle[..., None] * y[..., 3:].tanh()

            beliefs = _top_at_zero(unary + at_variables(_after_zeros(message)).sum(1))
            noted = at_variables(functional.pad(notes, (0, 0, 0, 0, 1, 0))).sum(1) * per_edge
            belief, heard = at_edges(beliefs), at_edges(noted)
            yield beliefs, noted

    def bulk_layers(self) -> list[str]:
        return ["read", "mlp.0"]


def scores_of(inputs: Mapping[str, Tensor], beliefs: Tensor, noted: Tensor) -> Tensor:
    """The beliefs, scaled by how far the network trusts them. The first channel of `noted` holds that trust.

    So the network can show doubt without changing its messages.
    """
    trust = (noted[..., 0] * inputs["allowed"]).sum(-1, True) / inputs["allowed"].sum(-1, True).clamp(min=1)
    return (SHARPNESS * (3 * trust).exp() * beliefs).clamp(min=LOWEST)


def expected_value(inputs: Mapping[str, Tensor], scores: Tensor) -> Tensor:
    """(B,): the mean log value of assignments that are drawn from the scores, with a mild cost for log 0.

    It needs one more input, `entry_states` (B, arity, entries, 2): each entry's variables, from 1, and their states.
    """
    logs = scores.log_softmax(-1)
    chances = _picker(_flat(inputs["entry_states"], scores.shape[-1]))(_after_zeros(logs)).sum(1).exp()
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


def _picker(index: Tensor) -> Callable[[Tensor], Tensor]:
    """Looks up each item's values, end to end, at its own index (B, ...)."""
    flat = index.flatten(1)
    return lambda values: values.flatten(1).gather(1, flat).view_as(index)


def _rows(index: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """Looks up rows (B, count, ...) at an index (B, ...). All rounds share the work on the index."""
    flat = (index.flatten(1) + count * torch.arange(index.shape[0], device=index.device)[:, None]).flatten()
    return lambda rows: rows.flatten(0, 1).index_select(0, flat).unflatten(0, index.shape)
