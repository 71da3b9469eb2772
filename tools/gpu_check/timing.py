"""How long a call takes, and how many items a second it answers. A wrong answer is timed like any other."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.golden import Case

MOST_ITEMS = 10_000
_WORDS = 32


def timed_cases(bundle: Bundle) -> list[Case]:
    """The cases whose latency is timed: one graph of 18 nodes, or several words, since a decoder may stop early."""
    real = [case for case in bundle.cases() if not case.edge]
    return real[: 1 if isinstance(real[0].item, Graph) else _WORDS]


def latency(predict: Callable[[list[Any]], object], items: Sequence[Any], seconds: float) -> dict[str, float]:
    """One item a call. A first pass, as long as the timed one, wakes the GPU's clocks."""
    for _ in range(2):
        times, end = list[float](), time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            times += [_seconds(predict, [item]) for item in items]
    p50, p99 = (1e6 * np.percentile(times, [50, 99])).tolist()
    return {"p50_us": p50, "p99_us": p99, "calls": len(times)}


def throughput(predict: Callable[[list[Any]], object], items: Sequence[Any], seconds: float) -> dict[str, float]:
    """Many items a call: 10,000, unless that would take too long."""
    for count in (10, 100, 1000, MOST_ITEMS):
        batch = list(islice(cycle(items), count))
        _seconds(predict, batch)
        if (first := _seconds(predict, batch)) > seconds / 4:
            break
    times = [first, *(_seconds(predict, batch) for _ in range(int(seconds / first)))]
    return {"items_per_second": count / float(np.median(times)), "items_a_call": count}


def _seconds(predict: Callable[[list[Any]], object], items: list[Any]) -> float:
    started = time.perf_counter()
    try:  # noqa: SIM105  # `suppress` would add to the time.
        predict(items)
    except CheckFailed:  # NaN or infinity, which the parity check reports.
        pass
    return time.perf_counter() - started
