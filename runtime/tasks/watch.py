"""Notices items that are valid but unlike a model's own, among the first that it serves."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.records import attempt
from graphkiln.runtime.tasks.encoder import Encoder

SAMPLE = 512


class Watched(Encoder):
    """A codec that knows what its model was trained on."""

    @property
    def is_watched(self) -> bool:
        return True

    @abstractmethod
    def data_warnings(self, items: Sequence[Any]) -> list[str]:
        """Warnings about accepted items."""


class Watch:
    """Checks the first items that a model serves, each time their number has grown eightfold. It warns only once."""

    def __init__(self, codec: Encoder) -> None:
        self._codec = codec if isinstance(codec, Watched) and codec.is_watched else None
        self._items, self._due = list[Any](), 1

    @property
    def open(self) -> bool:
        return self._codec is not None

    def warnings(self, items: Sequence[Any]) -> list[str]:
        if (codec := self._codec) is None:
            return []
        self._items += items[: SAMPLE - len(self._items)]
        if len(seen := self._items) < self._due:
            return []
        accepted = (attempt(codec.accept, item) for item in seen)
        found = codec.data_warnings([item for item in accepted if not isinstance(item, InputError)])
        self._due = min(8 * len(seen), SAMPLE)
        if found or len(seen) >= SAMPLE:
            self._codec, self._items = None, []
        return found
