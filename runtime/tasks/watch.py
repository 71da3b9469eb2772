"""Notices items that are valid but unlike a model's own, among the first that it serves."""

from collections.abc import Sequence
from typing import Any

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.text.records import attempt

SAMPLE = 512


class Watch:
    """It looks each time that the items have grown eightfold, and stops when it has something to say."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self.open = codec, codec.has_data_warnings
        self._items, self._due = list[Any](), 1

    def warnings(self, items: Sequence[Any]) -> list[str]:
        if not self.open:
            return []
        self._items += items[: SAMPLE - len(self._items)]
        if len(seen := self._items) < self._due:
            return []
        accepted = (attempt(self.codec.accept, item) for item in seen)
        found = self.codec.data_warnings([item for item in accepted if not isinstance(item, InputError)])
        self._due = min(8 * len(seen), SAMPLE)
        if found or len(seen) >= SAMPLE:
            self.open, self._items = False, []
        return found
