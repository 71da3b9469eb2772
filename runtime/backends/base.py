"""The backend interface. The base class owns the life cycle; a backend only opens one bucket."""

import ctypes
import dataclasses
import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from graphkiln.runtime.bundle import Bucket, Bundle
from graphkiln.runtime.cuda.presence import require_gpu
from graphkiln.runtime.engines import EngineKey
from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.tensors import Tensors, pad

Runner: TypeAlias = Callable[[Any], np.ndarray]  # From what `Backend.feeds` makes, to a row for each item.


# A fork waits for this lock too, so that no child starts in the middle of a library's set-up.
_OPENING = threading.RLock()
_LIVING: "weakref.WeakSet[Backend]" = weakref.WeakSet()


class Backend(ABC):
    name: ClassVar[str]
    survives_fork: ClassVar[bool] = True  # By opening its buckets again.
    call_cost = 1e7  # The fixed cost of one run, in the buckets' unit: 100 µs of a CPU core.

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        self.bundle, self.precision, self.threads = bundle, precision, threads
        self.engines = engines or Path()  # The folder that `build` wrote, for a backend that needs one.
        self.buckets = bundle.manifest.buckets
        self._runners: dict[Bucket, Runner] = {}
        self._closed = self._stranded = False
        with _OPENING:
            _LIVING.add(self)

    # Whether it can run here. Each raises BackendUnavailable with the cause and the remedy.

    @classmethod
    @abstractmethod
    def identify(cls) -> tuple[str, str]:
        """The library's version and the device: what engines are tied to. It need not be able to run."""

    @classmethod
    def check(cls) -> None:
        cls.identify()

    @classmethod
    def caveat(cls, precision: str) -> str | None:
        """Raises if the precision cannot run; returns a warning if it is only emulated."""
        return None

    @classmethod
    def engine_key(cls, bundle: Bundle, precision: str) -> EngineKey:
        return EngineKey(cls.name, *cls.identify(), precision, bundle.digest)

    # Running.

    def route_by(self, seconds: Mapping[str, float]) -> None:
        """Replace the buckets' estimated costs by the measured time of a run of each, fixed costs included."""
        if all(bucket.name in seconds for bucket in self.serving):
            self.call_cost = 0.0
            self.buckets = tuple(
                dataclasses.replace(bucket, cost=seconds.get(bucket.name, math.inf) / bucket.batch)
                for bucket in self.buckets
            )

    @property
    def serving(self) -> tuple[Bucket, ...]:
        """The buckets that items are routed to."""
        return self.buckets

    @abstractmethod
    def open(self, bucket: Bucket) -> Runner:
        """Prepare one bucket. The runner is safe under threads, and its result is the caller's to keep."""

    def feeds(self, bucket: Bucket, items: Sequence[Tensors]) -> Any:
        """Encoded items as the runner takes them."""
        return pad(self.bundle.codec.forms[bucket.form], items, bucket.dims, bucket.batch)

    def run(self, bucket: Bucket, feeds: Any) -> np.ndarray:
        """Padded inputs to the padded output. A bucket is opened when it is first needed."""
        runner = self._runners.get(bucket)
        if runner is None:
            with _OPENING:
                self.require_open()
                runner = self._runners.get(bucket) or self._runners.setdefault(bucket, self._open_checked(bucket))
        return runner(feeds)

    def _open_checked(self, bucket: Bucket) -> Runner:
        self.bundle.require_unchanged()
        try:
            return self.open(bucket)
        finally:
            self.bundle.require_unchanged()

    def run_blank(self, bucket: Bucket) -> None:
        self.run(bucket, self.feeds(bucket, []))

    def probe(self, bucket: Bucket) -> Callable[[Sequence[Tensors]], Tensors]:
        """A function from encoded items to each block's output by name, if this backend can show them."""
        return lambda items: {}

    def forget(self) -> None:
        """Drop the opened buckets. They are opened again on demand."""
        with _OPENING:
            self._runners.clear()

    def close(self) -> None:
        self._closed = True
        self.forget()

    def require_open(self) -> None:
        if self._closed:
            raise InputError("the model is closed; load it again")
        if self._stranded:
            raise BackendUnavailable(
                f"this process is a fork of the one that loaded the model, which {self.name} does not survive; "
                'load the model after the fork, or start workers with the method "spawn"'
            )

    def after_fork(self) -> None:
        """The parent's threads are gone, and freeing what they served would wait for them. So that is never freed."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
        self._runners, self._stranded = {}, not self.survives_fork


def _in_child() -> None:
    _OPENING.release()
    for backend in _LIVING:
        backend.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_OPENING.acquire, after_in_parent=_OPENING.release, after_in_child=_in_child)


class GpuBackend(Backend):
    survives_fork = False
    call_cost = 2e9  # A launch and a synchronisation take as long as this much of a GPU's arithmetic.

    @classmethod
    def check(cls) -> None:
        require_gpu()
        super().check()

    @property
    def serving(self) -> tuple[Bucket, ...]:
        """Only the first form: the others save arithmetic by work on the host, which takes a GPU longer."""
        first = next(iter(self.bundle.codec.forms))
        return tuple(bucket for bucket in self.buckets if bucket.form == first)
