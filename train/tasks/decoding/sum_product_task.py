"""Decoding with the network that contains sum-product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.items.llr_scale import SATURATED
from graphkiln.runtime.items.word import Word
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.golden import INVENTED, Case
from graphkiln.runtime.tasks.decoding.codec import SumProductCodec
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.data.batches import Batch
from graphkiln.train.tasks.decoding.channel import capacity_db, transmit
from graphkiln.train.tasks.decoding.codes import seeded_code
from graphkiln.train.tasks.decoding.golden import GoldenWords, invented_rounds
from graphkiln.train.tasks.decoding.objective import FreshWords, MixedData, step_loss
from graphkiln.train.tasks.decoding.sum_product import Graph, SumProductDecoder, tanner_inputs
from graphkiln.train.tasks.decoding.task import DecodingTask, word_records

_GOLDEN_MESSAGES = 400_000  # The most in all real parity cases. One long word says as much as many short ones.
_INVENTED_ROUNDS = 16
_MESSAGE_COST = 6000.0  # The cost of one message in one round, on ONNX Runtime.


@dataclass(frozen=True)
class SumProductTask(DecodingTask):
    name: ClassVar[str] = SumProductCodec.name
    ModelSettings: ClassVar[type[Any]] = DecoderConfig
    DataSettings: ClassVar[type[Any]] = MixedData
    Batches: ClassVar[type[Any]] = FreshWords
    selection: ClassVar[tuple[str, ...]] = ()  # Held-out words show one code and channel, and rank epochs by chance.

    model: DecoderConfig  # type: ignore[assignment]
    channel: MixedData

    @cached_property
    def codec(self) -> SumProductCodec:
        return SumProductCodec(self.code or seeded_code())

    @cached_property
    def structure(self) -> dict[str, Tensor]:
        return tanner_inputs(self.codec.code)

    def network(self) -> SumProductDecoder:  # type: ignore[override]
        return SumProductDecoder(self.model)

    def loss(self, network: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """On held-out words, the loss is measured on the priors. On the decoded answers it would be far noisier."""
        if network.training:
            return step_loss(network, batch)
        output, [prior] = network.trace(self.with_structure(batch.inputs))
        return functional.binary_cross_entropy_with_logits(prior, batch.targets.float()), output

    def cost(self, form: str, dims: Dims) -> float:
        return _MESSAGE_COST * self.model.rounds * self.codec.code.tanner.slots

    def draw(self, count: int, rng: np.random.Generator) -> list[Record]:
        """At levels that suit the code's rate, so that some words are decoded and some are not."""
        code = self.codec.code
        count = min(count, max(2, _GOLDEN_MESSAGES // code.tanner.slots))
        return word_records(*self.channel.draw(code, count, rng, capacity_db(code)))

    def edge_cases(self, items: Sequence[Word], shapes: Sequence[Dims]) -> Iterator[tuple[str, Word]]:
        """The cases start from a word with little noise. It takes few rounds, so the full tolerance applies."""
        code = self.codec.code
        [sent], [llr] = transmit(code, 1, capacity_db(code) + 5.5, 0, np.random.default_rng(0))
        yield from super().edge_cases([Word(llr)], shapes)
        known, sign = np.arange(code.bits) % 8 == 3, 2.0 * sent - 1
        yield "shortened bits", Word(np.where(known, SATURATED * sign, llr))
        yield "infinite LLRs", Word(np.where(known, np.inf * sign, llr))
        yield "fixed point", Word((4 * llr).round().clip(-31, 31))
        rounds = invented_rounds(code, self.model.rounds, min(len(items), _INVENTED_ROUNDS), np.random.default_rng(1))
        yield from ((f"{INVENTED} round {k}", each) for k, each in enumerate(rounds))

    def golden(self, network: Any, cases: list[Case], steady: list[bool], *, extend: bool) -> list[Case]:
        graph = Graph({name: x.double() if x.is_floating_point() else x for name, x in self.structure.items()})
        return GoldenWords(network.frozen(torch.float64), self.codec, graph).golden(cases, steady, extend=extend)
