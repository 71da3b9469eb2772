"""Parity cases for the iterative decoder.

A word is unsteady if float32 rounding grows on it from round to round. Such a word gets a looser criterion. Cases of a
single round then check the arithmetic to the full tolerance.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from graphkiln.runtime.items.code import Code
from graphkiln.runtime.items.word import OneRound
from graphkiln.runtime.store.golden import Case, Held
from graphkiln.runtime.tasks.decoding.codec import SumProductCodec
from graphkiln.train.tasks.decoding.channel import capacity_db
from graphkiln.train.tasks.decoding.receivers import delivered, varied
from graphkiln.train.tasks.decoding.sum_product import Graph, State, SumProductDecoder

_SPARE = 0.2  # The share of the rounds that a word must leave unused, for its bits to be certain.
_SINGLE_ROUNDS = 8
_MESSAGES = 100_000  # The most in one batch.


def invented_rounds(code: Code, rounds: int, count: int, rng: np.random.Generator) -> Iterator[OneRound]:
    """Words of every channel and receiver, each with random messages.

    Rounding has no time to grow in a single round, so each keeps the tolerance, however noisy its word is.
    """
    for k in range(count):
        gain = 10 ** ((capacity_db(code) + rng.uniform(-4, 10, (1, 1))) / 20)
        [llr], _ = delivered(*varied(gain, code.bits, rng), rng)
        messages = (8 * rng.normal(0, rng.uniform(1, 8), code.tanner.slots)).round() / 8  # So they are short to store.
        yield OneRound(llr.astype(np.float32), messages.astype(np.float32), 1 + k % rounds)


class GoldenWords:
    def __init__(self, network: SumProductDecoder, codec: SumProductCodec, graph: Graph) -> None:
        self.network, self.codec, self.graph = network, codec, graph
        self.batch = max(1, _MESSAGES // len(graph.bit))

    @torch.inference_mode()
    def golden(self, cases: Sequence[Case], steady: Sequence[bool], *, extend: bool) -> list[Case]:
        """Give each case its criterion. With `extend`, add single rounds of the slowest words."""
        loose = {id(case) for case, kept in zip(cases, steady, strict=True) if not kept}
        words = [case for case in cases if not isinstance(case.item, OneRound)]
        taken = dict(zip(map(id, words), self._rounds(words), strict=True))
        held: dict[int, Held] = {
            key: "decisions" if taken[key] <= (1 - _SPARE) * self.network.rounds else "errors"
            for key in loose & taken.keys()
        }
        # The invented ones are those that a bundle stores.
        slowest = sorted(words, key=lambda case: (not case.invented, id(case) not in held, -taken[id(case)]))
        singles = self._single_rounds(slowest[: min(self.batch, _SINGLE_ROUNDS)]) if extend else ()
        return [*(dataclasses.replace(case, held=held.get(id(case), "outputs")) for case in cases), *singles]

    def _priors(self, cases: Sequence[Case]) -> Tensor:
        llr = torch.from_numpy(np.array([self.codec.encode(case.item)["llr"] for case in cases]))
        return self.network.channel(llr).T.contiguous()

    def _rounds(self, cases: Sequence[Case]) -> Iterator[int]:
        for start in range(0, len(cases), self.batch):
            states = self.network.states(self.graph, self._priors(cases[start : start + self.batch]))
            yield from torch.stack([state.broken.ravel() for state in states]).sum(0).tolist()

    def _single_rounds(self, cases: Sequence[Case]) -> Iterator[Case]:
        """Cases at rounds spread from the second to the last. Each takes a word that is still being decoded."""
        prior, last = self._priors(cases), self.network.rounds
        numbers = np.geomspace(min(2, last), last, min(_SINGLE_ROUNDS, 1 + self.batch)).round()
        for number, state in enumerate(islice(self.network.states(self.graph, prior), last), start=1):
            if number in numbers and len(running := state.broken.nonzero()):
                k = int(running[number % len(running)])
                yield self._single_round(cases[k], prior[:, [k]], state.messages[:, [k]].float().double(), number)

    def _single_round(self, case: Case, prior: Tensor, messages: Tensor, number: int) -> Case:
        states: list[State] = list(self.network.states(self.graph, prior, messages, torch.tensor([[number]])))
        item, expected = OneRound(case.item.llr, messages[:, 0].numpy(), number), states[-1].beliefs[:-1, 0].numpy()
        return Case(
            f"round {number} of {case.name}", item, expected, edge=True, invented=case.invented, reach=case.reach
        )
