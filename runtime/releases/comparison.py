"""`compare`: may a new bundle replace an old one?"""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from graphkiln.runtime.errors import BackendUnavailable, GraphkilnError, InputError
from graphkiln.runtime.items.word import OneRound
from graphkiln.runtime.model import Model, attempts, load
from graphkiln.runtime.parity.criteria import DEFAULT_BUDGET
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.readers.text.records import ReadOptions, Record, attempt
from graphkiln.runtime.releases.changes import (
    Answered,
    Change,
    Metric,
    change_of,
    decisions,
    on_the_old_outputs,
    paired_metrics,
)
from graphkiln.runtime.releases.checks import Check, none_of, of_errors, of_flips, of_latency, of_moves
from graphkiln.runtime.releases.interface import are_of_a_kind, changed_outputs, lost_backends, lost_inputs
from graphkiln.runtime.releases.latency import Latency, interleaved
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.runtime.tasks.modules.codec import TensorCodec

_MOVED_MOST = 20
StrPath = str | os.PathLike[str]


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
    items: int = 0  # How many items both bundles answered.
    scored: int = 0  # How many of those have a label, and were held out from both.
    changes: tuple[Change, ...] = ()
    metrics: tuple[Metric, ...] = ()
    latencies: tuple[Latency, ...] = ()
    record: dict[str, str] = field(default_factory=dict)  # The date, the data and the bundles' hashes.
    sizes: tuple[float, ...] = field(default=(), repr=False)  # The size of each item's change.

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
    max_move: float | None = None,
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
    share `max_flips` of items with another decision, if an output moves by over `max_move` standard deviations, and
    past `max_slowdown` times the old latency.

    `data` needs PyTorch. It is a file, or a list of items, which has no labels.
    Without it the old bundle's golden cases are compared.
    Errors count only items that neither model was trained on, unless `split` is "all". The bundles' `checkpoints` know
    those items in any file. `options` and `report` are the command line's own.
    """
    require(max_flips is None or 0 <= max_flips <= 1, "--max-flips", max_flips, "a share from 0 to 1, such as 0.05")
    require(0 <= max_worse < math.inf, "--max-worse", max_worse, "a share, such as 0.02")
    require(max_slowdown is None or 0 < max_slowdown < math.inf, "--max-slowdown", max_slowdown, "a ratio, such as 1.2")
    require(max_move is None or 0 <= max_move < math.inf, "--max-move", max_move, "a number, such as 0.5")
    require(split in ("auto", "all"), "split", split, "auto or all")
    first, second = bundles = open_bundle(old), open_bundle(new)
    if not are_of_a_kind(first.codec, second.codec):
        raise InputError(f"{old} is {first.codec.name}, and {new} is {second.codec.name}; compare two of a kind")
    golden = [case for case in first.cases() if not isinstance(case.item, OneRound)]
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
        opened = partial(load, threads=threads, engine_dir=engine_dir)
        models, lost = [stack.enter_context(opened(old, backend, precision=precision))], [*lost_backends(*bundles)]
        try:
            own = precision if precision in second.manifest.precisions else None
            models.append(stack.enter_context(opened(new, backend, precision=own)))
        except BackendUnavailable as error:  # The rest can still be compared on another.
            lost.append(str(error))
            models.append(stack.enter_context(opened(new)))
        report("answering", 0, 1)
        pairs, refused = _answered_by_both(bundles, models, readings)
        refused = refused or _answered_by_both(bundles, models, [probes, probes])[1]
        report("timing", 0, 1)
        items = [[each.record.item for each in side] for side in zip(*pairs, strict=True)]
        latencies = interleaved(models, items) if pairs else []

    before = [a for a, _ in pairs]
    codec, after = on_the_old_outputs(first.codec, second.codec, [b for _, b in pairs])
    every = [
        change_of(first, codec, a, b, held_out=a.record.key in held_out) for a, b in zip(before, after, strict=True)
    ]
    moved = sorted((each for each in every if each.size), key=lambda each: -each.size)
    changes = [each for each in every if each.decisions] if decides else moved[:_MOVED_MOST]
    renamed = [*changed_outputs(first.codec, second.codec)]
    by_name = not renamed or hasattr(codec, "classes")
    scored = [k for k, each in enumerate(every) if each.held_out and each.scored and by_name]
    metrics = (
        paired_metrics(first.codec, codec, [before[k] for k in scored], [after[k] for k in scored]) if scored else []
    )
    checks = (
        none_of("inputs", [*lost_inputs(*bundles), *refused], "it takes what the old one took"),
        none_of("outputs", renamed, "it keeps the old one's, in their order"),
        none_of("backends", lost, "it keeps the old one's backends and precisions"),
        *([of_flips(changes, len(pairs), max_flips)] if decides and pairs else []),
        of_moves(moved, len(pairs), max_move),
        *of_errors(metrics, len(scored), max_worse),
        of_latency(latencies, max_slowdown),
    )
    status: Any = "failed" if any(check.status == "failed" for check in checks) else "passed"
    sizes = tuple(each.size for each in every)
    found = len(pairs), len(scored), tuple(changes), tuple(metrics), tuple(latencies), _record(bundles, data), sizes
    return Comparison(str(old), str(new), status, checks, *found)


def _answered_by_both(
    bundles: Sequence[Bundle], models: Sequence[Model], readings: Sequence[Sequence[Record]]
) -> tuple[list[tuple[Answered, Answered]], list[str]]:
    """The pairs of answers, and a message if the new bundle refuses an item that the old one answers."""
    old, new, records = bundles[0].codec, bundles[1].codec, readings[1]
    if isinstance(old, TensorCodec) and records is readings[0]:  # Only the old one has checked these tensors.
        named = ({leaf.name: x for leaf, x in zip(old.inputs, each.item.arrays, strict=True)} for each in records)
        records = [replace(each, item=attempt(new.load_item, own)) for each, own in zip(records, named, strict=True)]
    theirs = {record.key: (record, found) for record, found in attempts(models[1], records)}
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
    more = f", and {len(refused) - 1} more" * (len(refused) > 1)
    return pairs, [f"it refuses {first}{more}" for first in refused[:1]]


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
