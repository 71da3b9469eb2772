"""Which items a model has learnt from, so that no score counts them.

A checkpoint holds their digests. A bundle holds only a sketch, which shows that many items overlap with them, and
next to nothing of any one: it has four bits an item, each item sets one, and then each bit is flipped with a
probability of a quarter. That is randomised response, so one item changes the odds of any sketch by 3 at most.
"""

import hashlib
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.readers.text.records import Record
from graphkiln.train.data.digests import DIGEST, digests

_BITS_AN_ITEM, _FLIPPED, _FALSE_ALARMS = 4, 0.25, 1e-3
FEWEST_TO_NOTICE = 30  # Training items, which a sketch then shows nine times in ten.


@dataclass(frozen=True)
class Seen:
    """Each text is an array in Base64."""

    learnt: str = ""  # The digests of the training and validation items.
    tested: str = ""  # Those of test items that have a twin among them, each with its label.
    sketches: tuple[str, ...] = ()

    def with_items(self, learnt: Sequence[Any], tested: Sequence[Record] = ()) -> "Seen":
        known = np.union1d(_array(self.learnt), digests(learnt))
        own = digests(record.item for record in tested)
        twins = np.flatnonzero(np.isin(own, known)).tolist()
        return Seen(_text(known), _text(_labelled(own[twins], [tested[k] for k in twins])), self.sketches)

    def sketched(self) -> "Seen":
        if not len(known := _array(self.learnt)):
            return Seen(sketches=self.sketches)
        bits = np.zeros(8 * (8 + _BITS_AN_ITEM * len(known) // 8), bool)
        bits[known % np.uint64(len(bits))] = True
        # Only one who has all the items can draw the same flips; and another export draws no new ones to average.
        secret = hashlib.shake_256(b"flips" + known.tobytes()).digest(len(bits))
        bits ^= np.frombuffer(secret, np.uint8) < 256 * _FLIPPED
        return Seen(sketches=(*self.sketches, _text(np.packbits(bits))))

    def unseen(self, records: Sequence[Record]) -> list[int]:
        """The positions of those whose digest is not here. A test item stays one, though it has a twin."""
        if not self.learnt:
            return list(range(len(records)))
        own = digests(record.item for record in records)
        kept, tickets = ~np.isin(own, _array(self.learnt)), Counter(_array(self.tested).tolist())
        twins = np.flatnonzero(~kept & bool(tickets)).tolist()
        for k, ticket in zip(twins, _labelled(own[twins], [records[k] for k in twins]).tolist(), strict=True):
            kept[k] = tickets[ticket] > 0
            tickets[ticket] -= 1
        return np.flatnonzero(kept).tolist()

    def may_overlap(self, records: Sequence[Record]) -> bool:
        """Whether more of them meet a set bit of a sketch than chance allows."""
        if not self.sketches:
            return False
        from scipy.special import bdtrc

        own = np.unique(digests(record.item for record in records))
        each = (np.unpackbits(_array(sketch, np.uint8)) for sketch in self.sketches)
        chances = (bdtrc(int(bits[own % np.uint64(len(bits))].sum()) - 1, len(own), bits.mean()) for bits in each)
        return bool(min(chances) < _FALSE_ALARMS)


def _labelled(own: np.ndarray, records: Sequence[Record]) -> np.ndarray:
    return digests((digest, repr(np.asarray(r.target).tolist())) for digest, r in zip(own, records, strict=True))


def _text(array: np.ndarray) -> str:
    return b64encode(array.tobytes()).decode()


def _array(text: str, dtype: Any = DIGEST) -> np.ndarray:
    return np.frombuffer(b64decode(text), dtype)
