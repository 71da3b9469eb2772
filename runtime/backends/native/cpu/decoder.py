"""The operator Decode on the CPU, in kernels/decoder.h."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cpu.variants import Runner, Variant
from graphkiln.runtime.backends.native.library import library
from graphkiln.runtime.items.word import stacked
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.runtime.tasks.tensors import Tensors


def described_decoder(decode: Rounds) -> dict[str, Any]:
    tanner, (channel, correction) = decode.tanner, decode.packed()
    return {
        "bits": decode.width,
        "rounds": decode.rounds,
        "width": decode.padded_width,
        "channel": channel,
        "correction": correction,
        "check": tanner.check[tanner.edges],
        "bit": tanner.bit[tanner.edges],
        "loopiness": tanner.loopiness[tanner.edges],
    }


class Decoder(Runner):
    def __init__(self, variant: Variant, decode: Rounds, threads: int) -> None:
        super().__init__(variant, described_decoder(decode), threads)
        self.decode, self.seconds, self._words = decode, 0.0, 0

    @property
    def operations(self) -> int:
        return self.decode.operations(self._words, self.counts()[1] * len(self.decode.tanner.edges))

    def answer(self, items: list[Any]) -> np.ndarray | None:
        """All posterior LLRs, if every item is a plain word of the code's length."""
        llr = stacked(items, self.decode.width)
        return answers if llr is not None and np.isfinite(answers := self._decode(llr)).all() else None

    def run_encoded(self, items: Sequence[Tensors]) -> list[np.ndarray]:
        fresh = [item["llr"] for item in items if not item["only"]]
        answers = iter(self._decode(np.reshape(fresh, (-1, self.decode.width))))
        return [self._one_round(item) if item["only"] else next(answers) for item in items]

    def _one_round(self, item: Tensors) -> Any:
        return self._decode(item["llr"][None], item["messages"][self.decode.tanner.edges].astype(np.float32))[0]

    def _decode(self, llr: np.ndarray, messages: np.ndarray | None = None) -> np.ndarray:
        words, given = llr.astype(np.float32), None if messages is None else messages.ctypes.data
        started, first = perf_counter(), words.ctypes.data
        for start in range(0, len(words), self.batch):  # Ctrl-C is heeded in between.
            part = first + start * words.strides[0]
            library().gk_internal_decode(self.handle, part, given, part, min(self.batch, len(words) - start))
        self.seconds, self._words = self.seconds + perf_counter() - started, self._words + len(words)
        return words.astype(np.float64)
