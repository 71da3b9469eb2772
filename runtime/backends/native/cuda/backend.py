"""graphkiln's own kernels on a GPU. Items are packed at their own sizes, and a run is one CUDA graph.

Each concurrent call borrows a worker, which has its own stream and buffers. `warmup` prepares two, enough for one
thread: a batch is encoded in one while the GPU runs the other. A CUDA graph is captured for each power of two of rows.
"""

import hashlib
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.cuda.presence import is_stand_in, require_gpu
from graphkiln.runtime.backends.native.cuda.decoder import DecoderProgram
from graphkiln.runtime.backends.native.cuda.device import INDEX, Device, Index, Worker
from graphkiln.runtime.backends.native.cuda.lowered import BATCH_ROWS, Lowered
from graphkiln.runtime.backends.native.cuda.packing import MOST_ITEMS, WORDS_A_ROW, Capacity
from graphkiln.runtime.backends.native.cuda.tiles import Tiling
from graphkiln.runtime.backends.pool import Pool
from graphkiln.runtime.errors import BackendUnavailable, PassedOver
from graphkiln.runtime.items.word import Word
from graphkiln.runtime.program.document import dump_document
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.runtime.tasks.tensors import Tensors

try:
    CALL: Any = import_module("graphkiln.runtime.backends.native.cuda._call")
except ImportError:  # It was installed without a compiler.
    CALL = None


def open_program(bundle: Bundle, precision: str, tiling: Tiling) -> Lowered | DecoderProgram:
    if rounds := Rounds.of(program := bundle.program(), bundle.codec):
        return DecoderProgram(rounds)
    return Lowered(program, bundle.codec, bundle.largest, precision, tiling)


@cache
def kernels_version() -> str:
    """A hash of the source of the kernels, their launches and the passes. Any edit there makes engines stale."""
    folder = Path(__file__).parent
    files = [*folder.glob("*.py"), *folder.glob("kernels/*.py"), *folder.parents[2].glob("program/passes/*.py")]
    source = b"".join(file.read_bytes() for file in sorted(files))
    return f"kernels {hashlib.sha256(source).hexdigest()[:12]}"


class PackingBackend(Backend, ABC):
    """What native-cuda on a GPU shares with its NumPy interpreter."""

    name = "native-cuda"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self.program: Any = open_program(bundle, precision, self.tiling())
        self.words = WORDS_A_ROW * self.program.capacities[-1].rows
        self.workers = Pool[Any]()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        if precision not in ("fp32", "bf16"):
            raise BackendUnavailable(f"it has no kernels for {precision}; export with --precision bf16")
        return None

    @abstractmethod
    def tiling(self) -> Tiling: ...

    @abstractmethod
    def new_worker(self) -> Any:
        """A worker has an input buffer `packed` of `self.words` words, and `run(capacity)`, which gives the outputs."""

    def run_encoded(self, items: Sequence[Tensors]) -> list[np.ndarray]:
        self.require_open()
        prepared, outputs = self.program.prepare(items), list[np.ndarray]()
        with self.workers.borrowed(self.new_worker) as worker:
            while batch := prepared[len(outputs) : len(outputs) + MOST_ITEMS]:
                count, rows, words = self.program.pack(batch, worker.packed)
                started = perf_counter()
                capacity = Capacity.holding(count, rows, words)
                outputs += self.program.unpack(batch[:count], worker.run(capacity), capacity)
                self.network_seconds += perf_counter() - started
        return outputs


class NativeCuda(PackingBackend):
    survives_fork = False

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        self._index = parse(Index, json.loads(Path(engines or "", INDEX).read_bytes()))
        super().__init__(bundle, precision, threads, engines)
        self.emulated, self._call = is_stand_in(), self._compiled_call()
        self._width = self.codec.output.type.width
        self._device = Device(self.program, self.engines, self._index.binaries)
        self._free = weakref.finalize(self, self._device.close, self.workers)  # Also if it is dropped unclosed.

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return kernels_version(), "sm_{}{}".format(*Driver().capability())

    @classmethod
    def check(cls) -> None:
        require_gpu()
        if Driver().capability() < (8, 0):
            raise BackendUnavailable("its kernels need an Ampere GPU or a later one; use --backend tensorrt")

    def tiling(self) -> Tiling:
        return self._index.tiling

    def new_worker(self) -> Worker:
        return Worker(self._device, self.words, self.program.outputs)

    def _compiled_call(self) -> Callable[[list[Any], np.ndarray, Worker, Worker], Any] | None:
        if CALL and isinstance(self.program, DecoderProgram):
            return partial(CALL.answer_words, Word, self.program.bits, self.program.batch)
        if not (CALL and self.host_path) or self.program.packing.grouped:
            return None
        described = self.program.packing.described(*self.host_path.order, BATCH_ROWS)
        return partial(CALL.answer_graphs, self.host_path.encoder, CALL.make_packing(dump_document(described)))

    def answer_compiled(self, items: list[Any]) -> np.ndarray | None:
        if self._call is None:
            return None
        self.require_open()
        answers = np.empty((len(items), self._width))
        worker = self.workers.take(self.new_worker)  # `borrowed` would add a microsecond.
        try:
            if len(items) > 1:
                with self.workers.borrowed(self.new_worker) as other:
                    outcome = self._call(items, answers, worker, other)
            else:
                outcome = self._call(items, answers, worker, worker)
        finally:
            self.workers.give_back(worker)
        if outcome is None:
            return None
        if type(outcome) is tuple:
            raise self._device.driver.failure(*outcome)
        self.network_seconds += outcome
        return answers

    def check_for_auto(self) -> None:
        if self.emulated:
            raise PassedOver("the driver is the stand-in; to run on that, name the backend")

    def warmup(self) -> None:
        with self.workers.borrowed(self.new_worker) as one, self.workers.borrowed(self.new_worker) as other:
            for worker in (one, other):
                worker.packed[:] = 0  # No graphs.
                for capacity in reversed(self.program.capacities):  # The largest's memory then serves all.
                    worker.run(capacity)

    def after_fork(self) -> None:
        super().after_fork()
        self._free.detach()

    def close(self) -> None:
        super().close()
        self._free()
