"""A decoder that contains sum-product, and learns only what sum-product lacks.

It follows Satorras and Welling, "Neural Enhanced Belief Propagation on Factor Graphs", 2021. It has two small networks:
`Channel` makes the priors, and `Correction` adjusts each message. Their last layers start at zero, so the untrained
decoder is plain flooding sum-product. Neither reads anything that changes with the codeword, and no weight belongs to a
bit or a check. LLRs are log p(1)/p(0).

Each edge holds one number, in a slot of a padded table. Nodes of like degree share a table, so time and memory are
linear in the edges. The whole decoder exports as one operator, `Decode`, since a word's rounds are known only as they
run.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphkiln.runtime.items.code import Code
from graphkiln.runtime.items.llr_scale import INFINITE, SATURATED
from graphkiln.runtime.program.iterations import Decode
from graphkiln.runtime.tasks.decoding.config import CERTAIN, LARGEST_MESSAGE, DecoderConfig
from graphkiln.train.data.batches import structure_inputs
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.mlp import MLP


def tanner_inputs(code: Code) -> dict[str, Tensor]:
    tanner = code.tanner
    tables = {f"{name}{k}": table for name in ("checks", "bits") for k, table in enumerate(getattr(tanner, name))}
    return structure_inputs(tables | {"column": tanner.column, "loopiness": tanner.loopiness})


class Graph:
    """The tables of `Tanner`. Here a word is a column, so that a lookup moves whole rows."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self.checks, self.bits = (
            [inputs[f"{name}{k}"][0] for k in range(len(inputs)) if f"{name}{k}" in inputs]
            for name in ("checks", "bits")
        )
        self.bit = torch.cat([table.flatten() for table in self.checks])
        self.column, self.loopiness = inputs["column"][0], inputs["loopiness"].T

    def by_check(self, x: Tensor) -> list[Tensor]:
        """(slots, B) -> (degree, checks, B) for each table."""
        parts = x.split([table.numel() for table in self.checks])
        return [part.unflatten(0, table.shape) for part, table in zip(parts, self.checks, strict=True)]

    def beliefs(self, prior: Tensor, messages: Tensor) -> Tensor:
        """(bits, B) and (slots, B) -> (bits + 1, B), with the bit that pads the checks."""
        padded = functional.pad(messages, (0, 0, 0, 1))
        sums = [padded.index_select(0, table.flatten()).unflatten(0, table.shape).sum(0) for table in self.bits]
        return functional.pad(prior, (0, 0, 0, 1), value=-CERTAIN) + torch.cat(sums).index_select(0, self.column)

    def broken(self, beliefs: Tensor) -> Tensor:
        """Whether any check fails on each word's hard decisions."""
        signs = _signs(beliefs).index_select(0, self.bit)
        return torch.cat([part.prod(0) for part in self.by_check(signs)]).amin(0) < 0

    def tanh_rule(self, q: Tensor) -> Tensor:
        """What each check tells each bit, from what the others told it: tanh(|r|/2) = the product of tanh(|q|/2).

        The product is a sum of logarithms. An edge's own term is left out of that sum rather than subtracted
        from it, so float32 loses nothing.
        """
        halves = _atanh((-q.abs().clamp(1e-6, 60)).exp())  # -log(tanh(|q|/2)) / 2
        others, signs = [], []
        for x, sign in zip(self.by_check(halves), self.by_check(_signs(q)), strict=True):
            before, after = (functional.pad(y[:-1], (0, 0, 0, 0, 1, 0)).cumsum(0) for y in (x, x.flip(0)))
            others.append((before + after.flip(0)).flatten(0, 1))
            signs.append((sign * sign.prod(0)).flatten(0, 1))
        return torch.cat(signs) * torch.cat(others).clamp(min=1e-12).tanh().log().clamp(min=-LARGEST_MESSAGE)


def _atanh(x: Tensor) -> Tensor:
    """atanh, by its series near 0. There Inductor's atanh is a thousandth off at 1e-5, and a fifth at 1e-7."""
    return torch.where(x < 1e-3, x + x * x * x / 3, x.atanh())


def _signs(llr: Tensor) -> Tensor:
    """-1 for a 1, and 1 for a 0."""
    return 1 - 2 * (llr > 0).to(llr.dtype)


