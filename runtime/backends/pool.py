"""Workers that threads borrow for one call, so that no buffer is ever shared."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from graphkiln.runtime.errors import InputError

T = TypeVar("T")


class Worker:
    def settle(self) -> None:
        """Wait for a run that an error or an interrupt has left under way, since it still reads the buffers."""


W = TypeVar("W", bound=Worker)


class Pool(Generic[W]):
    def __init__(self) -> None:
        self._idle: list[W] = []
        self._busy, self._closed = 0, False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def take(self, make: Callable[[], W]) -> W:
        with self._lock:
            if self._closed:
                raise InputError("the model is closed; load it again")
            self._busy += 1
            if self._idle:
                return self._idle.pop()
        try:
            return make()
        except BaseException:
            self.give_back()
            raise

    def give_back(self, *workers: W) -> None:
        """Return the worker that `take` gave. Call this once for each `take`."""
        try:
            for worker in workers:
                worker.settle()
        finally:
            with self._lock:
                self._idle += workers
                self._busy -= 1
                if self._closed:
                    self._changed.notify_all()

    @contextmanager
    def borrowed(self, make: Callable[[], W]) -> Iterator[W]:
        worker = self.take(make)
        try:
            yield worker
        finally:
            self.give_back(worker)

    def close(self) -> list[W]:
        """Wait for the calls under way, and hand over every worker."""
        with self._lock:
            self._closed = True
            self._changed.wait_for(lambda: not self._busy)
            workers, self._idle = self._idle, []
        return workers


def one_behind(started: Iterator[T]) -> Iterator[T]:
    """Yield each piece of work only after the next has been started, so that the two overlap."""
    waiting: list[T] = []
    for each in started:
        yield from waiting
        waiting = [each]
    yield from waiting
