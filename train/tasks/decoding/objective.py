"""The training data and the two losses of the decoder that contains sum-product. Every word sent is all zeros."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.items.code import Code
from graphkiln.runtime.schema import require
from graphkiln.train.data.batches import Batch
from graphkiln.train.tasks.decoding.channel import capacity_db
from graphkiln.train.tasks.decoding.codes import varied_code
from graphkiln.train.tasks.decoding.receivers import bursty, delivered, varied
from graphkiln.train.tasks.decoding.sum_product import Graph, State, SumProductDecoder, tanner_inputs
from graphkiln.train.tasks.decoding.task import ChannelData

# The steps that train the channel's network, for each step that decodes. They cost far less, and have more to learn.
_CHANNEL_STEPS = 19
_PARTS = 8  # A step's words are split into this many parts, each with its own channel.
_CODES = 16  # Random codes drawn for each epoch.
_BITS_A_WORD = 100  # The batch size counts words of this length, so that steps on all codes cost alike.
_ROUNDS_WITH_GRADIENT = 14
# Beliefs on a graph with loops are too sure. Scored as they are, they would buy caution with slower convergence.
_TEMPER = 0.7


@dataclass(frozen=True)
class MixedData(ChannelData):
    other_channels: float = 0.0  # The share of words from other channels and receivers.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.other_channels <= 1, "data.other_channels", self.other_channels, "from 0 to 1")


@dataclass(frozen=True)
class FreshWords:
    """Fresh words for every step. A step with a code's tables trains the messages, and one without them the priors."""

    code: Code
    data: MixedData
    batch_size: int
    recorded: tuple[np.ndarray, np.ndarray] | None = None  # Recorded words, in place of the paper's channel.

    @property
    def steps(self) -> int:
        return max(1, self.data.words_per_epoch // self.batch_size) * (1 + _CHANNEL_STEPS)

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        others = [varied_code(rng, longest=600) for _ in range(_CODES if self.data.other_codes else 0)]
        for step in range(self.steps):
            own, tables = rng.random() >= self.data.other_codes, {}
            if step % (1 + _CHANNEL_STEPS) < _CHANNEL_STEPS:
                bits = self.code.bits if own else int(32 * 100 ** rng.random() ** 1.5)
                parts = self._received(4 * _BITS_A_WORD * self.batch_size // bits, bits, rng, own=own)
            elif own:
                bits, tables = self.code.bits, tanner_inputs(self.code)
                parts = self._received(_BITS_A_WORD * self.batch_size // bits, bits, rng, own=True)
            else:  # Draw the SNR where the error rate falls steeply. A longer code has a narrower such range.
                code = others[rng.integers(_CODES)]
                shape, tables = (max(1, _BITS_A_WORD * self.batch_size // code.bits), 1), tanner_inputs(code)
                snr_db = capacity_db(code) + rng.uniform(1, 1.5 + 30 / code.bits**0.5, shape)
                parts = [bursty(10 ** (snr_db / 20), np.zeros(shape), 0, code.bits, rng)]
            llr, true = (torch.from_numpy(np.concatenate(each)).float() for each in zip(*parts, strict=True))
            yield [Batch({"llr": llr} | tables, true.clamp(-40, 40).sigmoid())]

    def _received(
        self, words: int, bits: int, rng: np.random.Generator, *, own: bool
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each part: the received LLRs, and the best that the simulation knows, as a target with little noise."""
        data, shape, parts = self.data, (max(1, words // _PARTS), 1), []
        for _ in range(_PARTS):
            snr_db, burst = (rng.uniform(min(ends), max(ends), shape) for ends in (data.snr_db, data.burst))
            if not own:  # Other rates need other levels, and many channels have no bursts.
                snr_db, burst = snr_db + rng.uniform(-4, 6, shape), burst * (rng.random(shape) < 0.6)
            if rng.random() < data.other_channels:
                parts.append(delivered(*varied(10 ** (snr_db / 20), bits, rng), rng))
            elif self.recorded and own:
                chosen = rng.integers(len(self.recorded[0]), size=len(snr_db))
                sent, llr = (each[chosen] for each in self.recorded)
                parts.append((np.where(sent, -llr, llr), np.full(llr.shape, -np.inf)))
            else:
                parts.append(bursty(10 ** (snr_db / 20), burst, data.burst_probability, bits, rng))
        return parts


def step_loss(network: SumProductDecoder, batch: Batch) -> tuple[Tensor, Tensor]:
    """The priors learn to be the true LLRs. The messages learn to leave few errors, from wherever decoding has got."""
    if "column" not in batch.inputs:
        prior = network.channel(batch.inputs["llr"])
        entropy = functional.binary_cross_entropy_with_logits(prior, batch.targets, reduction="none").mean(1)
        return word_loss(entropy).mean(), prior
    graph = Graph(batch.inputs)
    with torch.no_grad():
        prior = network.channel(batch.inputs["llr"]).T.contiguous()
        earlier = int(torch.rand(()) ** 3 * max(0, network.rounds - _ROUNDS_WITH_GRADIENT))
        *_, state = islice(network.states(graph, prior), 1 + earlier)
    words, rounds = prior.shape[1], min(_ROUNDS_WITH_GRADIENT, network.rounds)
    total = 0 * network.get_parameter("correction.1.weight").sum()  # There may be no word left to decode.
    for number in range(1, rounds + 1):
        if not state.broken.any():
            break
        prior, state = prior[:, state.broken], State(*(part[..., state.broken] for part in state))
        state = network.state(graph, prior, network.round(graph, state))
        weight = (number == rounds) * state.broken + 0.5 * number / rounds**2
        total = total + (weight * word_loss(functional.softplus(_TEMPER * state.beliefs[:-1]).mean(0))).sum()
    return total / words, prior


def word_loss(entropy: Tensor) -> Tensor:
    """From each word's mean cross-entropy. The logarithm keeps the words that are lost from outweighing the rest."""
    return (50 * entropy).log1p()
