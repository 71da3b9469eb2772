"""Tries a user's module before anything is written. Unlike ours, its code may treat some sizes differently."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphkiln.export.cases.choice import invented_records, make_cases
from graphkiln.export.cases.steadiness import steady
from graphkiln.runtime.parity.comparison import FP32_TOLERANCE, compare
from graphkiln.runtime.program.interpreter import interpret
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Dims, dims_of
from graphkiln.train.checkpoint import Checkpoint

_EVERY_SIZE = 64  # Nodes. The work grows with the fourth power of this.


def cases_of_every_size(checkpoint: Checkpoint, largest: Dims, spread: np.ndarray, report: Report) -> list[Case]:
    shapes = [largest | {"nodes": n} for n in range(1, 1 + min(largest.get("nodes", 0), _EVERY_SIZE))]
    records = invented_records(checkpoint.task, shapes, len(shapes), np.random.default_rng(2))
    named = [replace(record, id=f"a graph of {n} nodes") for n, record in enumerate(records, start=1)]
    return steady(checkpoint, make_cases(checkpoint, [], named, report), spread)


def require_same_answers(program: Program, codec: Codec, cases: Sequence[Case], spread: np.ndarray) -> None:
    """The program was raised from a few small items, on which `x[:, :16]` does nothing."""
    for case in cases:
        inputs = codec.for_a_program(codec.encode(case.item), codec.program_inputs)
        sizes = dims_of(codec.program_inputs, inputs)
        output = interpret(program, inputs, sizes)[program.output].reshape(codec.output.shape(sizes))
        if compare(codec, spread, case, codec.finish(case.item, sizes, output)).worst > FP32_TOLERANCE:
            raise Declined(f"code that takes another course on {case.name}")
