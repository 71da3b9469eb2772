"""Keeps one model's calls from breaking another's capture of a CUDA graph.

During a capture the driver forbids allocating, freeing and waiting: in the capturing thread, and in all threads if the
capture is global, as ONNX Runtime's are. A thread in the relaxed mode is exempt.
"""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphkiln.runtime.backends.cuda.presence import driver_library

_THREAD_LOCAL, _RELAXED = 1, 2
_CAPTURING = threading.Lock()  # PyTorch and ONNX Runtime each allow one capture at a time in a process.
_put_off: deque[Callable[[], object]] = deque()


@contextmanager
def capture_mode(mode: int = _RELAXED) -> Iterator[None]:
    """Set this thread's capture mode until the block ends."""
    exchange, held = driver_library().cuThreadExchangeStreamCaptureMode, ctypes.byref(ctypes.c_int(mode))
    exchange(held)
    try:
        yield
    finally:
        exchange(held)


@contextmanager
def capturing() -> Iterator[None]:
    try:
        with _CAPTURING, capture_mode(_THREAD_LOCAL):
            yield
    finally:
        _catch_up()


def between_captures(free: Callable[[], object]) -> None:
    """Call `free` now, or when the current capture ends.

    This never blocks, since the garbage collector may call it in the middle of that capture.
    """
    _put_off.append(free)
    _catch_up()


def hold_for(owner: object, *things: object) -> Callable[[], object]:
    """Keep `things`, which free GPU memory when they die, from dying during a capture.

    They are let go between captures, once the owner has died or the returned function has been called.
    """
    return weakref.finalize(owner, between_captures, list(things).clear)


def _catch_up() -> None:
    while _put_off and _CAPTURING.acquire(blocking=False):
        try:
            with capture_mode():
                while _put_off:
                    _put_off.popleft()()
        finally:
            _CAPTURING.release()
