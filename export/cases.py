"""Chooses the golden cases, and asks the original for their answers."""

from collections.abc import Iterator, Sequence

import numpy as np

from graphkiln.runtime.errors import CheckFailed, located
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.tensors import Dims, dims_of
from graphkiln.runtime.text.records import Record
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.original import Original

CASES_FOR_A_BUDGET = 1024  # An error rate needs more items than a tolerance does.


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
    sized = ((name, item, dims_of(layout, codec.encode(item))) for name, item in made)
    held = [(name, item) for name, item, dims in sized if any(b.form == form and b.holds(dims) for b in buckets)]
    return [Record(item, id=name, place=name) for name, item in held] + [records[k] for k in sorted(nearest)]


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
    original, cases = Original(checkpoint), []
    answers: dict[int, np.ndarray] = {}  # A real item may be an edge case too.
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
    return checkpoint.task.golden(checkpoint.network, cases, extend=True) if edges else cases
