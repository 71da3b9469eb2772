"""Holds each finding of a comparison to its limit, and puts it in words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln.runtime.releases.changes import Change, Metric
from graphkiln.runtime.releases.latency import Latency


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "no limit", "not checked"]
    message: str


def none_of(name: str, faults: Sequence[str], otherwise: str) -> Check:
    return Check(name, "failed", "; ".join(faults)) if faults else Check(name, "passed", otherwise)


def of_flips(changes: Sequence[Change], items: int, most: float | None) -> Check:
    effects = [each.effect for each in changes]
    message = f"{len(changes)} of {items} items ({len(changes) / items:.1%}) get another decision"
    message += f": {effects.count('worse')} a worse one, and {effects.count('better')} a better one" * any(effects)
    if most is None:
        return Check("decisions", "no limit", f"{message}; --max-flips sets a limit")
    return Check(
        "decisions", "passed" if len(changes) / items <= most else "failed", f"{message}; the limit is {most:.1%}"
    )


def of_moves(moved: Sequence[Change], items: int, most: float | None) -> Check:
    if not items:
        return Check("moves", "not checked", "there is no item that both answer")
    size = moved[0].size if moved else 0
    message = f"an output moves by up to {size:.2g} standard deviations" if size < math.inf else "the shapes differ"
    if most is None:
        return Check("moves", "no limit", f"{message}; --max-move sets a limit")
    return Check("moves", "passed" if size <= most else "failed", f"{message}; the limit is {most:g}")


def of_errors(metrics: Sequence[Metric], items: int, most: float) -> Iterator[Check]:
    if not metrics:
        yield Check("errors", "not checked", "that needs a file with labels as --data, and the same outputs")
    for each in metrics:
        worse = each.low > most * abs(each.old)
        message = f"{each.old:.4g} became {each.new:.4g} on {items} items"
        if math.isfinite(each.low) and each.low < each.high:
            message += f"; the change is between {each.low:+.2g} and {each.high:+.2g}"
        if each.new - each.old > most * abs(each.old):
            message += f", so it has grown by over {100 * most:g}%" if worse else ", so that may be chance"
        yield Check(each.name, "failed" if worse else "passed" if math.isfinite(each.low) else "not checked", message)


def of_latency(latencies: Sequence[Latency], most: float | None) -> Check:
    if not latencies:
        return Check("latency", "not checked", "there is no item that both answer")
    old, new = (f"{each.median_ms:.3g} ms on {each.backend} in {each.precision}" for each in latencies)
    ratio = float(np.median(np.divide(latencies[1].items_ms, latencies[0].items_ms)))
    message = f"{old} became {new}, which is {ratio:.2f} times as long"
    if most is None:
        return Check("latency", "no limit", f"{message}; --max-slowdown sets a limit")
    return Check("latency", "passed" if ratio <= most else "failed", f"{message}; the limit is {most:g}")
