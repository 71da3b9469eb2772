"""Which items a model has learnt from, so that no score counts them.

A checkpoint holds a hash of each item, called its digest. A bundle holds only a sketch. The sketch reveals whether a
data set has many of the training items, but says next to nothing about any single one.

A sketch has four bits for each item, and each item sets one bit. Then each bit is flipped with a probability of a
quarter. This is randomised response: one item changes the odds of any sketch by a factor of 3 at most.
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
FEWEST_TO_NOTICE = 30  # A sketch notices this many training items in a data set nine times in ten.


@dataclass(frozen=True)
class Seen:
    """The record of the items that a model has learnt from. Each string is an array in Base64."""

    learnt: str = ""  # The digests of the training and validation items.
    tested: str = ""  # A hash of digest and label, for each test item whose digest is in `learnt` too.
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
        # The flips are seeded by all the items, so only someone who has them all can undo the flips.
        # A second export repeats the same flips, so averaging several bundles reveals nothing more.
        secret = hashlib.shake_256(b"flips" + known.tobytes()).digest(len(bits))
        bits ^= np.frombuffer(secret, np.uint8) < 256 * _FLIPPED
        return Seen(sketches=(*self.sketches, _text(np.packbits(bits))))

    def unseen(self, records: Sequence[Record]) -> list[int]:
        """The positions of the records that were not learnt. A test item is kept even if a training item equals it."""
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
        """Whether more of the records land on set bits of a sketch than chance would explain."""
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
