"""Tries a user's module before anything is written. Unlike ours, its code may treat some sizes differently."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.export.capture.raising import raise_network
from graphkiln.export.capture.sizes import first_difference
from graphkiln.export.cases.choice import invented_records, make_cases
from graphkiln.export.cases.steadiness import steady
from graphkiln.runtime.parity.comparison import FP32_TOLERANCE, compare
from graphkiln.runtime.program.interpreter import answer
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Dims, Tensors, dims_of
from graphkiln.train.checkpoint import Checkpoint

_EVERY_SIZE = 64  # Nodes. The work grows with the fourth power of this.


def cases_of_every_size(checkpoint: Checkpoint, largest: Dims, spread: np.ndarray, report: Report) -> list[Case]:
    """The other sizes go from their smallest to their largest with the nodes."""
    smallest, most = getattr(checkpoint.network, "smallest", {}), largest.get("nodes", 0)
    first = max(1, smallest.get("nodes", 1))
    counts = range(first, 1 + min(most, max(_EVERY_SIZE, first + 2)))
    shapes = [
        {axis: round(np.interp(n, [first, most], [smallest.get(axis, size), size])) for axis, size in largest.items()}
        | {"nodes": n}
        for n in counts
    ]
    records = invented_records(checkpoint.task, shapes, len(shapes), np.random.default_rng(2))
    names = (f"an item of {n} nodes" for n in counts)
    named = [replace(record, id=name, place=name) for name, record in zip(names, records, strict=True)]
    return steady(checkpoint, make_cases(checkpoint, [], named, report), spread)


def require_same_answers(program: Program, checkpoint: Checkpoint, cases: Sequence[Case], spread: np.ndarray) -> None:
    """The program was raised from a few small items, on which `x[:, :16]` does nothing."""
    codec = checkpoint.task.codec
    for case in cases:
        if compare(codec, spread, case, interpreted(program, codec, case.item)).worst > FP32_TOLERANCE:
            least = 0, codec.sizes(case.item).get("nodes", 0)
            small, large = (raise_network(checkpoint.task, checkpoint.network, n) for n in least)
            what = f"code that takes another course on {case.name}"
            remedy = "take out any branch or slice that depends on a size, and any state that a call leaves behind"
            op = first_difference([large.recorded, small.recorded], but_constants=True)
            raise large.declined(what, op, remedy) if op else Declined(what, remedy=remedy)


def program_inputs(codec: Codec, item: Any) -> tuple[Tensors, Dims]:
    inputs = codec.for_a_program(codec.encode(item), codec.program_inputs)
    return inputs, dims_of(codec.program_inputs, inputs)


def interpreted(program: Program, codec: Codec, item: Any) -> np.ndarray:
    inputs, sizes = program_inputs(codec, item)
    return codec.finish(item, sizes, answer(program, inputs, sizes).reshape(codec.output.shape(sizes)))
