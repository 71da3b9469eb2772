"""Writes a network's own files: its checkpoint, its program and its ONNX files."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from graphkiln.export.capture.foreign import foreign_in
from graphkiln.export.onnx.foreign import converted
from graphkiln.export.onnx.int8 import calibrate, quantised
from graphkiln.export.onnx.weights import SharedWeights
from graphkiln.export.onnx.writers import lean_writer, onnx_program, program_writer, traced_writer
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import CHECKPOINT, TAPS, Bucket, any_shape_name, onnx_name, taps, write_program
from graphkiln.runtime.store.golden import Case
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.networks.own_module import OwnModule


class Written(NamedTuple):
    blocks: tuple[str, ...]
    declined: str  # Why there is no program for the native backends, or "".
    files: dict[str, Program | None]  # Each ONNX file's program, or None if PyTorch's exporter wrote it.


def write_network(
    folder: Path,
    checkpoint: Checkpoint,
    program: Program | Declined,
    buckets: Sequence[Bucket],
    precisions: Sequence[str],
    cases: Sequence[Case],
    report: Report,
) -> Written:
    """int8 is fitted on the `cases`."""
    splits = checkpoint.splits and checkpoint.splits.for_a_bundle()
    write_checkpoint(dataclasses.replace(checkpoint, splits=splits), folder / CHECKPOINT, force=False)
    foreign = isinstance(program, Program) and foreign_in(program)
    if isinstance(program, Program) and not foreign:
        write_program(folder, program)
    weights, codec, is_own = SharedWeights(folder), checkpoint.task.codec, isinstance(checkpoint.network, OwnModule)
    int8 = calibrate(checkpoint, cases) if "int8" in precisions and not is_own else {}
    jobs = list(itertools.product(precisions, dict.fromkeys(bucket.form for bucket in buckets)))
    blocks, files = tuple[str, ...](), dict[str, Program | None]()
    for k, (precision, form) in enumerate(jobs):
        report(f"writing ONNX files in {precision}", k, len(jobs))
        first, *_ = shapes = [bucket for bucket in buckets if bucket.form == form]
        source, own = program if isinstance(program, Program) else None, None
        if source and is_own:
            source = quantised(source, codec, cases) if precision == "int8" else source
            if precision == "int8" or foreign:
                write_program(folder, converted(source), onnx_program(precision))
            own = program_writer(source, codec, first, precision)
        elif source:
            own = lean_writer(source, codec, first, precision)
        writer = own or traced_writer(checkpoint, form, precision, int8)
        blocks = writer.blocks
        for bucket in shapes:
            weights.save(writer.write(bucket), folder / (name := onnx_name(bucket, precision)))
            files[name] = writer.program
        if writer.any_shape and form == buckets[0].form:
            weights.save(writer.any_shape, folder / (name := any_shape_name(precision)))
            files[name] = None
    (folder / TAPS).write_bytes(taps(blocks))
    return Written(
        blocks, str(foreign.declined if foreign else program if isinstance(program, Declined) else ""), files
    )
