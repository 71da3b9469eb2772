"""graphkiln's own kernels on a GPU. Graphs are packed at their own sizes, and a run is one CUDA graph."""

import hashlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.cuda.presence import is_stand_in, require_gpu
from graphkiln.runtime.backends.native.cuda.decoder import DecoderProgram
from graphkiln.runtime.backends.native.cuda.device import Device, Worker
from graphkiln.runtime.backends.native.cuda.launches import Program
from graphkiln.runtime.backends.native.cuda.packing import MOST_GRAPHS, WORDS_A_ROW, Capacity, most_words, pack
from graphkiln.runtime.backends.pool import Pool, one_behind
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.engines import StaleEngines
from graphkiln.runtime.tasks.decoding.rounds import Decode
from graphkiln.runtime.tasks.decoding.word import stacked
from graphkiln.runtime.tasks.steps import Pairs
from graphkiln.runtime.tasks.tensors import Tensors

# A run of this many rows fills the GPU several times over. More would only take memory.
BATCH_ROWS = 32768

Packer = Callable[[int, np.ndarray], tuple[int, int, int] | None]  # (first item, buffer) -> graphs, rows, words.


def open_program(bundle: Bundle, precision: str) -> tuple[Program | DecoderProgram, list[Capacity]]:
    """The bundle's network, and every capacity that it may run at, the largest last."""
    steps = (network := bundle.network()).steps
    if isinstance(steps[0], Decode):
        return (decoder := DecoderProgram(steps[0])), decoder.capacities
    if not isinstance(steps[0], Pairs) or not network.pools_a_graph:
        raise BackendUnavailable("it has kernels only for a graph's PPGN and the recipe decoder; use tensorrt")
    nodes, table = bundle.largest["nodes"], bundle.largest["rows0"] * steps[0].channels
    alone = Capacity.holding(1, nodes**2, most_words(nodes, table))
    sizes = [1 << bits for bits in range(max(alone.rows, BATCH_ROWS).bit_length())]
    found = (
        Capacity.holding(graphs, rows, 0) for rows in sizes for graphs in (1, 2) if graphs > 1 or rows <= alone.rows
    )
    return Program(steps, precision), list(dict.fromkeys(found))


@cache
def kernels_version() -> str:
    """Machine code is tied to the source of the kernels and of their launches."""
    names = "kernels", "launches", "packing", "decoder_kernel", "decoder"
    source = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in names)
    return f"kernels {hashlib.sha256(source).hexdigest()[:12]}"


class PackingBackend(Backend, ABC):
    """All that is the same on a GPU and in the interpreter."""

    name = "native-cuda"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self.program, self.capacities = open_program(bundle, precision)
        self.words, self.outputs = WORDS_A_ROW * self.capacities[-1].rows, self.program.outputs
        self.workers = Pool[Any]()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        if precision not in ("fp32", "bf16"):
            raise BackendUnavailable(f"it has no kernels for {precision}; export with --precision bf16")
        return None

    @abstractmethod
    def new_worker(self) -> Any:
        """It has `packed`, a buffer of `words`; `start(capacity)`; and `wait()`, which gives the outputs."""

    def answer_compiled(self, items: list[Any]) -> np.ndarray | None:
        if isinstance(self.program, DecoderProgram) and (llr := stacked(items, self.outputs)) is not None:
            raw = self._run(len(llr), partial(self.program.pack_llrs, llr))
            return raw.astype(np.float64) if raw is not None and np.isfinite(raw).all() else None
        if (host := self.host_path) is None:
            return None
        answers = np.empty((len(items), host.outputs))
        raw = self._run(len(items), lambda at, buffer: host.pack(items, at, MOST_GRAPHS, BATCH_ROWS, buffer, answers))
        return answers if raw is not None and host.finish(raw, answers, 0) else None

    def run_encoded(self, items: Sequence[Tensors]) -> Any:
        if isinstance(self.program, DecoderProgram):
            return self._run(len(items), partial(self.program.pack, items))
        return self._run(len(items), lambda at, buffer: pack(items, at, BATCH_ROWS, buffer))

    def _run(self, count: int, packer: Packer) -> np.ndarray | None:
        """Two workers take turns, so that the next batch is packed while the device runs this one."""
        self.require_open()
        workers, raw = list[Any](), np.empty((count, self.outputs), np.float32)
        done, waited = 0, 0.0

        def starts() -> Iterator[tuple[Any, int, int]]:
            nonlocal done, waited
            while done < count:
                if len(workers) < 2:
                    workers.append(self.workers.take(self.new_worker))
                else:
                    workers.append(workers.pop(0))
                if (packed := packer(done, workers[-1].packed)) is None:
                    return
                waited -= perf_counter()
                workers[-1].start(Capacity.holding(*packed))
                waited += perf_counter()
                yield workers[-1], done, (done := done + packed[0])

        try:
            for worker, first, end in one_behind(starts()):
                waited -= perf_counter()
                raw[first:end] = worker.wait()[: end - first]
                waited += perf_counter()
        finally:
            for worker in workers:
                self.workers.give_back(worker)
        self.network_seconds += waited
        return raw if done == count else None


class NativeCuda(PackingBackend):
    survives_fork = False

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self.emulated = is_stand_in()
        self._device = Device(self.program, self.engines)
        self._free = weakref.finalize(self, self._device.close, self.workers)  # Also if it is dropped unclosed.

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return kernels_version(), "sm_{}{}".format(*Driver().capability())

    @classmethod
    def check(cls) -> None:
        require_gpu()
        if Driver().capability() < (8, 0):
            raise BackendUnavailable("its kernels need an Ampere GPU or a later one; use --backend tensorrt")

    def new_worker(self) -> Worker:
        return Worker(self._device, self.words, self.outputs)

    def check_for_auto(self) -> None:
        if not self._stamp().exists():
            remedy = f"run `graphkiln verify {self.bundle.path} --backend native-cuda`"
            raise StaleEngines(f"it has not passed on this GPU yet; {remedy}")

    def note_verdict(self, passed: bool) -> None:
        with suppress(OSError):  # Where the engines are read-only, it is used only by name.
            self._stamp().touch() if passed else self._stamp().unlink()

    def _stamp(self) -> Path:
        return self.engines / f".passed-on-{self._device.driver.uuid()}"

    def warmup(self) -> None:
        workers = [self.workers.take(self.new_worker) for _ in range(2)]
        try:
            for worker in workers:
                worker.packed[:] = 0  # No graphs.
                for capacity in reversed(self.capacities):  # The first one's memory serves them all.
                    worker.start(capacity)
                    worker.wait()
        finally:
            for worker in workers:
                self.workers.give_back(worker)

    def after_fork(self) -> None:
        super().after_fork()
        self._free.detach()

    def close(self) -> None:
        super().close()
        self._free()
