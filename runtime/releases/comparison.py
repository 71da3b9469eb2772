"""`compare`: may a new bundle replace an old one?"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.errors import BackendUnavailable, GraphkilnError, InputError
from graphkiln.runtime.model import Model, attempts, load
from graphkiln.runtime.parity.criteria import DEFAULT_BUDGET
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.releases.changes import (
    Answered,
    Change,
    Metric,
    can_be_scored,
    change_of,
    decisions,
    paired_metrics,
)
from graphkiln.runtime.releases.interface import changed_outputs, lost_backends, lost_inputs
from graphkiln.runtime.releases.latency import Latency, interleaved
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.bundle import Bundle, open_bundle

_MOVED_MOST = 20
StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "no limit", "not checked"]
    message: str


@dataclass(frozen=True)
class Comparison:
    """What `compare` found: `passed`, and all `failures` as text. `checks` have a `name`, `status` and `message`.

    `changes` has each item whose decision changed: its `id`, the `old` and the `new` decision, and the `effect` by its
    label. For a model that decides nothing, it has the 20 items that moved most.
    `metrics` has each of the task's errors: its `name`, the `old` and the `new` value, and the interval of the change,
    from `low` to `high`. `latencies` has the old and the new bundle's `backend`, `precision` and `median_ms`.
    """

    old: str
    new: str
    status: Literal["passed", "failed"]
    checks: tuple[Check, ...]
    items: int = 0  # That both have answered.
    scored: int = 0  # Of those: with a label, and held out.
    changes: tuple[Change, ...] = ()
    metrics: tuple[Metric, ...] = ()
    latencies: tuple[Latency, ...] = ()
    record: dict[str, str] = field(default_factory=dict)  # The date, the data and the bundles' hashes.
    sizes: tuple[float, ...] = field(default=(), repr=False)  # Of each item's change.

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def failures(self) -> tuple[str, ...]:
        return tuple(f"{check.name}: {check.message}" for check in self.checks if check.status == "failed")


def compare(
    old: StrPath,
    new: StrPath,
    data: StrPath | Sequence[object] | None = None,
    *,
    max_flips: float | None = None,
    max_worse: float = DEFAULT_BUDGET,
    max_slowdown: float | None = None,
    checkpoints: Sequence[StrPath] = (),
    split: str = "auto",
    backend: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
    engine_dir: StrPath | None = None,
    options: ReadOptions | None = None,
    report: Report = silent,
) -> Comparison:
    """Whether the bundle `new` may replace `old`.

    It fails if the new one refuses what the old one took, or renames or reorders its outputs. It fails if an error on
    labelled items has grown by more than the share `max_worse`, beyond chance. If they are given, it fails past the
    share `max_flips` of items with another decision, and past `max_slowdown` times the old latency.

    `data` is a file or a list of items, and needs PyTorch. Without it the old bundle's golden cases are compared.
    Errors count only items that neither model was trained on, unless `split` is "all". The bundles' `checkpoints` know
    those items in any file. `options` and `report` are the command line's own.
    """
    require(max_flips is None or 0 <= max_flips <= 1, "--max-flips", max_flips, "a share from 0 to 1, such as 0.05")
    require(0 <= max_worse < math.inf, "--max-worse", max_worse, "a share, such as 0.02")
    require(max_slowdown is None or 0 < max_slowdown < math.inf, "--max-slowdown", max_slowdown, "a ratio, such as 1.2")
    require(split in ("auto", "all"), "split", split, "auto or all")
    first, second = bundles = open_bundle(old), open_bundle(new)
    if first.codec.name != second.codec.name:
        raise InputError(f"{old} is {first.codec.name}, and {new} is {second.codec.name}; compare two of a kind")
    golden = first.cases()
    decides = decisions(first.codec, golden[0].expected).size > 0
    require(decides or max_flips is None, "--max-flips", max_flips, "left out, since this model makes no decisions")
    probes = [Record(case.item, None, case.name, f"the golden case {case.name!r}") for case in golden]
    report("reading the items", 0, 1)
    if data is None:
        require(not checkpoints, "--checkpoint", list(map(str, checkpoints)), "left out without --data")
        typical = [probe for probe, case in zip(probes, golden, strict=True) if not case.edge]
        readings, held_out = [typical, typical], set[object]()
    else:
        given = Path(data) if isinstance(data, str | os.PathLike) else list(data)
        read = import_module("graphkiln.train.held_out").read_for_both  # By name, since the rest needs no PyTorch.
        readings, held_out = read(bundles, given, options or ReadOptions(), list(map(Path, checkpoints)), split)

    with ExitStack() as stack:
        settings: dict[str, Any] = {"threads": threads, "engine_dir": engine_dir}
        lost, models = (
            list(lost_backends(*bundles)),
            [stack.enter_context(load(old, backend, precision=precision, **settings))],
        )
        try:
            own = precision if precision in second.manifest.precisions else None
            models.append(stack.enter_context(load(new, backend, precision=own, **settings)))
        except BackendUnavailable as error:
            lost.append(str(error))
            models.append(stack.enter_context(load(new, **settings)))
        report("answering", 0, 1)
        pairs, refused = _answered_by_both(models, readings)
        refused = refused or _answered_by_both(models, [probes, probes])[1]
        report("timing", 0, 1)
        items = [[each.record.item for each in side] for side in zip(*pairs, strict=True)]
        latencies = interleaved(models, items) if pairs else []

    every = [change_of(*bundles, a, b, held_out=a.record.key in held_out) for a, b in pairs]
    moved = sorted((each for each in every if each.size), key=lambda each: -each.size)
    changes = [each for each in every if each.decisions] if decides else moved[:_MOVED_MOST]
    scored = [
        (a, b)
        for a, b in pairs
        if a.record.key in held_out and can_be_scored(first.codec, a) and can_be_scored(second.codec, b)
    ]
    metrics = paired_metrics(first.codec, second.codec, *zip(*scored, strict=True)) if scored else []
    more = f", and {len(refused) - 1} more" * (len(refused) > 1)
    checks = (
        _none_of(
            "inputs",
            [*lost_inputs(*bundles), *(f"it refuses {x}{more}" for x in refused[:1])],
            "it takes what the old one took",
        ),
        _none_of("outputs", list(changed_outputs(first.codec, second.codec)), "it keeps the old one's, in their order"),
        _none_of("backends", lost, "it keeps the old one's backends and precisions"),
        _flips(changes, len(pairs), max_flips) if decides and pairs else _moves(moved, len(pairs)),
        *_errors(metrics, len(scored), max_worse),
        _speed(latencies, max_slowdown),
    )
    status: Any = "failed" if any(check.status == "failed" for check in checks) else "passed"
    sizes = tuple(each.size for each in every)
    found = len(pairs), len(scored), tuple(changes), tuple(metrics), tuple(latencies), _record(bundles, data), sizes
    return Comparison(str(old), str(new), status, checks, *found)


def _answered_by_both(
    models: Sequence[Model], readings: Sequence[Sequence[Record]]
) -> tuple[list[tuple[Answered, Answered]], list[str]]:
    """And why the new one refuses any item that the old one answers."""
    theirs = {record.key: (record, found) for record, found in attempts(models[1], readings[1])}
    pairs, refused, cause = [], [], None
    for record, outputs in attempts(models[0], readings[0]):
        other, found = theirs.get(record.key, (record, InputError("it cannot be read")))
        if isinstance(outputs, GraphkilnError):
            cause = cause or record.explain(outputs)
        elif isinstance(found, GraphkilnError):
            refused.append(f"{record.place} ({found})")
        else:
            pairs.append((Answered(record, outputs), Answered(other, found)))
    if not pairs and not refused:
        raise InputError(f"the old bundle answers none of the items. The first is {cause}")
    return pairs, refused


def _none_of(name: str, faults: Sequence[str], otherwise: str) -> Check:
    return Check(name, "failed", "; ".join(faults)) if faults else Check(name, "passed", otherwise)


def _flips(changes: Sequence[Change], items: int, most: float | None) -> Check:
    effects = [each.effect for each in changes]
    message = f"{len(changes)} of {items} items ({len(changes) / items:.1%}) get another decision"
    message += f": {effects.count('worse')} a worse one, and {effects.count('better')} a better one" * any(effects)
    if most is None:
        return Check("decisions", "no limit", f"{message}; --max-flips sets a limit")
    return Check(
        "decisions", "passed" if len(changes) / items <= most else "failed", f"{message}; the limit is {most:.1%}"
    )


def _moves(moved: Sequence[Change], items: int) -> Check:
    message = f"on {items} items, the outputs move by up to {moved[0].size if moved else 0:.2g} standard deviations"
    return Check(
        "answers",
        "no limit" if items else "not checked",
        message if items else "the new bundle answers none of the items",
    )


def _errors(metrics: Sequence[Metric], items: int, most: float) -> Iterator[Check]:
    if not metrics:
        yield Check("errors", "not checked", "that needs --data with labels, for items that neither was trained on")
    for each in metrics:
        worse = each.low > most * abs(each.old)
        message = f"{each.old:.4g} became {each.new:.4g} on {items} items"
        if math.isfinite(each.low):
            message += f"; the change is between {each.low:+.2g} and {each.high:+.2g}"
        if each.new - each.old > most * abs(each.old):
            message += f", so it has grown by over {100 * most:g}%" if worse else ", so that may be chance"
        yield Check(each.name, "failed" if worse else "passed" if math.isfinite(each.low) else "not checked", message)


def _speed(latencies: Sequence[Latency], most: float | None) -> Check:
    if not latencies:
        return Check("latency", "not checked", "there is no item that both answer")
    old, new = (f"{each.median_ms:.3g} ms on {each.backend} in {each.precision}" for each in latencies)
    ratio = float(np.median(np.divide(latencies[1].items_ms, latencies[0].items_ms)))
    message = f"{old} became {new}, which is {ratio:.2f} times as long"
    if most is None:
        return Check("latency", "no limit", f"{message}; --max-slowdown sets a limit")
    return Check("latency", "passed" if ratio <= most else "failed", f"{message}; the limit is {most:g}")


def _record(bundles: Sequence[Bundle], data: object) -> dict[str, str]:
    items = (
        "the old bundle's golden cases"
        if data is None
        else str(data)
        if isinstance(data, str | os.PathLike)
        else "a list"
    )
    hashes = {
        f"{side}_sha256": bundle.hashes["bundle_sha256"] for side, bundle in zip(("old", "new"), bundles, strict=True)
    }
    return {"date": datetime.now(UTC).isoformat(timespec="seconds"), "data": items, **hashes}
