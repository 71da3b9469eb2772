"""Decoding: channel LLRs in, posterior LLRs out. Both are log p(1)/p(0)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.items.llr_scale import FEWEST, INFINITE, SATURATED, rescaled
from graphkiln.runtime.items.word import OneRound, Word, as_read
from graphkiln.runtime.readers.text.files import File, only_file
from graphkiln.runtime.readers.text.json_lines import SUFFIXES, read_json_lines
from graphkiln.runtime.readers.text.matrices import row_records
from graphkiln.runtime.readers.text.records import ReadOptions, Record, attempt, checked
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec
from graphkiln.runtime.tasks.watch import Watched

_SEVERAL = 4  # The fewest words for the warning on signs, since one word may be all ones.
# How many more checks must hold than the LLRs imply, for a warning: in standard errors, and per check.
_SURE, _CLEARLY = 8, 0.1


@dataclass(frozen=True)
class DecoderCodec(Codec, Watched):
    name: ClassVar[str] = "ldpc"
    Item: ClassVar[type[Any]] = Word
    # Whether decoding stops once the checks hold. If so, each answer says whether they do.
    stops: ClassVar[bool] = False
    code: Code

    @cached_property
    def forms(self) -> dict[str, Layout]:
        return {"word": {"llr": self.output, "syndrome": TensorSpec("float32", (len(self.code.checks),))}}

    @cached_property
    def output(self) -> TensorSpec:
        return TensorSpec("float32", (self.code.bits,))

    def accept(self, item: Any) -> Word:
        if not isinstance(item, Word):
            raise InputError(
                f"got a {type(item).__name__}, which could be channel values or LLRs; "
                "say which with Word.received(values, snr_db) or Word(llr)"
            )
        if self.code.punctured and len(item.llr) == self.code.bits - len(self.code.punctured):
            return Word(self.code.unpunctured(item.llr))
        if len(item.llr) != self.code.bits:
            raise InputError(
                f"the word has {len(item.llr)} values, but the code has {self.code.bits} bits; "
                "give one word a row, or export the decoder for this word's code"
            )
        return item

    def encode(self, item: Word) -> Tensors:
        # The network takes its own hard decisions from the float32 values, and the two must agree.
        llr = rescaled(item.llr, whole=False)
        return {"llr": llr, "syndrome": self.code.syndrome(llr.astype(np.float32) > 0)}

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs > 0, np.abs(outputs)

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        wrong = (np.asarray(outputs) > 0) != np.asarray(targets)
        return {"bit_error_rate": float(wrong.mean()), "frame_error_rate": float(wrong.any(axis=1).mean())}

    def trivial_outputs(self, items: Sequence[Word], targets: Sequence[Any]) -> list[np.ndarray]:
        return [word.llr for word in items]

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        return Presented(self.code, self.stops).answer(outputs)

    def is_codeword(self, outputs: np.ndarray) -> np.ndarray:
        """Whether all checks hold on the bits of posterior LLRs (..., bits)."""
        return np.asarray(~self.code.syndrome(outputs > 0).any(axis=-1))

    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        options.allow("a decoder", "snr_db", "llr")
        snr_db, llr = options.flags.get("snr_db"), options.flags.get("llr")
        if File(path).key.suffix in SUFFIXES:
            options.allow("JSON Lines, whose words are LLRs", "llr")
            return checked(read_json_lines(only_file(path, SUFFIXES), Word), path, options)
        if snr_db is None and not llr:
            raise InputError(f"{path}: pass --snr-db if it holds channel values, or --llr if it holds LLRs")

        def as_word(row: Record) -> Record:
            if isinstance(row.item, InputError):
                return row
            word = attempt(Word, row.item) if llr else attempt(Word.received, row.item, snr_db)
            return Record(word, None, row.id, row.place)

        return checked(map(as_word, row_records(path)), path, options)

    def data_warnings(self, items: Sequence[Word]) -> list[str]:
        found = []
        if hard := sum(map(_is_hard, items)):
            found.append(
                f"{hard} of {len(items)} words have one magnitude, so they are read as hard decisions of unknown "
                "quality, and each 0 as erased; give ±log((1 - p)/p) if a share p of the bits is wrong, "
                "or ±inf if none is"
            )
        if len(items) >= _SEVERAL and all(word.llr.min() >= 0 < word.llr.max() for word in items):
            found.append(
                f"none of {len(items)} words has a negative value, so all bits are read as 1; give log p(1)/p(0), and "
                "not probabilities or values with an offset"
            )
        elif self._are_too_modest([w.llr for w in items if as_read(w) is w.llr]):
            found.append(
                "far fewer checks fail on these words than LLRs of their size imply, so they seem to be scaled down, "
                "which costs frames; give log p(1)/p(0), or whole numbers up to ±127, whose scale is inferred"
            )
        return found

    def _are_too_modest(self, words: list[np.ndarray]) -> bool:
        """Whether the LLRs seem scaled down: far more checks hold on their hard decisions than their sizes imply."""
        llr = np.reshape([word for word in words[:64] if (word % 1).any()], (-1, self.code.bits))
        signs = np.tanh(np.abs(llr) / 2)
        expected = np.array([signs[:, list(check)].prod(axis=1) for check in self.code.checks]).T
        excess = 1 - 2.0 * self.code.syndrome(llr > 0) - expected
        return bool(excess.sum() > max(_SURE * np.sqrt(excess.size), _CLEARLY * excess.size))

    def dump_item(self, item: Word) -> dict[str, Any]:
        return {"llr": item.llr.tolist()}


@dataclass(frozen=True)
class SumProductCodec(DecoderCodec):
    """For the decoder that contains sum-product. `messages` and `only` are zeros, but for a OneRound."""

    name: ClassVar[str] = "decoder"
    stops: ClassVar[bool] = True

    @cached_property
    def forms(self) -> dict[str, Layout]:
        messages, only = (TensorSpec("float32", (size,)) for size in (self.code.tanner.slots, 1))
        return {"word": {"llr": self.output, "messages": messages, "only": only}}

    @cached_property
    def _start(self) -> Tensors:
        return {name: np.zeros(self.forms["word"][name].shape({})) for name in ("messages", "only")}

    def encode(self, item: Word) -> Tensors:
        # The network looks for equal values and whole ones, so the original must see the same float32 as the rest.
        llr = {"llr": as_read(item).astype(np.float32).astype(np.float64)}
        if not isinstance(item, OneRound):
            return llr | self._start
        if np.shape(item.messages) != (self.code.tanner.slots,):
            raise InputError("its messages are those of another code; export the bundle again")
        return llr | {"messages": np.asarray(item.messages, np.float64), "only": np.array([float(item.number)])}

    def dump_item(self, item: Word) -> dict[str, Any]:
        return {field.name: np.asarray(getattr(item, field.name)).tolist() for field in fields(item)}

    def load_item(self, value: dict[str, Any]) -> Word:
        return OneRound(**value) if "messages" in value else Word(**value)


def _is_hard(word: Word) -> bool:
    """Whether the word looks like hard decisions: all its values have one magnitude, which is hardly a true LLR."""
    size = np.abs(word.llr)
    size = size[(size > 0) & (size < INFINITE)]
    return bool(len(size) >= FEWEST and size.min() == size.max() and (size[0] % 1 == 0 or size[0] > SATURATED))


@dataclass(frozen=True)
class Presented(DecoderCodec):
    """A decoder's codec that formats its answers as `predict`'s flags ask."""

    flagged: bool = False  # Whether each answer gets the field `codeword`.
    soft: bool = False  # Posterior LLRs in place of bits.
    info_bits: bool = False  # Only the positions of the message.

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        row = {"llr" if self.soft else "bit": self.results(outputs).tolist()}
        return row | {"codeword": bool(self.is_codeword(outputs))} if self.flagged else row

    def results(self, outputs: np.ndarray) -> np.ndarray:
        outputs = outputs[self.code.message_bits] if self.info_bits else outputs
        return outputs if self.soft else (outputs > 0).astype(np.uint8)
