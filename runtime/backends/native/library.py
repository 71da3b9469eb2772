"""libgraphkiln, from runtime/library: the CPU kernels for each instruction set, and the reader of packed files."""

import ctypes
import os
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any

from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, InputError, WorkFailed
from graphkiln.runtime.extensions import why_missing
from graphkiln.runtime.items.graph import HOST

_ERRORS = {error.exit_status: error for error in (CheckFailed, InputError, BackendUnavailable, WorkFailed)}
# Functions that return a status. A failure raises an exception.
_CHECKED: dict[str, list[Any]] = {
    "gk_open": [c_char_p, c_void_p, c_void_p],
    "gk_describe": [c_void_p, c_void_p],
    "gk_internal_open_program": [c_char_p, c_char_p, c_int64, c_int, c_bool, c_void_p],
    "gk_internal_decode": [c_void_p, c_void_p, c_void_p, c_void_p, c_int64],
    "gk_internal_about": [c_char_p, c_void_p],
    "gk_internal_open_unchecked": [c_char_p, c_void_p, c_void_p],
    "gk_internal_answer": [c_void_p, c_char_p, c_int64, c_void_p, c_size_t],
    "gk_internal_verify": [c_void_p, c_void_p, c_size_t],
}
_OTHERS: dict[str, tuple[Any, list[Any]]] = {
    "gk_error": (c_char_p, []),
    "gk_close": (None, [c_void_p]),
    "gk_internal_kernels": (c_char_p, [c_size_t, c_void_p]),
    "gk_internal_has_matrix_unit": (c_bool, [c_char_p]),
    "gk_internal_close_program": (None, [c_void_p]),
    "gk_internal_counts": (None, [c_void_p, c_void_p]),
}


@cache
def library() -> ctypes.CDLL:
    spec = find_spec("graphkiln.runtime._library")
    if not (spec and spec.origin and HOST):
        missing = why_missing("tasks/graphs/_host" if spec else "_library")
        raise BackendUnavailable(f"it has no kernels, which need a wheel, g++ or clang; {missing}")
    try:
        found = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise BackendUnavailable(f"{error}; install graphkiln again on this machine") from None
    for name, (result, arguments) in ({k: (require_success, x) for k, x in _CHECKED.items()} | _OTHERS).items():
        getattr(found, name).restype, getattr(found, name).argtypes = result, arguments
    return found


def require_success(status: int) -> None:
    if status:
        raise _ERRORS.get(status, RuntimeError)(library().gk_error().decode(errors="replace"))


def close_with(owner: object, close: Any, handle: ctypes.c_void_p) -> None:
    """Close the handle when its owner dies, with two exceptions.

    At exit, a daemon thread may still be using the handle. In a forked child, closing would wait for ever for the
    parent's threads.
    """
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and close(handle)).atexit = False
