"""Decoding a binary linear code with FGNN, on the paper's burst channel."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.errors import GraphkilnWarning, InputError
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.items.word import Word
from graphkiln.runtime.readers.alist import read_alist
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.data.batches import Batch, Collator
from graphkiln.train.data.seen import Seen
from graphkiln.train.data.splits import Splits, fingerprint, leave_out_seen
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.network import fgnn_cost
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score, Stream, Task, seen_by
from graphkiln.train.tasks.decoding.baselines import min_sum, sum_product
from graphkiln.train.tasks.decoding.channel import BURST_PROBABILITY, mixture_llr, read_recorded, transmit
from graphkiln.train.tasks.decoding.codes import code_inputs, seeded_code, varied_code
from graphkiln.train.tasks.decoding.error_rates import error_rates
from graphkiln.train.tasks.decoding.network import Decoder


def _require_channel(settings: "ChannelData | Sweep") -> None:
    snr_db, burst = settings.snr_db, settings.burst
    require(settings.llrs or not settings.sent, "sent", settings.sent, "given together with llrs")
    require(all(-100 <= level <= 100 for level in snr_db), "snr_db", list(snr_db), "from -100 to 100")
    require(all(0 <= level <= 1000 for level in burst), "burst", list(burst), "from 0 to 1000")


@dataclass(frozen=True)
class ChannelData:
    snr_db: tuple[float, ...] = (0.0, 4.0)  # Each word's level is uniform between the two.
    burst: tuple[float, ...] = (0.0, 5.0)
    burst_probability: float = BURST_PROBABILITY
    other_codes: float = 0.0  # The share of steps on random codes of other degrees and rates.
    words_per_epoch: int = 3200
    held_out_words: int = 1000  # For validation, and as many for the test.
    llrs: str = ""  # A file of LLRs from a channel of your own, in place of the simulated one.
    sent: str = ""  # A file of the codewords behind `llrs`, unless they were all zeros.

    def __post_init__(self) -> None:
        _require_channel(self)
        for name in ("snr_db", "burst"):
            value = getattr(self, name)
            require(len(value) in (1, 2), f"data.{name}", value, "one level, or a range [low, high]")
        for name in ("burst_probability", "other_codes"):
            require(0 <= getattr(self, name) <= 1, f"data.{name}", getattr(self, name), "from 0 to 1")
        for name in ("words_per_epoch", "held_out_words"):
            require(getattr(self, name) >= 1, f"data.{name}", getattr(self, name), "at least 1")

    def draw(
        self, code: Code, words: int, rng: np.random.Generator, gain_db: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        snr_db, burst = (rng.uniform(min(ends), max(ends), (words, 1)) for ends in (self.snr_db, self.burst))
        return transmit(code, words, snr_db + gain_db, burst, rng, self.burst_probability)


@dataclass(frozen=True)
class Sweep:
    snr_db: tuple[float, ...] = (0.0, 1.0, 2.0, 3.0, 4.0)
    burst: tuple[float, ...] = (0.0, 2.0, 5.0)
    words: int = 1000  # At each pair of levels.
    info_bits: bool = False  # Count errors on the message alone.
    baselines: bool = True
    iterations: int = 50  # The most rounds of a baseline.
    llrs: str = ""  # As in training: a channel of your own, in place of the sweep.
    sent: str = ""
    seed: int = 0
    split: Literal["auto", "all"] = "auto"  # "all" scores the recorded words that training has met, too.

    def __post_init__(self) -> None:
        _require_channel(self)
        require(1 <= self.words <= 10**7, "words", self.words, "from 1 to 10 million")
        require(self.seed >= 0, "seed", self.seed, "at least 0")
        require(self.snr_db and self.burst, "the sweep", (self.snr_db, self.burst), "at least one pair of levels")


@dataclass(frozen=True)
class _Transmissions:
    """Fresh words for every step."""

    code: Code
    data: ChannelData
    batch_size: int
    recorded: tuple[np.ndarray, np.ndarray] | None = None  # Recorded words, in place of the simulated channel.

    @property
    def steps(self) -> int:
        return max(1, self.data.words_per_epoch // self.batch_size)

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        own = code_inputs(self.code)
        for _ in range(self.steps):
            code, tables, gain_db = self.code, own, 0.0
            if rng.random() < self.data.other_codes:
                code = varied_code(rng)
                tables, gain_db = code_inputs(code), rng.uniform(-1, 6)  # Higher rates need more signal.
            if self.recorded and code is self.code:
                chosen = rng.integers(len(self.recorded[0]), size=self.batch_size)
                sent, llr = (part[chosen] for part in self.recorded)
            else:
                sent, llr = self.data.draw(code, self.batch_size, rng, gain_db)
            words = {"llr": llr, "syndrome": code.syndrome(llr.astype(np.float32) > 0)}
            inputs = {name: torch.from_numpy(value).float() for name, value in words.items()}
            yield [Batch(inputs | tables, torch.from_numpy(sent))]


@dataclass(frozen=True)
class DecodingTask(Task):
    name: ClassVar[str] = DecoderCodec.name
    ModelSettings: ClassVar[type[Any]] = FGNNConfig
    DataSettings: ClassVar[type[Any]] = ChannelData
    EvaluationSettings: ClassVar[type[Any]] = Sweep
    Batches: ClassVar[type[Any]] = _Transmissions
    data_holds_items: ClassVar[bool] = False

    model: FGNNConfig
    channel: ChannelData
    code: Code | None = None  # Never stored: the weights serve any code.

    @cached_property
    def codec(self) -> DecoderCodec:
        return DecoderCodec(self.code or seeded_code())

    @cached_property
    def structure(self) -> dict[str, Tensor]:
        return code_inputs(self.codec.code)

    def network(self) -> Decoder:
        return Decoder(self.model)

    def bind(self, path: Path | None) -> Self:
        return self if path is None else dataclasses.replace(self, code=read_alist(path))

    def adopt(self, codec: Codec) -> Self:
        assert isinstance(codec, DecoderCodec)
        return dataclasses.replace(self, code=codec.code)

    def storable(self) -> Self:
        return dataclasses.replace(self, code=None, channel=dataclasses.replace(self.channel, llrs="", sent=""))

    @classmethod
    def prepare(cls, model: FGNNConfig, data: ChannelData, train: TrainSettings, path: Path | None) -> Experiment:
        task = cls(model, data).bind(path)
        code = task.codec.code
        collator = Collator(task.codec, "word", task.cost, lambda record: record.target)
        held_out, recorded = {}, read_recorded(code, data.llrs, data.sent) if data.llrs else None
        if recorded:
            require(len(recorded[0]) >= 3, "the number of recorded words", len(recorded[0]), "at least 3")
        identity, seen = fingerprint([Record(code), Record(recorded)]), seen_by(train.start_from)
        for name, stream in (("validation", Stream.VALIDATION), ("test", Stream.TEST)):
            if recorded:
                (sent, llr), count = recorded, max(1, min(data.held_out_words, len(recorded[0]) // 10))
                drawn, recorded = (sent[:count], llr[:count]), (sent[count:], llr[count:])
            else:
                drawn = data.draw(code, data.held_out_words, np.random.default_rng([train.seed, 0, stream]))
            held_out[name] = collator.passes([collator.encode(record) for record in word_records(*drawn)])
        if recorded:
            chosen_on = [example.record for batch in held_out["validation"] for example in batch.examples]
            seen = seen.with_items([record.item for record in (*word_records(*recorded), *chosen_on)])
        splits = Splits(seen=seen) if seen != Seen() else None
        return Experiment(task, cls.Batches(code, data, train.batch_size, recorded), held_out, identity, splits)

    def loss(self, network: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        """In training, each layer of the later half is asked for the answer, which keeps a deep stack stable."""
        inputs = batch.inputs if "members" in batch.inputs else self.with_structure(batch.inputs)
        output, features = network.trace(inputs)
        read = features[len(features) // 2 :] if network.training else features[-1:]
        logits = network.posterior(inputs["llr"], torch.stack(read))
        return functional.binary_cross_entropy_with_logits(logits, batch.targets.float().expand_as(logits)), output

    def evaluate(
        self,
        predict: Predict,
        settings: Sweep,
        path: Path | None,
        options: ReadOptions,
        splits: Splits | None,
    ) -> Iterator[Score]:
        code = self._own_code(path, options)
        name = path.name if path else "the bundle's" if self.code else "seeded (3, 6)"
        counted = code.message_bits if settings.info_bits else slice(None)
        for condition, sent, llr, true_llr in self._channels(code, settings, splits):
            decoded = {"model": np.array(predict(word_records(sent, llr))), "hard decisions": llr}
            if settings.baselines:
                decoded["sum-product"] = sum_product(code, llr, settings.iterations)
                decoded["min-sum"] = min_sum(code, llr, settings.iterations)
                if true_llr is not None:
                    decoded["mixture sum-product"] = sum_product(code, true_llr, settings.iterations)
            for method, posterior in decoded.items():
                wrong = ((posterior > 0) != sent)[:, counted]
                yield Score(method, len(sent), error_rates(wrong), {"code": name} | condition)

    def _channels(
        self, code: Code, sweep: Sweep, splits: Splits | None
    ) -> Iterator[tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray | None]]:
        """Each condition, with the words sent, the LLRs received, and the true LLRs if they are known."""
        if sweep.llrs:
            sent, llr = read_recorded(code, sweep.llrs, sweep.sent)
            left_out, kept = leave_out_seen(word_records(sent, llr), splits if sweep.split == "auto" else None)
            yield {"channel": Path(sweep.llrs).name} | left_out, sent[kept], llr[kept], None
            return
        probability = self.channel.burst_probability
        for burst, snr_db in itertools.product(sweep.burst, sweep.snr_db):
            rng = np.random.default_rng([sweep.seed, 0, Stream.EVALUATION])
            sent, llr = transmit(code, sweep.words, snr_db, burst, rng, probability)
            yield {"burst": burst, "snr_db": snr_db}, sent, llr, mixture_llr(llr, snr_db, burst, probability)

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        if self.code is None:
            note = "no code was given, so a built-in (3, 6) code is used; for your own, pass its alist file as --data"
            warnings.warn(note, GraphkilnWarning, stacklevel=2)
        self._own_code(path, options)
        return self.draw(count, np.random.default_rng([0, 0, Stream.EXAMPLES]))

    def draw(self, count: int, rng: np.random.Generator) -> list[Record]:
        return word_records(*self.channel.draw(self.codec.code, count, rng))

    def cost(self, form: str, dims: Dims) -> float:
        code = self.codec.code
        return fgnn_cost(self.model, code.bits, [(len(code.checks), self.structure["members"].numel(), EdgeKind())])

    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        return self.draw(count, rng)

    def edge_cases(self, items: Sequence[Word], shapes: Sequence[Dims]) -> Iterator[tuple[str, Word]]:
        llr = items[0].llr
        yield "no noise", Word(np.full_like(llr, -5))
        yield "one wrong bit", Word(np.where(np.arange(len(llr)) == 0, 1.0, -5.0))
        yield "erased bits", Word(np.where(np.arange(len(llr)) % 16 == 0, 0, llr))
        yield "a huge burst", Word(np.where(np.arange(len(llr)) == 1, 1e9, llr))
        yield "16-bit LLRs", Word((1000 * llr).round())

    def _own_code(self, path: Path | None, options: ReadOptions) -> Code:
        options.allow("a code")
        if path is not None and read_alist(path) != self.codec.code:
            raise InputError(f"{path} is not the code that the bundle was exported for; export it for this code")
        return self.codec.code


def word_records(sent: np.ndarray, llr: np.ndarray) -> list[Record]:
    # Rounded to float32, as a receiver would deliver them.
    words = llr.astype(np.float32)
    return [Record(Word(row), bits, k, f"word {k}") for k, (bits, row) in enumerate(zip(sent, words, strict=True))]
