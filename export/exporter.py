"""Turns a checkpoint or a module, with sample data, into a verified bundle."""

import dataclasses
import math
import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from graphkiln.export.capture.blocks import with_blocks
from graphkiln.export.capture.raising import raise_program
from graphkiln.export.capture.recorder import ByValues
from graphkiln.export.cases.choice import (
    CASES_FOR_A_BUDGET,
    REAL_CASES,
    cases_for_a_tolerance,
    choose_cases,
    sample,
    sizes_of,
    spread_on,
)
from graphkiln.export.checking import check_new_bundle
from graphkiln.export.module import (
    accepted,
    open_module,
    require_examples,
    require_exportable,
    require_one_scale,
    serve_small_graphs,
)
from graphkiln.export.onnx.submodules import explained_in_onnx_runtime, warn_of_what_tensorrt_lacks
from graphkiln.export.origins import write_origins
from graphkiln.export.padding import refusal, tried
from graphkiln.export.planning import plan_buckets
from graphkiln.export.redrawn import check_structure
from graphkiln.export.tensors import open_tensors
from graphkiln.export.trials import cases_of_every_size
from graphkiln.export.writing import write_network
from graphkiln.runtime.errors import GraphkilnWarning, InputError, WorkFailed, located
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.criteria import DEFAULT_BUDGET
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.steps import noting
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.store.bundle import (
    GOLDEN,
    BundleManifest,
    onnx_name,
    open_bundle,
    require_known_precision,
)
from graphkiln.runtime.store.golden import Case, write_cases
from graphkiln.runtime.store.manifest import write_manifest
from graphkiln.runtime.tasks.codec import dump_codec
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.runtime.tasks.tensors import Dims, cover, dims_of
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint
from graphkiln.train.networks.own_module import OwnModule, borrowed
from graphkiln.train.task import Task
from graphkiln.train.tasks.factors.encoding import FactorEncoding
from graphkiln.train.tasks.own_loop import with_its_past
from graphkiln.train.tasks.tensors.task import TensorTask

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
    """Export a checkpoint or any `nn.Module` as a bundle, and verify it.

    `data` is a path, or a list of items like those to be served. The bundle is checked on them, but stores only
    invented cases. With `golden="real"` it stores a sample of `data` instead.

    The bundle holds each `precision`. A lower one may raise the task's error by the share `budget`, and is kept for the
    backends that pass in it. If fp32 fails on any backend, or a lower precision on all, this raises CheckFailed and
    writes nothing. Otherwise it returns a report for each backend and precision.

    For a module, `data` is a list of examples. Each holds the arguments of `forward` for one unpadded item, as a tuple
    or a dict of keywords. With an `encoding`, and `classes` or `targets`, `data` is a list of graphs instead. See
    docs/own-model.md.

    `options` and `report` are for the command line: its flags for reading `data`, and its progress bar.
    """
    out = Path(out)
    check_target(out, force=force, folder=True, inputs=[checkpoint, data])
    require(buckets >= 1, "--buckets", buckets, "at least 1")
    require(batch >= 1, "--batch", batch, "at least 1")
    require(0 <= budget < math.inf, "--budget", budget, "a share, such as 0.02")
    require(golden in ("real", "generated"), "--golden", golden, "real or generated")
    precisions = tuple(dict.fromkeys([precision] if isinstance(precision, str) else precision))
    for name in precisions or [""]:
        require_known_precision(name)
    count = REAL_CASES if precisions == ("fp32",) else CASES_FOR_A_BUDGET

    with ExitStack() as stack:
        notes = (steps := stack.enter_context(ExitStack())).enter_context(noting())
        if isinstance(checkpoint, nn.Module):
            stack.enter_context(borrowed(checkpoint))
            loaded, records, program = _open_own(checkpoint, data, encoding, classes, targets)
        elif (encoding, classes, targets) != (None, None, None):
            raise InputError("a checkpoint has its own encoding, classes and targets; give them only with a module")
        else:
            loaded, records = _open(read_checkpoint(checkpoint), data, options or ReadOptions(), count)
            program = _raised(loaded)
        task, own = loaded.task, loaded.network if isinstance(loaded.network, OwnModule) else None
        largest, records, sizes = _measure(task, records, max_nodes, report)
        planned = plan_buckets(sizes, largest, task, buckets, batch)
        theirs = task.data_holds_items if isinstance(data, str | os.PathLike) else data is not None
        count = cases_for_a_tolerance(task, sizes) if precisions == ("fp32",) else count
        private, cases = choose_cases(
            loaded, records, sizes, planned, count, report, private=theirs and golden == "generated"
        )
        spread, trials, submodules = spread_on(task, private or cases, cases), list[Case](), tuple[str, ...]()
        if own:  # Only a user's module needs these checks. The stock networks have tests for them.
            require_one_scale(task.codec, private or cases)
            trials = cases_of_every_size(loaded, largest, spread, report)
            program = tried(loaded, program, [*private, *cases, *trials], spread, planned, report)
            if isinstance(program, Program):
                program, submodules = with_blocks(program, own.module)
            elif "int8" in precisions:
                raise InputError(f"int8 needs a program, and there is none because of {program.cause}; leave int8 out")
            elif isinstance(task, TensorTask):  # The module is traced unchanged, so it takes one item at a time.
                planned = [bucket for bucket in planned if bucket.batch == 1]

        folder = stack.enter_context(publish(out, force=force, folder=True))
        write_cases(folder / GOLDEN, task.codec, cases)
        try:
            blocks, declined, files = write_network(
                folder, loaded, program, planned, precisions, private or cases, report
            )
        except WorkFailed as error:  # From PyTorch's exporter. Our own refusal names the cause better.
            raise (refusal(program) if own and isinstance(program, Declined) else error) from error.__cause__
        stack.enter_context(explained_in_onnx_runtime())
        if declined:
            warnings.warn(f"the native backends will not run this bundle: {declined}", GraphkilnWarning, stacklevel=2)
            warn_of_what_tensorrt_lacks(folder / onnx_name(planned[0], precisions[0]))
        manifest = BundleManifest(
            dump_codec(task.codec), precisions, tuple(planned), blocks, budget, tuple(spread.tolist()), (), declined
        )
        manifest = dataclasses.replace(manifest, smallest=own.smallest if own else {}, submodules=submodules)
        write_manifest(folder, "bundle", manifest)
        write_origins(folder, notes, files)
        steps.close()
        write_manifest(folder, "bundle", manifest)  # Again, to add the hash of the origins.
        reports, verdicts = check_new_bundle(open_bundle(folder), private, trials, report)
        report("checking the structure with redrawn weights", 0, 1)
        untested = check_structure(loaded, isinstance(program, Program), manifest, sizes)
        write_manifest(folder, "bundle", dataclasses.replace(manifest, verdicts=verdicts, untested=untested))
    return reports


def _raised(checkpoint: Checkpoint) -> Program | Declined:
    try:
        return raise_program(checkpoint.task, checkpoint.network)
    except Declined as declined:
        return declined


def _open_own(
    module: nn.Module, data: Any, encoding: Any, classes: Any, targets: Any
) -> tuple[Checkpoint, list[Record], Program | Declined]:
    require_exportable(module)
    require_examples(data)
    try:
        if (encoding, classes, targets) == (None, None, None):
            return open_tensors(module, list(data))
        checkpoint, records = open_module(module, data, encoding, classes, targets)
        if isinstance(program := _raised(checkpoint), ByValues):
            raise program
    except Declined as declined:
        raise refusal(declined) from None
    serve_small_graphs(checkpoint)
    return with_its_past(checkpoint, module), records, program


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
    """Return the largest shape to serve, a sample of the items that fit it, and their sizes in each form."""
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
