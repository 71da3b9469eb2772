"""The time of one call, for two models that take turns, so that a drift in the machine's speed falls on both."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.model import Model

_ITEMS, _LEAST_PASSES, _MOST_PASSES, _SECONDS = 32, 3, 25, 2.0


@dataclass(frozen=True)
class Latency:
    """The time of `predict` on one item, in milliseconds: the median over the items, and the time for each."""

    backend: str
    precision: str
    median_ms: float
    items_ms: tuple[float, ...] = field(repr=False)


def interleaved(models: Sequence[Model], items: Sequence[Sequence[Any]]) -> list[Latency]:
    """Time the models in turn. `items` has the same items for each model, as that model reads them.

    The first pass opens the buckets, and does not count.
    """
    chosen, passes = range(0, len(items[0]), -(-len(items[0]) // _ITEMS)), list[np.ndarray]()
    end = time.perf_counter() + _SECONDS
    with warnings.catch_warnings(action="ignore", category=GraphkilnWarning):
        while len(passes) <= _LEAST_PASSES or (len(passes) <= _MOST_PASSES and time.perf_counter() < end):
            passes.append(seconds := np.zeros((len(models), len(chosen))))
            for column, k in enumerate(chosen):
                for row in range(len(models))[:: 1 if (column + len(passes)) % 2 else -1]:
                    started = time.perf_counter()
                    models[row].predict([items[row][k]])
                    seconds[row, column] = time.perf_counter() - started
    each = zip(models, 1e3 * np.median(passes[1:], axis=0), strict=True)
    return [Latency(model.backend, model.precision, float(np.median(ms)), (*ms.tolist(),)) for model, ms in each]
