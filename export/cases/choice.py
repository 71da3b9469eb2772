"""Chooses the cases on which a bundle is checked, and gets their answers from the original PyTorch network.

An export in fp32 checks a seeded sample of up to 128 real items, and up to 32 invented ones. A costly network gets
fewer. A lower precision is checked on up to 1,024 real items. Edge cases join them: each task's extreme items
(`Task.edge_cases`), and the real items nearest to each bucket's limits.

The cases that the bundle stores are its golden cases. If the data is private, only invented ones are stored.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from graphkiln.export.cases.steadiness import steady
from graphkiln.runtime.errors import CheckFailed, GraphkilnWarning, InputError
from graphkiln.runtime.parity.comparison import FAR_LARGER, measure_spread, reach_of
from graphkiln.runtime.progress import Report
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.store.golden import INVENTED, Case
from graphkiln.runtime.tasks.codec import Codec, names_in_answer
from graphkiln.runtime.tasks.tensors import Dims, dims_of
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.own_module import OwnModule, TooSmall
from graphkiln.train.original import Original
from graphkiln.train.task import Task

REAL_CASES, _WORK = 128, 5e10
CASES_FOR_A_BUDGET = 1024  # An error rate needs more items than a tolerance does.
_INVENTED_CASES, _FEWEST_INVENTED, _INVENTED_SIZES = 32, 8, 16


def cases_for_a_tolerance(task: Task, sizes: dict[str, list[Dims]]) -> int:
    """How many real items to check in fp32. A costlier network gets fewer."""
    form, own = next(iter(sizes.items()))
    return int(np.clip(_WORK / (1 + np.mean([task.cost(form, dims) for dims in own])), _INVENTED_CASES, REAL_CASES))


def choose_cases(
    checkpoint: Checkpoint,
    records: Sequence[Record],
    sizes: dict[str, list[Dims]],
    buckets: Sequence[Bucket],
    count: int,
    report: Report,
    *,
    private: bool,
) -> tuple[list[Case], list[Case]]:
    """Return the cases that are only checked, and those that are stored. Unless `private`, all are stored."""
    task, real = checkpoint.task, sample(records, count)
    if not private:
        spares = _invented(task, sizes, task.fewest_for_a_spread - len(real))
        edges = _corners(task, records, buckets) + spares + _at_the_limits(records, sizes, buckets)
        cases = make_cases(checkpoint, real, edges, report)
        return [], steady(checkpoint, cases, spread_on(task, cases, cases))
    largest = max((b for b in buckets if (b.form, b.batch) == (buckets[0].form, 1)), key=lambda bucket: bucket.cost)
    edges = [edge for edge in _corners(task, records, [largest]) if not _is_drawn(edge)]
    own = make_cases(checkpoint, real, edges + sample(_at_the_limits(records, sizes, buckets), count // 4), report)
    wanted = min(_INVENTED_CASES, count // 2)
    if task.invented_numbers < np.inf:
        numbers = [case.expected.size + sum(x.size for x in task.codec.encode(case.item).values()) for case in own[:16]]
        wanted = int(np.clip(task.invented_numbers / np.mean(numbers), _FEWEST_INVENTED, wanted))
    drawn, edges = records_for(task, sizes, buckets, wanted)
    made = [replace(case, invented=True) for case in make_cases(checkpoint, drawn, edges, report)]
    spread = spread_on(task, own, made)
    reach = float(f"{max(FAR_LARGER, *(reach_of(task.codec, spread, case) for case in own if not case.edge)):.2g}")
    made = [replace(case, reach=reach) for case in made]
    if all(case.edge for case in made):
        raise CheckFailed('the module has no finite answer on any invented item; store real ones, with golden="real"')
    cases = steady(checkpoint, own + made, spread)
    return [case for case in cases if not case.invented], [case for case in cases if case.invented]


def records_for(
    task: Task, sizes: dict[str, list[Dims]], buckets: Sequence[Bucket], count: int
) -> tuple[list[Record], list[Record]]:
    """Up to `count` invented items of the data's sizes; and the corner cases that are made from them."""
    form = buckets[0].form
    held = [dims for dims in sizes[form] if any(b.holds(dims) for b in buckets if (b.form, b.batch) == (form, 1))]
    drawn = [each for each in _invented(task, {form: held}, count) if _is_held(task.codec, each.item, buckets)]
    return drawn, _corners(task, drawn, buckets)


def spread_on(task: Task, cases: Sequence[Case], others: Sequence[Case]) -> np.ndarray:
    """Measure the outputs' spread on `cases`. If those are too few, invented items among `others` join them."""
    missing = max(0, task.fewest_for_a_spread - sum(not case.edge for case in cases))
    invented = [
        replace(case, edge=False) for case in others if case.invented and case.name.startswith(f"{INVENTED} item")
    ]
    return measure_spread(task.codec, [*cases, *invented[:missing]])


