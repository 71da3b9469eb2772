"""What the decoder that contains sum-product trains on, and its two losses. Every word sent is all zeros."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.decoding.code import Code
from graphkiln.train.data.batches import Batch
from graphkiln.train.tasks.decoding.channel import capacity_db
from graphkiln.train.tasks.decoding.codes import varied_code
from graphkiln.train.tasks.decoding.receivers import bursty, delivered, varied
from graphkiln.train.tasks.decoding.sum_product import Graph, SumProductDecoder, tanner_inputs
from graphkiln.train.tasks.decoding.task import ChannelData

_CHANNEL_STEPS = 5  # For each step that decodes. They cost far less, and their network has more to learn.
_PARTS = 8  # Of a step's words. Each has a channel of its own.
_CODES = 16  # Drawn for each epoch.
_ROUNDS_WITH_GRADIENT = 12


@dataclass(frozen=True)
class MixedData(ChannelData):
    other_channels: float = 0.0  # The share of words from other channels and receivers.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.other_channels <= 1, "data.other_channels", self.other_channels, "from 0 to 1")


@dataclass(frozen=True)
class Lessons:
    """Fresh words for every step. A step with a code's tables trains the messages, and one without them the priors."""

    code: Code
    data: MixedData
    batch_size: int
    recorded: tuple[np.ndarray, np.ndarray] | None = None  # If so, they stand in for the paper's channel.

    @property
    def steps(self) -> int:
        return max(1, self.data.words_per_epoch // self.batch_size) * (1 + _CHANNEL_STEPS)

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        others = [varied_code(rng, longest=600) for _ in range(_CODES if self.data.other_codes else 0)]
        for step in range(self.steps):
            own = rng.random() >= self.data.other_codes
            if step % (1 + _CHANNEL_STEPS) < _CHANNEL_STEPS:
                bits, tables = self.code.bits if own else int(32 * 100 ** rng.random() ** 1.5), {}
                gain_db, budget = None if own else rng.uniform(-4, 5, _PARTS), 400 * self.batch_size
            else:
                code = self.code if own else others[rng.integers(_CODES)]
                bits, tables, budget = code.bits, tanner_inputs(code), 100 * self.batch_size
                gain_db = None if own else np.full(_PARTS, capacity_db(code))
            words = max(1, budget // bits // _PARTS)
            parts = [self._draw(words, bits, None if gain_db is None else gain_db[k], rng) for k in range(_PARTS)]
            llr, true = (torch.from_numpy(np.concatenate(each)).float() for each in zip(*parts, strict=True))
            yield [Batch({"llr": llr} | tables, true.sigmoid())]

    def _draw(
        self, words: int, bits: int, gain_db: float | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The LLRs received, and the truest that the simulation knows, which are a target with little noise."""
        data = self.data
        snr_db, burst = (rng.uniform(min(ends), max(ends), (words, 1)) for ends in (data.snr_db, data.burst))
        gain = 10 ** ((snr_db + (gain_db or 0)) / 20)
        if rng.random() < data.other_channels:
            return delivered(*varied(gain, bits, rng), rng)
        if self.recorded and gain_db is None:
            chosen = rng.integers(len(self.recorded[0]), size=words)
            sent, llr = (part[chosen] for part in self.recorded)
            return np.where(sent, -llr, llr), np.full(llr.shape, -np.inf)
        return bursty(gain, burst, data.burst_probability, bits, rng)


def lesson_loss(network: SumProductDecoder, batch: Batch) -> tuple[Tensor, Tensor]:
    """The priors learn to be the true LLRs. The messages learn to leave few errors, from wherever decoding has got."""
    if "column" not in batch.inputs:
        prior = network.channel(batch.inputs["llr"])
        return functional.binary_cross_entropy_with_logits(prior, batch.targets), prior
    graph = Graph(batch.inputs)
    with torch.no_grad():
        prior = network.channel(batch.inputs["llr"]).T.contiguous()
        earlier = int(torch.rand(()) ** 3 * max(0, network.rounds - _ROUNDS_WITH_GRADIENT))
        *_, state = islice(network.states(graph, prior), 1 + earlier)
    words, total = prior.shape[1], 0 * sum(weight.sum() for weight in network.correction.parameters())
    rounds = min(_ROUNDS_WITH_GRADIENT, network.rounds)
    for number in range(1, rounds + 1):
        if not state.broken.any():
            break
        prior, state = prior[:, state.broken], type(state)(*(part[..., state.broken] for part in state))
        state = network.state(graph, prior, network.round(graph, state))
        # A soft count of wrong bits. Cross-entropy would buy caution on lost words with slower convergence.
        errors = state.beliefs[:-1].sigmoid().mean(0)
        last = (~state.broken | (number == rounds)).float()
        total = total + ((50 * errors).log1p() * (last + 0.5 / rounds)).sum()
    return total / words, prior
