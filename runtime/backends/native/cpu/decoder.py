"""The operator Decode on the CPU, in kernels/decoder.h."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from graphkiln.runtime.items.word import stacked
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.runtime.tasks.tensors import Tensors

_EDGES_A_THREAD = 1 << 19  # Of all its words in one call. More would save nothing, and delay an interrupt.
_LEAST_WORDS_A_THREAD = 32


class Decoder:
    """It is safe under threads, and runs without the GIL."""

    def __init__(self, library: ctypes.CDLL, decode: Rounds, threads: int) -> None:
        self.library, self.decode, self.seconds, self.operations = library, decode, 0.0, 0
        tanner = decode.tanner
        real = [(table < decode.width).T for table in tanner.checks]
        slots = np.split(np.arange(tanner.slots), np.cumsum([table.size for table in tanner.checks[:-1]], dtype=int))
        # The kernels take the edges check by check, with no padding.
        self._slot = np.concatenate([s.reshape(own.T.shape).T[own] for s, own in zip(slots, real, strict=True)])
        starts = np.cumsum([0, *np.concatenate([own.sum(1) for own in real])], dtype=np.int32)
        self._arrays = starts, tanner.bit[self._slot], tanner.loopiness[self._slot], *decode.packed()
        sizes = decode.width, len(starts) - 1, decode.rounds, decode.padded_width, decode.units
        description = np.array([*sizes, *(array.ctypes.data for array in self._arrays)], np.uint64)
        self._batch = threads * max(_LEAST_WORDS_A_THREAD, _EDGES_A_THREAD // len(self._slot))
        self._handle = library.open_decoder(description.ctypes.data, threads)
        if not self._handle:
            raise MemoryError
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, _close, library, self._handle, os.getpid()).atexit = False

    def answer(self, items: list[Any]) -> np.ndarray | None:
        """All posterior LLRs, if every item is a plain word of the code's length."""
        llr = stacked(items, self.decode.width)
        return answers if llr is not None and np.isfinite(answers := self._decode(llr)).all() else None

    def run_encoded(self, items: Sequence[Tensors]) -> list[np.ndarray]:
        fresh = [item["llr"] for item in items if not item["only"]]
        answers = iter(self._decode(np.array(fresh, np.float64).reshape(-1, self.decode.width)))
        return [self._one_round(item) if item["only"] else next(answers) for item in items]

    def _one_round(self, item: Tensors) -> Any:
        return self._decode(item["llr"][None].astype(np.float64), item["messages"][self._slot].astype(np.float32))[0]

    def _decode(self, llr: np.ndarray, messages: np.ndarray | None = None) -> np.ndarray:
        out, given, started = np.empty(llr.shape), None if messages is None else messages.ctypes.data, perf_counter()
        for start in range(0, len(llr), self._batch):
            part = llr[start : start + self._batch]
            rounds = self.library.run_decoder(self._handle, part.ctypes.data, given, out[start:].ctypes.data, len(part))
            if rounds < 0:
                raise MemoryError("the code is too large for this machine's memory")
            self.operations += self.decode.operations(len(part), rounds * len(self._slot))
        self.seconds += perf_counter() - started
        return out


def _close(library: ctypes.CDLL, handle: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of its threads, and would wait for them for ever.
        library.close_decoder(handle)