class Channel(nn.Module):
    """Each bit's true LLR, from the receiver's. It infers the noise, the bursts and the scale from the whole word."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read_bit = nn.Linear(2, width)
        self.read_word = MLP([width + 4, width, width], activate=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.gain = _zeroed(nn.Linear(width, 1))

    def forward(self, llr: Tensor) -> Tensor:
        """(B, bits) -> (B, bits)"""
        size = llr.abs().clamp(max=SATURATED)
        top = size.amax(1, keepdim=True)
        # Shortened and saturated bits share the largest size. They and the punctured ones say nothing of the noise.
        at_top = (size == top).to(llr.dtype)
        clipped = at_top * ((at_top.sum(1, keepdim=True) > 1) | (top == SATURATED))
        noisy = (1 - clipped) * (size > 0)
        count = noisy.sum(1, keepdim=True) + 1e-3
        mean = (((noisy * size).sum(1, keepdim=True) + 1e-3 * top) / count).clamp(min=1e-20)
        relative, level = (size / mean).clamp(max=100), mean.log().clamp(-3, 5)
        whole = ((size - size.floor()).amax(1, keepdim=True) == 0).to(llr.dtype)  # Fixed point, of any scale.

        h = self.read_bit(torch.stack([2 * (1 + relative).log() - 1.4, clipped], dim=-1)).relu()
        pooled = ((noisy[..., None] * h).sum(1) / count + 0.01).sqrt()
        facts = [level - 1.5, whole, 4 * clipped.mean(1, keepdim=True), 8 / (count + 16).sqrt()]
        word = self.read_word(torch.cat([4 * pooled - 2, *facts], dim=1))
        gain = self.gain((self.mix(h) + word[:, None]).relu())[..., 0]
        prior = (relative * (level + gain).clamp(max=10).exp()).clamp(max=SATURATED)
        return -_signs(llr) * torch.where(llr.abs() >= INFINITE, CERTAIN, prior)


class Correction(MLP):
    """Scales and damps each message. The correction is larger where short cycles bring a message back sooner."""

    def __init__(self, width: int) -> None:
        super().__init__([6, width, 2], activate=False)
        _zeroed(self[-1])

    def forward(self, new: Tensor, old: Tensor, q: Tensor, loopiness: Tensor) -> Tensor:  # type: ignore[override]
        """The check's message by the tanh rule, its last one, and the bit's message to it: each (slots, B)."""
        u, v, w = (x / (2 + x.abs()) for x in (new, old, q))
        features = torch.stack([u.abs(), v.abs(), w.abs(), u * v, u * w, loopiness.expand_as(u)]).movedim(0, -1)
        scale, damping = (loopiness * functional.softsign(x) for x in super().forward(features).unbind(-1))
        new = new + scale * new
        return (new + damping * (old - new)).clamp(-LARGEST_MESSAGE, LARGEST_MESSAGE)


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class State(NamedTuple):
    messages: Tensor  # (slots, B), from checks to bits.
    beliefs: Tensor  # (bits + 1, B)
    broken: Tensor  # (B,)


class SumProductDecoder(Network):
    iteration = Decode

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.rounds = config.rounds
        self.channel = Channel(config.channel_width)
        self.correction = Correction(config.message_width)

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """llr (B, n) and the code's tables -> posterior LLRs, and the priors.

        The parity check also gives `messages` (B, slots) to start from, and the number of the `only` round to run.
        """
        prior = self.channel(inputs["llr"])
        messages, only = (inputs[name].T if name in inputs else None for name in ("messages", "only"))
        for state in self.states(Graph(inputs), prior.T.contiguous(), messages, only):
            beliefs = state.beliefs
        return beliefs[:-1].T, [prior]

    def states(
        self, graph: Graph, prior: Tensor, messages: Tensor | None = None, only: Tensor | None = None
    ) -> Iterator[State]:
        """Before the first round, and after each. A word whose checks hold stays as it is."""
        messages = prior.new_zeros(len(graph.bit), prior.shape[1]) if messages is None else messages
        eager = not torch.compiler.is_exporting()
        yield (state := self.state(graph, prior, messages))
        for number in range(1, self.rounds + 1):
            running = state.broken if only is None else state.broken & ((only[0] == 0) | (only[0] == number))
            if eager and not running.any():
                continue
            yield (state := self.state(graph, prior, torch.where(running, self.round(graph, state), state.messages)))

    def state(self, graph: Graph, prior: Tensor, messages: Tensor) -> State:
        beliefs = graph.beliefs(prior, messages)
        return State(messages, beliefs, graph.broken(beliefs))

    def round(self, graph: Graph, state: State) -> Tensor:
        q = state.beliefs.index_select(0, graph.bit) - state.messages
        messages: Tensor = self.correction(graph.tanh_rule(q), state.messages, q, graph.loopiness)
        return messages

    def bulk_layers(self) -> list[str]:
        return []  # No layer is wide enough to gain from a lower precision.
