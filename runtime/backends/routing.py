"""Chooses each item's bucket, and which items share a batch.

An item goes to the quickest bucket that holds it. Items share a batch only if that is quicker than running them apart.
The times are estimated from the buckets' costs, until `build` has measured them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.encoder import Encoder
from graphkiln.runtime.tasks.tensors import Dims, Tensors, dims_of


class Forms(dict[str, tuple[Tensors, Dims]]):
    """An encoded item in each form, such as dense or colour. A form is made only when a bucket could use it."""

    def __init__(self, codec: Encoder, tensors: Tensors) -> None:
        self.codec, self.first = codec, next(iter(codec.forms))
        self[self.first] = tensors, dims_of(codec.forms[self.first], tensors)

    def __missing__(self, form: str) -> tuple[Tensors, Dims]:
        tensors = self.codec.convert(self[self.first][0], form)
        return self.setdefault(form, (tensors, dims_of(self.codec.forms[form], tensors)))

    def fits(self, bucket: Bucket) -> bool:
        return bucket.holds(self[self.first][1]) and bucket.holds(self[bucket.form][1])


class Router:
    """Chooses by each bucket's time for one run. `singles` and `batched` are sorted by the time for one item."""

    def __init__(self, seconds: Mapping[Bucket, float]) -> None:
        self.seconds = seconds
        ordered = sorted(seconds, key=lambda bucket: seconds[bucket] / bucket.batch)
        self.singles, self.batched = [b for b in ordered if b.batch == 1], [b for b in ordered if b.batch > 1]

    def choose(self, item: Forms, *, alone: bool) -> tuple[Bucket, Bucket | None]:
        """The quickest bucket for the item alone, and the quickest batched bucket if any beats that."""
        single = next(bucket for bucket in self.singles if item.fits(bucket))
        quicker = (b for b in self.batched if not alone and self.seconds[b] / b.batch < self.seconds[single])
        return single, next((bucket for bucket in quicker if item.fits(bucket)), None)

    def runs(self, choices: Sequence[tuple[Bucket, Bucket | None]]) -> Iterator[tuple[Bucket, list[int]]]:
        """Each run's bucket and the positions of its items. A batch is used only where it is quicker."""
        groups: dict[Bucket | None, list[int]] = defaultdict(list)
        for position, (single, batched) in enumerate(choices):
            gains = batched and self.seconds[batched] / batched.batch < self.seconds[single]
            groups[batched if gains else None].append(position)
        for bucket, positions in groups.items():
            size = bucket.batch if bucket else 1
            for start in range(0, len(positions), size):
                mates = positions[start : start + size]
                if bucket and self.seconds[bucket] < sum(self.seconds[choices[k][0]] for k in mates):
                    yield bucket, mates
                else:
                    yield from ((choices[k][0], [k]) for k in mates)