def sizes_of(codec: Codec, records: Sequence[Record], report: Report) -> dict[str, list[Dims]]:
    """Each record's sizes, in each of the codec's forms."""
    sizes: dict[str, list[Dims]] = {form: [] for form in codec.forms}
    for k, record in enumerate(records):
        report("planning buckets", k, len(records))
        tensors = codec.encode(codec.accept(record.item))
        for form, layout in codec.forms.items():
            sizes[form].append(dims_of(layout, codec.convert(tensors, form)))
    return sizes


def sample(records: Sequence[Record], count: int) -> list[Record]:
    """A seeded random sample, in the records' order."""
    return [records[k] for k in sorted(np.random.default_rng(0).permutation(len(records))[:count])]


def _invented(task: Task, sizes: dict[str, list[Dims]], count: int) -> list[Record]:
    """Invent items of the data's sizes. Only a few quantiles of those sizes are used, so little is revealed."""
    form, rng = next(iter(sizes)), np.random.default_rng(1)
    by_cost = sorted(sizes[form], key=lambda dims: task.cost(form, dims))
    shapes = [by_cost[int((k + 0.5) * len(by_cost) / _INVENTED_SIZES)] for k in rng.permutation(_INVENTED_SIZES)]
    return invented_records(task, shapes, count, rng) if count > 0 else []


def invented_records(task: Task, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
    """Invent items of these shapes. Their names mark them as invented."""
    named = ((f"{INVENTED} item {k}", record) for k, record in enumerate(task.invent(shapes, count, rng)))
    return [replace(record, id=name, place=name) for name, record in named]


def _is_drawn(record: Record) -> bool:
    return record.place.startswith(INVENTED) and record.place == record.id


def _is_held(codec: Codec, item: object, buckets: Sequence[Bucket]) -> bool:
    form, layout = next(iter(codec.forms.items()))
    dims = dims_of(layout, codec.encode(codec.accept(item)))
    return any((bucket.form, bucket.batch) == (form, 1) and bucket.holds(dims) for bucket in buckets)


def _corners(task: Task, records: Sequence[Record], buckets: Sequence[Bucket]) -> list[Record]:
    made = task.edge_cases([record.item for record in records], [bucket.dims for bucket in buckets])
    return [Record(item, id=name, place=name) for name, item in made if _is_held(task.codec, item, buckets)]


def _at_the_limits(records: Sequence[Record], sizes: dict[str, list[Dims]], buckets: Sequence[Bucket]) -> list[Record]:
    """The records nearest to each limit of each bucket, on either side of it."""
    return [records[k] for k in sorted({k for bucket in buckets for k in _nearest(bucket, sizes[bucket.form])})]


def _nearest(bucket: Bucket, sizes: list[Dims]) -> Iterator[int]:
    if not bucket.dims:
        return
    limits = np.array(list(bucket.dims.values()))
    table = np.array([[dims[axis] for axis in bucket.dims] for dims in sizes], np.int64)
    over = table > limits
    for axis in range(len(limits)):
        inside = np.flatnonzero(~over.any(axis=1))
        if len(inside):
            yield int(inside[table[inside, axis].argmax()])
        just_outside = np.flatnonzero(over[:, axis] & (over.sum(axis=1) == 1))
        if len(just_outside):
            yield int(just_outside[table[just_outside, axis].argmin()])


def make_cases(
    checkpoint: Checkpoint, real: Sequence[Record], edges: Sequence[Record], report: Report, *, spare_all: bool = False
) -> list[Case]:
    """Run the original on each record.

    An item with no finite answer is an error. It is only left out if we invented it for a user's module, or with
    `spare_all`.
    """
    cases = []
    answers: dict[int, np.ndarray] = {}  # A real item may be an edge case too.
    original, failures = Original(checkpoint), list[str]()
    with checkpoint.network.borrowed():
        for k, record in enumerate([*real, *edges]):
            report("running the original in float64", k, len(real) + len(edges))
            spared = spare_all or (isinstance(checkpoint.network, OwnModule) and record.place == record.id)
            try:
                expected = answers[id(record)] if id(record) in answers else original(record.item)
            except InputError as error:
                if not spared:
                    raise InputError(f"{record.place}: {error}") from error.__cause__
                failures += [f"{record.place}: {error}"] * (not isinstance(error, TooSmall))
                continue
            if not np.isfinite(expected).all():
                if spared:
                    continue
                raise CheckFailed(f"{record.place}: the original network itself gives NaN or infinity")
            answers[id(record)] = expected
            name = record.id if isinstance(record.id, str) else f"item {record.id}"
            names = names_in_answer(checkpoint.task.codec, expected)
            edge = k >= len(real)
            cases.append(Case(name, record.item, expected, record.target, edge, names, invented=_is_drawn(record)))
    if failures:
        note = f"the module fails on some invented items, so such items are not checked. The first is {failures[0]}"
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    return cases
