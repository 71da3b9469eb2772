"""From a checkpoint or a module, and sample data to a verified bundle."""

import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from torch import nn

from graphkiln.export.capture.raising import raise_program
from graphkiln.export.cases.choice import CASES_FOR_A_BUDGET, choose_cases, sample, sizes_of
from graphkiln.export.checking import check_new_bundle
from graphkiln.export.module import accepted, open_module, require_one_scale
from graphkiln.export.onnx.int8 import calibrate
from graphkiln.export.onnx.submodules import explained_in_onnx_runtime, warn_of_what_tensorrt_lacks
from graphkiln.export.onnx.traced import taps
from graphkiln.export.onnx.weights import SharedWeights
from graphkiln.export.onnx.writers import lean_writer, traced_writer
from graphkiln.export.padding import require_independence
from graphkiln.export.planning import plan_buckets
from graphkiln.export.trials import cases_of_every_size, require_same_answers
from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.comparison import measure_spread
from graphkiln.runtime.parity.criteria import DEFAULT_BUDGET
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require, unknown
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.store.bundle import (
    CHECKPOINT,
    GOLDEN,
    PRECISIONS,
    TAPS,
    Bucket,
    BundleManifest,
    any_shape_name,
    onnx_name,
    open_bundle,
    write_program,
)
from graphkiln.runtime.store.golden import Case, write_cases
from graphkiln.runtime.store.manifest import write_manifest
from graphkiln.runtime.tasks.codec import dump_codec
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.runtime.tasks.tensors import Dims, cover, dims_of
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.networks.own_module import borrowed
from graphkiln.train.task import Task
from graphkiln.train.tasks.factors.encoding import FactorEncoding
from graphkiln.train.tasks.own_loop import with_its_past

_REAL_CASES = 128
_PLANNED_ITEMS = 5000


def export(
    checkpoint: str | os.PathLike[str] | nn.Module,
    data: str | os.PathLike[str] | Sequence[object] | None = None,
    *,
    out: str | os.PathLike[str],
    precision: str | Sequence[str] = "fp32",
    budget: float = DEFAULT_BUDGET,
    max_nodes: int | None = None,
    buckets: int = 16,
    batch: int = 16,
    golden: str = "generated",
    force: bool = False,
    options: ReadOptions | None = None,
    report: Report = silent,
    encoding: GraphEncoding | FactorEncoding | None = None,
    classes: Sequence[int | str] | None = None,
    targets: Sequence[Target] | None = None,
) -> tuple[ParityReport, ...]:
    """Plan buckets from `data` (a path, or a list of items), write the bundle and verify it.

    The bundle holds each `precision`, and the result has a report for each backend that checked one. A lower
    one may raise the task's error by the share `budget`, and is kept for the backends that pass in it. If fp32 fails
    anywhere, or a lower one everywhere, this raises CheckFailed and writes nothing.
    It checks on `data`, but the cases that it stores are invented. `golden="real"` stores a sample of `data`.
    `options` and `report` are the command line's own: its flags for reading `data`, and its progress bar.

    `checkpoint` may be any `nn.Module`, with its `encoding` and its `classes` or `targets`. The original is then that
    very object. If padding changes its answer, CheckFailed names the submodule; see docs/own-model.md.
    """
    out = Path(out)
    check_target(out, force=force, folder=True, inputs=[checkpoint, data])
    require(buckets >= 1, "--buckets", buckets, "at least 1")
    require(batch >= 1, "--batch", batch, "at least 1")
    require(0 <= budget < math.inf, "--budget", budget, "a share, such as 0.02")
    require(golden in ("real", "generated"), "--golden", golden, "real or generated")
    precisions = tuple(dict.fromkeys([precision] if isinstance(precision, str) else precision))
    for name in precisions or [""]:
        if name not in PRECISIONS:
            raise unknown("precision", name, PRECISIONS)
    count = _REAL_CASES if precisions == ("fp32",) else CASES_FOR_A_BUDGET

    with ExitStack() as stack:
        if isinstance(checkpoint, nn.Module):
            stack.enter_context(borrowed(checkpoint))
            loaded, records = open_module(checkpoint, data, encoding, classes, targets)
            loaded = with_its_past(loaded, checkpoint)
        elif (encoding, classes, targets) != (None, None, None):
            raise InputError("a checkpoint has its own encoding, classes and targets; give them only with a module")
        else:
            loaded, records = _open(read_checkpoint(checkpoint), data, options or ReadOptions(), count)
        task, network = loaded.task, loaded.network
        for name in set(precisions) & set(network.refused):
            raise InputError(f"precision is {name!r}, but {network.refused[name]}")
        largest, records, sizes = _measure(task, records, max_nodes, report)
        planned = plan_buckets(sizes, largest, task, buckets, batch)
        theirs = task.data_holds_items if isinstance(data, str | os.PathLike) else data is not None
        private, cases = choose_cases(
            loaded, records, sizes, planned, count, report, private=theirs and golden == "generated"
        )
        spread, trials = measure_spread(task.codec, private or cases), list[Case]()
        if network.own is not network:  # Ours are tested for these.
            require_one_scale(task.codec, private or cases)
            trials = [*private, *cases, *cases_of_every_size(loaded, largest, spread, report)]
            with network.borrowed():
                require_independence(task, network, trials, largest, report)

        folder = stack.enter_context(publish(out, force=force, folder=True))
        splits = loaded.splits and loaded.splits.for_a_bundle()
        write_checkpoint(dataclasses.replace(loaded, splits=splits), folder / CHECKPOINT, force=False)
        write_cases(folder / GOLDEN, task.codec, cases)
        int8 = calibrate(loaded, private or cases) if "int8" in precisions else {}
        try:
            require_same_answers(raised := raise_program(task, network), task.codec, trials, spread)
            write_program(folder, program := raised)
            declined = ""
        except Declined as error:
            program, declined = None, str(error)
            warnings.warn(f"the native backends will not run this bundle: {declined}", GraphkilnWarning, stacklevel=2)
        blocks = _write_onnx(folder, loaded, program, planned, precisions, int8, report)
        stack.enter_context(explained_in_onnx_runtime())
        if declined:
            warn_of_what_tensorrt_lacks(folder / onnx_name(planned[0], precisions[0]))
        manifest = BundleManifest(
            dump_codec(task.codec), precisions, tuple(planned), blocks, budget, tuple(spread.tolist()), (), declined
        )
        write_manifest(folder, "bundle", manifest)
        reports, verdicts = check_new_bundle(open_bundle(folder), private, report)
        write_manifest(folder, "bundle", dataclasses.replace(manifest, verdicts=verdicts))
    return reports


