"""A cache for work on a data set, so that the folds of a cross-validation do that work only once."""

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
    """Call `make()`. Inside `remembering`, reuse the last result for this `owner` and `name` if `given` is equal."""
    if (kept := _KEPT.get()) is None:
        return make()
    entry = kept.get(key := (id(owner), name))
    if entry is None or entry[1] != given:
        kept[key] = entry = owner, given, make()  # Holding the owner keeps its id from being used again.
    found: T = entry[2]
    return found
