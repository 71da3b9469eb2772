"""The backend interface. The base class owns the life cycle; a backend only opens one bucket."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import numpy as np

from graphkiln.runtime.bundle import Bucket, Bundle
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tensors import Tensors

Runner: TypeAlias = Callable[[Tensors], np.ndarray]


class Backend(ABC):
    name: ClassVar[str]
    call_cost: ClassVar[float] = 1e7  # About 100 µs of a CPU core.

    def __init__(self, bundle: Bundle, precision: str, threads: int | None) -> None:
        self.bundle, self.precision, self.threads = bundle, precision, threads
        self.buckets = bundle.manifest.buckets
        self._runners: dict[Bucket, Runner] = {}
        self._lock = threading.Lock()
        self._closed = False

    @abstractmethod
    def open(self, bucket: Bucket) -> Runner:
        """Prepare one bucket. The runner is safe under threads, and its result is the caller's to keep."""

    def run(self, bucket: Bucket, feeds: Tensors) -> np.ndarray:
        """Padded inputs to the padded output. A bucket is opened when it is first needed."""
        runner = self._runners.get(bucket)
        if runner is None:
            with self._lock:
                if self._closed:
                    raise InputError("the model is closed; load it again")
                runner = self._runners.get(bucket) or self._runners.setdefault(bucket, self.open(bucket))
        return runner(feeds)

    def probe(self, bucket: Bucket, feeds: Tensors) -> Tensors:
        """Each block's output by name, if this backend can show them."""
        return {}

    def release(self) -> None:
        """Free every opened bucket."""
        with self._lock:
            self._runners.clear()

    def close(self) -> None:
        self._closed = True
        self.release()
