"""Chooses the golden cases, and asks the original for their answers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain

import numpy as np

from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.errors import CheckFailed, located
from graphkiln.runtime.parity.comparison import FP32_TOLERANCE, compare, measure_spread
from graphkiln.runtime.parity.coverage import all_columns, columns_of
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.store.golden import INVENTED, Case
from graphkiln.runtime.tasks.tensors import Dims, dims_of
from graphkiln.runtime.text.records import Record
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.live import Live, borrowed
from graphkiln.train.original import Original
from graphkiln.train.task import Task

CASES_FOR_A_BUDGET = 1024  # An error rate needs more items than a tolerance does.
_SPARE = f"{INVENTED} item"  # These only wake more units, so the check can do without some.
_STEADY = FP32_TOLERANCE / 32  # Another implementation may round many times worse on the same item.


def sample(records: Sequence[Record], count: int) -> list[Record]:
    """A seeded random sample, in the records' order."""
    return [records[k] for k in sorted(np.random.default_rng(0).permutation(len(records))[:count])]


def edge_records(
    checkpoint: Checkpoint, records: Sequence[Record], sizes: dict[str, list[Dims]], buckets: Sequence[Bucket]
) -> list[Record]:
    """The task's corner cases, and the real items nearest to each limit of each bucket, on either side."""
    made = checkpoint.task.edge_cases([record.item for record in records], [bucket.dims for bucket in buckets])
    nearest = {k for bucket in buckets for k in _nearest(bucket, sizes[bucket.form])}
    codec, (form, layout) = checkpoint.task.codec, next(iter(checkpoint.task.codec.forms.items()))
    if count := checkpoint.task.invented_cases:
        singles = [bucket for bucket in buckets if (bucket.form, bucket.batch) == (form, 1)]
        typical = int(np.median([next(k for k, b in enumerate(singles) if b.holds(dims)) for dims in sizes[form]]))
        shapes = [bucket.dims for bucket in singles[: typical + 2]]  # `invent` takes the last for a reserve.
        invented = checkpoint.task.invent(shapes, count, np.random.default_rng(1))
        made = chain(made, ((f"{_SPARE} {k}", record.item) for k, record in enumerate(invented)))
    sized = ((name, item, dims_of(layout, codec.encode(item))) for name, item in made)
    held = [(name, item) for name, item, dims in sized if any(b.form == form and b.holds(dims) for b in buckets)]
    edges = [Record(item, id=name, place=name) for name, item in held] + [records[k] for k in sorted(nearest)]
    return edges + list(_filling_gaps(checkpoint.task, edges, buckets))


def _filling_gaps(task: Task, records: Sequence[Record], buckets: Sequence[Bucket]) -> Iterator[Record]:
    """An invented item for each bucket in which some input column would otherwise be zero in every case."""
    codec, rng = task.codec, np.random.default_rng(0)
    items = [Forms(codec, codec.encode(codec.accept(record.item))) for record in records]
    for bucket in sorted((b for b in buckets if b.form == buckets[0].form), key=lambda bucket: bucket.cost):
        if missing := all_columns(codec).difference(*(columns_of(item) for item in items if item.fits(bucket))):
            [made] = task.invent([bucket.dims], 1, rng)
            if (item := Forms(codec, codec.encode(made.item))).fits(bucket) and missing & columns_of(item):
                items.append(item)
                yield Record(made.item, id=f"{INVENTED} for {bucket.name}", place="an invented item")


def _nearest(bucket: Bucket, sizes: list[Dims]) -> Iterator[int]:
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


def make_cases(checkpoint: Checkpoint, real: Sequence[Record], edges: Sequence[Record], report: Report) -> list[Case]:
    cases = []
    answers: dict[int, np.ndarray] = {}  # A real item may be an edge case too.
    with _original(checkpoint, "float64") as original:
        for k, record in enumerate([*real, *edges]):
            report("running the original in float64", k, len(real) + len(edges))
            with located(record.place):
                expected = answers[id(record)] if id(record) in answers else original(record.item)
            if not np.isfinite(expected).all():
                raise CheckFailed(f"{record.place}: the original network itself gives NaN or infinity")
            answers[id(record)] = expected
            name = record.id if isinstance(record.id, str) else f"item {record.id}"
            names = checkpoint.task.codec.names_in_answer(expected)
            cases.append(Case(name, record.item, expected, record.target, k >= len(real), names))
    if real and edges and checkpoint.task.invented_cases:
        cases = _steady(checkpoint, cases)
    return checkpoint.task.golden(checkpoint.network, cases, extend=bool(edges))


def _steady(checkpoint: Checkpoint, cases: list[Case]) -> list[Case]:
    """Without the invented items on which PyTorch's own rounding grows, and by more than on any other case.

    A network that repeats a layer may never settle on an item unlike its data. Every backend would fail there.
    """
    codec = checkpoint.task.codec
    spread, spare = measure_spread(codec, cases), [case.name.startswith(_SPARE) for case in cases]
    with _original(checkpoint, "float32") as single:
        errors = np.array([compare(codec, spread, case, single(case.item)).worst for case in cases])
    limit = max(_STEADY, errors[np.logical_not(spare)].max())
    return [case for case, error in zip(cases, errors, strict=True) if error <= limit]


@contextmanager
def _original(checkpoint: Checkpoint, real: str) -> Iterator[Original]:
    network = checkpoint.network
    with borrowed(network.module) if isinstance(network, Live) else nullcontext():
        yield Original(checkpoint, real)
