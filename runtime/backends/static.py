"""Backends with static shapes. This module routes and pads each item into a bucket; a subclass runs the bucket."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, TypeAlias

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cuda.presence import require_gpu
from graphkiln.runtime.backends.pool import Pool, Worker, one_behind
from graphkiln.runtime.backends.routing import Forms, Router
from graphkiln.runtime.backends.staging import Staging
from graphkiln.runtime.store.bundle import OUTPUT, Bucket, Bundle
from graphkiln.runtime.tasks.host_path import HostPath
from graphkiln.runtime.tasks.tensors import Dims, Tensors, dims_of, pad

Runner: TypeAlias = Callable[[Tensors], np.ndarray]  # From padded inputs to a row for each slot.


class BucketWorker(Worker):
    """Runs a bucket on the inputs that the host path has written to its buffer. One thread uses it at a time."""

    def __init__(self, host: np.ndarray) -> None:
        self.host = host
        self._inputs: dict[Bucket, Tensors] = {}

    def start(self, backend: "StaticBackend", bucket: Bucket, used: Sequence[Dims]) -> None:
        """`used` has the size of the item in each slot that is filled."""
        if (inputs := self._inputs.get(bucket)) is None:
            inputs = self._inputs[bucket] = backend.stagings[bucket].views(self.host)
            del inputs[OUTPUT]
        self._output = backend.runner(bucket)(backend.crop(bucket, inputs, used))

    def wait(self) -> np.ndarray:
        """The output. It is valid until the next `start`."""
        return self._output


class StaticBackend(Backend):
    call_seconds: ClassVar[float] = 1e-4  # The estimated fixed time of one run.
    operation_seconds: ClassVar[float] = 1e-11  # The estimated time for one unit of a bucket's cost.

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self.buckets = self.served(bundle)
        self.stagings = {bucket: Staging(self.codec, bucket) for bucket in self.buckets}
        self.workers = Pool[BucketWorker]()
        self.route_by({b.name: self.call_seconds + b.batch * b.cost * self.operation_seconds for b in self.buckets})

    @classmethod
    def served(cls, bundle: Bundle) -> tuple[Bucket, ...]:
        """The buckets that it builds, loads and routes to."""
        return bundle.manifest.buckets

    @abstractmethod
    def open(self, bucket: Bucket) -> Runner:
        """Prepare one bucket. The runner is safe under threads, and its result is the caller's to keep."""

    def new_worker(self) -> BucketWorker:
        return BucketWorker(np.zeros(max(staging.size for staging in self.stagings.values()), np.uint8))

    def crop(self, bucket: Bucket, inputs: Tensors, used: Sequence[Dims]) -> Tensors:
        """A backend that takes any size may cut off the padding."""
        return inputs

    def probe(self, bucket: Bucket) -> Callable[[Sequence[Tensors]], Tensors]:
        """A function from encoded items to the output by name; and to each block's, if this backend can show them."""
        return lambda items: {OUTPUT: self.run(bucket, items)}

    def route_by(self, seconds: Mapping[str, float]) -> None:
        if all(bucket.name in seconds for bucket in self.buckets):
            self.router = Router({bucket: seconds[bucket.name] for bucket in self.buckets})
            if host := self.host_path:
                singles, batched = self.router.singles, self.router.batched
                self._singles, self._batched = self._describe(host, singles), self._describe(host, batched)
                self._each = {bucket: self._describe(host, [bucket]) for bucket in self.buckets}

    def warmup(self) -> None:
        for bucket in self.buckets:
            for _ in range(3):  # A CUDA graph is captured only after a plain run or two.
                self.run(bucket, [])

    # The NumPy path.

    def runner(self, bucket: Bucket) -> Runner:
        return self._opened.get(bucket) or self.opened(bucket, partial(self.open, bucket))

    def run(self, bucket: Bucket, items: Sequence[Tensors]) -> np.ndarray:
        """One run, of items in the bucket's form."""
        layout, runner = self.codec.forms[bucket.form], self.runner(bucket)
        feeds = self.crop(bucket, pad(layout, items, bucket.dims, bucket.batch), [dims_of(layout, x) for x in items])
        started = perf_counter()
        output = runner(feeds)
        self.network_seconds += perf_counter() - started
        return output

    def run_encoded(self, items: Sequence[Tensors]) -> list[np.ndarray]:
        forms, outputs = [Forms(self.codec, item) for item in items], dict[int, np.ndarray]()
        for bucket, positions in self.router.runs([self.router.choose(f, alone=len(items) == 1) for f in forms]):
            tensors, sizes = zip(*(forms[k][bucket.form] for k in positions), strict=True)
            for k, dims, row in zip(positions, sizes, self.run(bucket, tensors), strict=False):
                outputs[k] = self.codec.output.unpadded(row, bucket.dims, dims)
        return [outputs[position] for position in range(len(items))]

    # The compiled path.

    def answer_compiled(self, items: list[Any]) -> np.ndarray | None:
        if (host := self.host_path) is None:
            return None
        self.require_open()
        answers = np.empty((len(items), host.outputs))
        worker = self.workers.take(self.new_worker)
        try:
            if len(items) != 1:
                return answers if self._answer_many(host, worker, items, answers) else None
            if (found := host.place(items[0], self._singles, worker.host, 0, answers, 0)) is None:
                return None
            bucket, started = self.router.singles[found[0]], perf_counter()
            worker.start(self, bucket, [_dims(host, bucket, found)])
            raw = worker.wait()
            self.network_seconds += perf_counter() - started
            return answers if host.finish(raw, answers, 0) else None
        finally:
            self.workers.give_back(worker)

    def _answer_many(self, host: HostPath, worker: BucketWorker, items: list[Any], answers: np.ndarray) -> bool:
        """Two workers take turns, so that the next batch is encoded while a device runs this one."""
        choices = []
        for k, item in enumerate(items):
            if (single := host.place(item, self._singles, None, 0, answers, k)) is None:
                return False
            batched = host.place(item, self._batched, None, 0, answers, k) if len(self._batched) else None
            choices.append((self.router.singles[single[0]], self.router.batched[batched[0]] if batched else None))

        def starts() -> Iterator[tuple[BucketWorker, list[int]]]:
            for turn, (bucket, positions) in enumerate(self.router.runs(choices)):
                own, described = (worker, other)[turn % 2], self._each[bucket]
                found = [
                    host.place(items[k], described, own.host, slot, answers, k) for slot, k in enumerate(positions)
                ]
                own.start(self, bucket, [_dims(host, bucket, each) for each in found if each])
                yield own, positions

        raw = np.empty(answers.shape, np.float32)
        with self.workers.borrowed(self.new_worker) as other:
            for own, positions in one_behind(starts()):
                raw[positions] = own.wait()[: len(positions)]
        return bool(host.finish(raw, answers, 0))

    def _describe(self, host: HostPath, buckets: Sequence[Bucket]) -> np.ndarray:
        places = [[slot.offset for slot in self.stagings[bucket].slots.values()] for bucket in buckets]
        return host.describe([(bucket.batch, bucket.dims, own) for bucket, own in zip(buckets, places, strict=True)])

    def after_fork(self) -> None:
        super().after_fork()
        self.workers = Pool()


def _dims(host: HostPath, bucket: Bucket, found: tuple[int, ...]) -> Dims:
    return dict(zip(host.axes(bucket.dims), found[1:], strict=True))


class GpuBackend(StaticBackend):
    survives_fork = False
    call_seconds, operation_seconds = 5e-5, 2.5e-14

    @classmethod
    def check(cls) -> None:
        require_gpu()
        super().check()

    @classmethod
    def served(cls, bundle: Bundle) -> tuple[Bucket, ...]:
        """Only the first form's buckets. Other forms need work on the host, which costs more than a GPU would save."""
        first = next(iter(bundle.codec.forms))
        return tuple(bucket for bucket in bundle.manifest.buckets if bucket.form == first)

    def check_for_auto(self) -> None:
        """Run one bucket, since only a run shows that the backend works."""
        self.run(self.buckets[0], [])
