"""The backend interface: items in, outputs out. The base class owns the life cycle.

An item takes one of two paths. The host path is C++ that checks and encodes the item, and scales its outputs.
Anything unusual falls back to the NumPy path, which also words the errors.
"""

import ctypes
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.limits import check_held
from graphkiln.runtime.readers.text.records import attempt
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.engines import EngineKey
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.tensors import Dims, Tensors, places_of_axes

T = TypeVar("T")

_LIVING: "weakref.WeakSet[Backend]" = weakref.WeakSet()
_LIVING_LOCK = threading.Lock()


class Backend(ABC):
    name: ClassVar[str]
    survives_fork: ClassVar[bool] = True  # If so, a forked child opens everything again.
    emulated = False  # Whether it, or its device, only stands in for the real one.
    file: Path | None = None  # A single ONNX file that it runs in place of the bundle's files.
    origins = ""  # That file's record of how its weights were made.
    complaints: list[str]  # Faults that the backend has noticed itself. The parity check reports them.
    network_seconds = 0.0  # Spent in the network so far, for the benchmark.

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        self.bundle, self.codec, self.precision, self.threads = bundle, bundle.codec, precision, threads
        self.engines = engines or Path()  # The folder that `build` wrote, for a backend that needs one.
        self.largest, self.smallest = bundle.largest, bundle.manifest.smallest
        self.host_path = None if self.smallest else self.codec.host_path(self.largest)
        self._opened: dict[Hashable, Any] = {}
        self._opening = threading.RLock()
        self._closed = self._stranded = False
        self.complaints = []
        with _LIVING_LOCK:
            _LIVING.add(self)

    # Whether it can run here. Each raises BackendUnavailable with the cause and the remedy.

    @classmethod
    @abstractmethod
    def identify(cls) -> tuple[str, str]:
        """The library's version and the device, to which engines are tied. The backend need not be able to run."""

    @classmethod
    def check(cls) -> None:
        cls.identify()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        """Raises if the precision cannot run; returns a warning if it is only emulated."""
        return None

    @classmethod
    def engine_key(cls, bundle: Bundle, precision: str) -> EngineKey:
        return EngineKey(cls.name, *cls.identify(), precision, bundle.digest)

    def check_for_auto(self) -> None:
        """Raises if `auto` must skip this backend, even though it has opened."""
        return None

    # Answering.

    def answer(self, items: Sequence[Any]) -> list[np.ndarray | InputError]:
        """Each item's outputs in float64, or the reason why it has none."""
        self.require_open()
        accepted = [item if isinstance(item, InputError) else attempt(self.codec.accept, item) for item in items]
        sound = [item for item in accepted if not isinstance(item, InputError)]
        if (answers := self.answer_compiled(sound)) is not None:
            return merged(accepted, list(answers))
        encoded = merged(accepted, [attempt(self.encode, item) for item in sound])
        held = [(item, each) for item, each in zip(accepted, encoded, strict=True) if not isinstance(each, InputError)]
        raw = self.run_encoded([tensors for _, (tensors, _) in held]) if held else []
        finished = [self.codec.finish(x, dims, row, own) for (x, (own, dims)), row in zip(held, raw, strict=True)]
        return merged(encoded, finished)

    def fitting(self, cases: Sequence[Case]) -> Sequence[Case]:
        """The golden cases that this backend can take."""
        return cases

    def answer_compiled(self, items: list[Any]) -> np.ndarray | None:
        """All items' outputs through the host path; None if any item or output is unusual, or there is no such path."""
        return None

    @cached_property
    def _axes(self) -> dict[str, tuple[str, int]]:
        return places_of_axes(next(iter(self.codec.forms.values())))

    def encode(self, item: Any) -> tuple[Tensors, Dims]:
        for axis, size in self.codec.sizes(item).items():
            if not self.smallest.get(axis, 0) <= size <= self.largest[axis]:
                check_held(size, self.codec.size_name(axis), self.largest[axis], self.smallest.get(axis, 0))
        tensors = self.codec.encode(item)
        dims = {axis: tensors[name].shape[k] for axis, (name, k) in self._axes.items()}
        if over := [axis for axis, size in dims.items() if size > self.largest[axis]]:
            check_held(dims[axis := min(over, key=lambda axis: axis[-1].isdigit())], axis, self.largest[axis])
        return tensors, dims

    @abstractmethod
    def run_encoded(self, items: Sequence[Tensors]) -> Sequence[np.ndarray]:
        """The network's output for each encoded item, perhaps padded. Several threads may call this at once."""

    @abstractmethod
    def warmup(self) -> None:
        """Pay all first-call costs."""

    def route_by(self, seconds: Mapping[str, float]) -> None:
        """Choose buckets by the times that `build` has measured. A backend without buckets ignores them."""
        return None

    # The life cycle.

    def opened(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which is called on first use and kept under `key`. Other models do not wait for it."""
        if (found := self._opened.get(key)) is None:
            with self._opening:
                self.require_open()
                if (found := self._opened.get(key)) is None:
                    self.bundle.require_unchanged()
                    try:
                        found = make()
                    finally:
                        self.bundle.require_unchanged()
                    self._opened[key] = found
        return found

    def forget(self) -> None:
        """Drop what has been opened. It is opened again on demand."""
        with self._opening:
            self._opened.clear()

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
        """Abandon what the parent opened. Freeing it would wait for threads that the child does not have."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
        self._opened, self._stranded = {}, not self.survives_fork


def merged(earlier: Sequence[Any], results: Sequence[T]) -> list[T | InputError]:
    """`earlier`, with its errors kept and its other entries replaced by the results, in order."""
    found = iter(results)
    return [each if isinstance(each, InputError) else next(found) for each in earlier]


# A fork waits for every opening, so that no child starts in the middle of a library's set-up.
_HELD: list[Backend] = []


def _before_fork() -> None:
    _LIVING_LOCK.acquire()
    _HELD.extend(_LIVING)
    for backend in _HELD:
        backend._opening.acquire()


def _after_fork(*, child: bool = False) -> None:
    while _HELD:
        (backend := _HELD.pop())._opening.release()
        if child:
            backend.after_fork()
    _LIVING_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=lambda: _after_fork(child=True)
    )
