"""Which bucket each item goes to, and with which batch mates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.runtime.bundle import Bucket
from graphkiln.runtime.codec import Codec
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tensors import Dims, Tensors, cover, dims_of


@dataclass(slots=True)
class Encoded:
    """An item in each form that may serve it, and the cheapest bucket that holds it alone."""

    item: Any
    tensors: dict[str, Tensors]
    dims: dict[str, Dims]
    bucket: Bucket


class Router:
    """Chooses by cost. `call_cost` is the backend's fixed cost of one run, in the buckets' unit."""

    def __init__(self, codec: Codec, buckets: Sequence[Bucket], call_cost: float) -> None:
        self.codec, self.call_cost = codec, call_cost
        ordered = sorted(buckets, key=lambda bucket: bucket.cost)
        self.singles = {form: [b for b in ordered if b.form == form and b.batch == 1] for form in codec.forms}
        self.batched = [bucket for bucket in ordered if bucket.batch > 1]

    def encode(self, item: Any) -> Encoded:
        item = self.codec.accept(item)
        (base, layout), *others = self.codec.forms.items()
        tensors = {base: self.codec.encode(item)}
        dims = {base: dims_of(layout, tensors[base])}
        best = _cheapest(self.singles[base], dims[base])
        if best is None:
            raise self._too_large(dims[base], self.singles[base])
        for form, layout in others:
            # Converting takes time, so first see whether the sizes known so far leave room for a gain.
            hope = _cheapest(self.singles[form], dims[base])
            if hope is not None and hope.cost < best.cost:
                tensors[form] = self.codec.convert(tensors[base], form)
                dims[form] = dims_of(layout, tensors[form])
                bucket = _cheapest(self.singles[form], dims[form])
                if bucket is not None and bucket.cost < best.cost:
                    best = bucket
        return Encoded(item, tensors, dims, best)

    def runs(self, items: Sequence[Encoded]) -> Iterator[tuple[Bucket, list[int]]]:
        """Each run's bucket and the positions of its items. A batch is used only where it is cheaper."""
        groups: dict[Bucket | None, list[int]] = defaultdict(list)
        for position, item in enumerate(items):
            groups[self._batch_for(item) if len(items) > 1 else None].append(position)
        for bucket, positions in groups.items():
            size = bucket.batch if bucket else 1
            for start in range(0, len(positions), size):
                mates = positions[start : start + size]
                apart = sum(self.call_cost + items[k].bucket.cost for k in mates)
                if bucket and self.call_cost + bucket.batch * bucket.cost < apart:
                    yield bucket, mates
                else:
                    yield from ((items[k].bucket, [k]) for k in mates)

    def _batch_for(self, item: Encoded) -> Bucket | None:
        for bucket in self.batched:
            if bucket.cost >= self.call_cost + item.bucket.cost:
                break
            if bucket.form in item.dims and bucket.holds(item.dims[bucket.form]):
                return bucket
        return None

    @staticmethod
    def _too_large(dims: Dims, buckets: list[Bucket]) -> InputError:
        largest = cover([bucket.dims for bucket in buckets])
        axis = next(axis for axis in sorted(dims, key=lambda a: a[-1].isdigit()) if dims[axis] > largest[axis])
        return InputError(
            f"the item has {dims[axis]} {axis}, and the bundle holds at most {largest[axis]}; "
            "export it again with a larger --max-nodes"
        )


def _cheapest(buckets: list[Bucket], dims: Dims) -> Bucket | None:
    return next((bucket for bucket in buckets if bucket.holds(dims)), None)
