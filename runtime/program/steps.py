"""The steps by which an array is made from a network's weights. Each gives the same bits on every machine.

Code that changes a weight calls `derived`. While an export lasts each such step is noted, so that the bundle can say
where its arrays come from.

The steps are the keys of `STEPS`. "round" converts to another type, and "view" is a slice or a transpose.
runtime/store/origins.py describes how origins.json stores them.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

ARITHMETIC = "add", "subtract", "multiply", "divide", "sqrt"
STEPS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ARITHMETIC},
    "join": lambda *xs, axis: np.concatenate(xs, axis),
    "take": lambda x, positions, axis: x.take(positions, axis),
    "pad": lambda x, widths: np.pad(x, widths),
    "view": lambda x, start, shape, strides: np.ndarray(shape, x.dtype, np.ascontiguousarray(x), start, strides),
    "round": lambda x, to: x.astype(to, copy=False),
}


class Step(NamedTuple):
    name: str
    operands: tuple[np.ndarray, ...]
    settings: dict[str, Any]


def digest(array: np.ndarray) -> str:
    """A hash of the array's type and of its numbers in order. The shape does not count."""
    return f"{array.dtype.name}:{hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()[:32]}"


class Notes:
    """The steps taken during an export. Arrays are keyed by digest, so a copy or a reshape needs no step."""

    def __init__(self) -> None:
        self.first: dict[str, Step | None] = {}  # The first step that gave each array; None if the array came first.
        self.read: dict[str, set[str]] = defaultdict(set)  # For each array, the operands of all steps that gave it.
        self.given: set[str] = set()  # The arrays that come from PyTorch, or are numbers in our code.

    def add(self, result: np.ndarray, step: Step) -> None:
        operands = list(map(self._known, step.operands))
        self.first.setdefault(key := operands[0] if operands and result is step.operands[0] else digest(result), step)
        self.read[key].update(operands)

    def explains(self, array: np.ndarray) -> bool:
        """Whether steps lead to it from arrays that were given. An index or a mask needs no explaining."""
        if array.dtype.kind != "f" or np.isin(array, (0, 1)).all() or (key := digest(array)) in self.given:
            return True
        if explained := bool((step := self.first.get(key)) and all(map(self.explains, step.operands))):
            self.given.add(key)
        return explained

    def _known(self, array: np.ndarray) -> str:
        """Note an operand, and return its digest.

        A slice or a transpose is traced to the array whose memory it shares.
        """
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        key = digest(array)
        alike = array.size == whole.size and array.flags.c_contiguous
        if not alike and whole.flags.c_contiguous and whole.dtype == array.dtype and whole is not array:
            place = {"start": array.ctypes.data - whole.ctypes.data, "shape": array.shape, "strides": array.strides}
            self.read[key].add(self._known(whole))
            self.first.setdefault(key, Step("view", (whole,), place))
        self.first.setdefault(key, None)
        return key


NOTES = ContextVar[Notes | None]("notes", default=None)


def derived(step: str, *operands: np.ndarray, **settings: Any) -> np.ndarray:
    """Take one of the `STEPS`, and note it if an export is running."""
    with np.errstate(all="ignore"):
        result = np.asarray(STEPS[step](*operands, **settings))
    if notes := NOTES.get():
        notes.add(result, Step(step, operands, settings))
    return result


def computed(result: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """Note an array that was made by other means than the `STEPS`. Only its hash can be checked."""
    if notes := NOTES.get():
        notes.add(result, Step("", operands, {}))
    return result


def given(array: np.ndarray) -> np.ndarray:
    """Note an array that is made from no other."""
    if notes := NOTES.get():
        notes.given.add(digest(array))
    return array


@contextmanager
def noting() -> Iterator[Notes]:
    token = NOTES.set(notes := Notes())
    try:
        yield notes
    finally:
        NOTES.reset(token)