def _open(
    checkpoint: Checkpoint, data: str | os.PathLike[str] | Sequence[object] | None, options: ReadOptions, count: int
) -> tuple[Checkpoint, list[Record]]:
    if data is None or isinstance(data, str | os.PathLike):
        path = None if data is None else Path(data)
        task = checkpoint.task.bind(path)
        return dataclasses.replace(checkpoint, task=task), task.examples(path, options, count)
    records = accepted(checkpoint.task, data)
    require(records, "data", data, "at least one item")
    return checkpoint, records


def _measure(
    task: Task, records: list[Record], max_nodes: int | None, report: Report
) -> tuple[Dims, list[Record], dict[str, list[Dims]]]:
    """The shape that holds any item; a sample of the items that it holds; and their sizes in each form."""
    codec, seen = task.codec, []
    layout = next(iter(codec.forms.values()))
    for k, record in enumerate(records):
        report("reading the items", k, len(records))
        with located(record.place):
            seen.append(dims_of(layout, codec.encode(codec.accept(record.item))))
    largest = task.largest(cover(seen), max_nodes)
    held = [r for r, dims in zip(records, seen, strict=True) if all(dims[a] <= largest[a] for a in dims)]
    if not held:
        raise InputError(f"no item of the data is within --max-nodes {max_nodes}; raise it")
    held = sample(held, _PLANNED_ITEMS)
    return largest, held, sizes_of(codec, held, report)


def _write_onnx(
    folder: Path,
    checkpoint: Checkpoint,
    program: Program | None,
    buckets: list[Bucket],
    precisions: tuple[str, ...],
    int8: Mapping[str, nn.Module],
    report: Report,
) -> tuple[str, ...]:
    weights = SharedWeights(folder)
    jobs = list(itertools.product(precisions, dict.fromkeys(bucket.form for bucket in buckets)))
    blocks = tuple[str, ...]()
    for k, (precision, form) in enumerate(jobs):
        report(f"writing ONNX files in {precision}", k, len(jobs))
        first, *_ = shapes = [bucket for bucket in buckets if bucket.form == form]
        own = program and lean_writer(program, checkpoint.task.codec, first, precision)
        own = own or traced_writer(checkpoint, form, precision, int8)
        blocks = own.blocks
        for bucket in shapes:
            weights.save(own.write(bucket), folder / onnx_name(bucket, precision))
        if own.any_shape and form == buckets[0].form:
            weights.save(own.any_shape, folder / any_shape_name(precision))
    (folder / TAPS).write_bytes(taps(blocks))
    return blocks
