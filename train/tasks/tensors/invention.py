"""Invents items like a module's examples, from a few rounded statistics that say nothing of any one example."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.tasks.modules.codec import Arguments
from graphkiln.runtime.tasks.modules.leaves import LARGEST_WHOLE, Leaf
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.tasks.tensors.network import TensorModule, tensors_of

_ENOUGH_ROWS = 32  # With fewer rows, all channels share their statistics.
_DRAWS = 20
_RARE = 0.05  # The least chance of each value of a flag, so that both values occur.


@dataclass(frozen=True, eq=False)
class _Numbers:
    """Statistics of rows of numbers. Each channel has a mean and a deviation."""

    mean: np.ndarray
    deviation: np.ndarray
    low: float
    high: float
    whole: bool
    infinite: float  # The infinity that occurs among the numbers, or 0 if none does.

    @classmethod
    def like(cls, rows: np.ndarray, everywhere: np.ndarray) -> "_Numbers":
        finite, values = (
            np.isfinite(rows),
            everywhere[np.isfinite(everywhere)] if np.isfinite(everywhere).any() else np.zeros(1),
        )
        own = np.where(finite, rows, values.mean())
        pooled = None if len(rows) < _ENOUGH_ROWS else 0
        mean, deviation = (_rounded(x) for x in (own.mean(pooled), own.std(pooled)))
        low, high, whole = values.min(), values.max(), not (values % 1).any()
        if not whole:  # Keep only the numbers' sign, and whether they all lie between 0 and 1.
            low, high = 0 if low >= 0 else -np.inf, 0 if high <= 0 else 1 if high <= 1 and low >= 0 else np.inf
            deviation = np.where(deviation > 0, deviation, 0.1 * np.abs(values).mean())
        return cls(mean, deviation, low, high, whole, 0 if finite.all() else rows[~finite][0])

    def drawn(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if self.whole and self.high - self.low == 1:
            x = self.low + (rng.random(shape) < np.clip(self.mean - self.low, _RARE, 1 - _RARE))
        elif self.whole:
            x = rng.normal(self.mean, np.maximum(self.deviation, 0.3), shape).round()
        else:  # Folded back, since many numbers right at a limit would be unlike any data.
            x = rng.normal(self.mean, self.deviation, shape)
            x = _rounded(np.abs(x) if self.low == 0 else -np.abs(x) if self.high == 0 else x, 3)
        x = np.clip(x, self.low, self.high)
        return np.where(rng.random(shape) < 0.2, self.infinite, x) if self.infinite else x


class Inventor:
    """Invents values for one input. A matrix on pairs keeps its symmetry, and its diagonal is drawn separately."""

    def __init__(self, leaf: Leaf, arrays: Sequence[np.ndarray], sizes: Sequence[Dims]) -> None:
        values = [leaf.as_rows(x, own).astype(float) for x, own in zip(arrays, sizes, strict=True)]
        named, rows = leaf.spec.type.axes, np.concatenate([x.reshape(-1, x.shape[-1]) for x in values])
        each = list(zip(values, sizes, strict=True))
        self.leaf, self.size = leaf, next((a for a in sizes[0] if all((x == own[a]).all() for x, own in each)), None)
        self.numbers, self.diagonal, self.symmetric = _Numbers.like(rows, rows), None, False
        if len(named) == 2 and named[0] == named[1] and max(map(len, values)) > 1:
            self.symmetric = all(np.array_equal(x, x.swapaxes(0, 1)) for x in values)
            self.diagonal, self.numbers = (
                _Numbers.like(np.concatenate([x[np.eye(len(x)) == on] for x in values]), rows) for on in (1, 0)
            )

    def __call__(self, sizes: Dims, rng: np.random.Generator) -> np.ndarray:
        leaf, shape = self.leaf, self.leaf.spec.shape(sizes)
        x = np.full(shape, sizes[self.size]) if self.size else self.numbers.drawn(shape, rng)
        if self.diagonal:
            x[np.eye(len(x), dtype=bool)] = self.diagonal.drawn(shape[1:], rng)
        if leaf.bounds and not self.size:
            ends = np.array([bound.at(sizes) for bound in leaf.bounds])
            first = max(leaf.least, min(0, int(self.numbers.low)))
            anywhere = (ends <= LARGEST_WHOLE) & (self.diagonal is None)  # So that each row of a table is looked up.
            x = np.where(anywhere, rng.integers(first, np.maximum(first + 1, ends), shape), np.minimum(x, ends - 1))
        if self.symmetric:
            x = np.where(np.tri(len(x), dtype=bool)[..., None], x, x.swapaxes(0, 1))
        return np.array(leaf.from_rows(x, sizes), leaf.dtype, order="C")


def drawing(network: TensorModule, items: Sequence[Arguments]) -> Callable[[Dims, np.random.Generator], Arguments]:
    """A function that invents an item. It tries again if the module's answer is not finite, as after dividing by 0."""
    known = [item.sizes for item in items]
    inventors = [
        Inventor(leaf, [item.arrays[k] for item in items], known) for k, leaf in enumerate(network.codec.inputs)
    ]

    def draw(sizes: Dims, rng: np.random.Generator) -> Arguments:
        for _ in range(_DRAWS):
            item = Arguments([invent(sizes, rng) for invent in inventors], dict(sizes))
            with suppress(Exception), network.borrowed():  # Whoever runs it next reports that.
                if all(x.isfinite().all() for x in network.results(tensors_of(item), sizes)):
                    break
        return item

    return draw


def _rounded(x: np.ndarray, digits: int = 2) -> np.ndarray:
    unit = 10.0 ** (np.floor(np.log10(np.abs(x).clip(min=1e-30))) + 1 - digits)
    return np.asarray(np.round(x / unit) * unit)
