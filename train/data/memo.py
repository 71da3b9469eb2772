"""What is worked out from a data set once, and serves each fold of a cross-validation."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_KEPT = ContextVar[dict[tuple[int, str], tuple[Any, Any, Any]] | None]("kept", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


def once(owner: Any, name: str, make: Callable[[], T], given: Hashable = None) -> T:
    """`make()`. While `remembering`, the last result for that very `owner` and `name` serves, if `given` is equal."""
    if (kept := _KEPT.get()) is None:
        return make()
    entry = kept.get(key := (id(owner), name))
    if entry is None or entry[1] != given:
        kept[key] = entry = owner, given, make()  # Holding the owner keeps its id from being used again.
    found: T = entry[2]
    return found
