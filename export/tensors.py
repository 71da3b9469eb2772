"""Wraps a user's module, and examples of its arguments, as the checkpoint that `export` works on."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from graphkiln.export.capture.foreign import foreign_in
from graphkiln.export.capture.raising import Raised, raise_network
from graphkiln.export.capture.recorder import ByValues
from graphkiln.export.cases.choice import invented_records, make_cases, sample
from graphkiln.export.trials import answering_alike
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.parity.comparison import measure_spread
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Axes, Declined
from graphkiln.runtime.progress import silent
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.tasks.tensors.bounds import with_bounds
from graphkiln.train.tasks.tensors.invention import drawing
from graphkiln.train.tasks.tensors.network import TensorModule
from graphkiln.train.tasks.tensors.signature import guessed_sizes, read_signature
from graphkiln.train.tasks.tensors.task import TensorTask

_STUDIED_ITEMS = 256


def open_tensors(module: nn.Module, examples: Sequence[Any]) -> tuple[Checkpoint, list[Record], Program | Declined]:
    """Capture the module's program. If that fails, raise Declined, unless all the examples have one shape."""
    codec, items = read_signature(module, examples)
    for guess in () if codec.axes else guessed_sizes(codec):
        with suppress(Declined, InputError):
            checkpoint, records, program = _opened(module, guess, [guess.of_arrays(item.arrays) for item in items])
            if isinstance(program, Program) and not foreign_in(program):
                task, rng = checkpoint.task, np.random.default_rng(0)
                cases = make_cases(
                    checkpoint, [*records[:4], *invented_records(task, [records[0].item.sizes], 4, rng)], [], silent
                )
                answering_alike(program, checkpoint, cases, measure_spread(checkpoint.task.codec, cases))
                return checkpoint, records, program
    return _opened(module, codec, items)


def _opened(module: nn.Module, codec: TensorCodec, items: list[Arguments]) -> tuple[Checkpoint, list[Record], Any]:
    network = TensorModule(module, codec, items)
    raised: Raised | Declined
    try:
        raised = raise_network(TensorTask(codec), network)
        network.codec = replace(codec, outputs=raised.outputs)
    except Declined as declined:
        if codec.axes or isinstance(declined, ByValues):
            raise
        raised = declined
    records = [Record(item, None, k, f"example {k}") for k, item in enumerate(items)]
    network.codec = with_bounds(network, items)
    work = _work(raised.program) if isinstance(raised, Raised) else (((), 1e7),)
    draw = drawing(network, [record.item for record in sample(records, _STUDIED_ITEMS)])
    task = TensorTask(network.codec, network.smallest, work, draw)
    return Checkpoint(task, network), records, raised.program if isinstance(raised, Raised) else raised


def _work(program: Program) -> tuple[tuple[Axes, float], ...]:
    """Estimate the cost of the ONNX files in floating-point operations, as a factor for each product of sizes."""
    work = Counter[Axes]()
    for op in program.ops:
        work[op.axes] += (
            2 * op.x.width + 30 if isinstance(op, o.Linear) else 0 if isinstance(op, o.Spread) else 30
        ) * op.width
        if isinstance(op, o.Product | o.Scatter | o.Dot | o.Mix):
            more = op.axes[:1] if isinstance(op, o.Product) else op.axes if isinstance(op, o.Scatter) else ()
            work[*op.operands[0].axes, *more] += 3 * max(x.width for x in op.operands) + 60 * isinstance(op, o.Scatter)
    return tuple(work.items())
