"""From a checkpoint and sample data to a verified bundle."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from graphkiln.export.cases import edge_records, make_cases, sample
from graphkiln.export.onnx_graphs import block_names, convert, specialise, taps
from graphkiln.export.planning import plan_buckets
from graphkiln.export.static import StaticNetwork
from graphkiln.export.weights import SharedWeights
from graphkiln.runtime.atomic import check_target, publish
from graphkiln.runtime.backends import open_backend
from graphkiln.runtime.bundle import CHECKPOINT, GOLDEN, TAPS, Bucket, BundleManifest, onnx_name, open_bundle
from graphkiln.runtime.codec import dump_codec
from graphkiln.runtime.comparison import measure_spread
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.golden import write_cases
from graphkiln.runtime.manifest import write_manifest
from graphkiln.runtime.parity import ParityReport, check_parity, verify
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.records import ReadOptions, Record
from graphkiln.runtime.schema import require, unknown
from graphkiln.runtime.tensors import Dims, cover, dims_of
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.tasks.base import Task

PRECISIONS = ("fp32",)
_REAL_CASES = 128
_PLANNED_ITEMS = 5000


def export(
    checkpoint: str | os.PathLike[str],
    data: str | os.PathLike[str] | Sequence[object] | None = None,
    *,
    out: str | os.PathLike[str],
    precision: str = "fp32",
    max_nodes: int | None = None,
    buckets: int = 16,
    batch: int = 16,
    force: bool = False,
    options: ReadOptions | None = None,
    report: Report = silent,
) -> ParityReport:
    """Plan buckets from `data` (a path, or a list of items), write the bundle and verify it.

    If parity fails, this raises CheckFailed and writes nothing.
    """
    out = Path(out)
    check_target(out, force=force, folder=True, inputs=[checkpoint, data])
    require(buckets >= 1, "--buckets", buckets, "at least 1")
    require(batch >= 1, "--batch", batch, "at least 1")
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)

    loaded, records = _open(read_checkpoint(checkpoint), data, options or ReadOptions())
    task = loaded.task
    largest, records, sizes = _measure(task, records, max_nodes, report)
    planned = plan_buckets(sizes, largest, task.cost, buckets, batch)
    cases = make_cases(loaded, sample(records, _REAL_CASES), edge_records(loaded, records, sizes, planned), report)
    spread = tuple(measure_spread(task.codec, cases).tolist())

    with publish(out, force=force, folder=True) as folder:
        write_checkpoint(loaded, folder / CHECKPOINT, force=False)
        write_cases(folder / GOLDEN, task.codec, cases)
        blocks = _write_onnx(folder, loaded, planned, precision, report)
        manifest = BundleManifest(dump_codec(task.codec), (precision,), tuple(planned), blocks, spread)
        write_manifest(folder, "bundle", manifest)
        report("verifying", 0, 1)
        return verify(folder, "onnxruntime-cpu").require("so no bundle was written")


def verify_on_data(
    path: Path,
    data: Path,
    options: ReadOptions,
    *,
    backend: str,
    precision: str | None,
    threads: int | None,
    report: Report,
) -> ParityReport:
    """Check a bundle against the original on every item of `data`, and on the golden edge cases."""
    bundle = open_bundle(path)
    opened = open_backend(bundle, backend, precision, threads)
    checkpoint = read_checkpoint(path)
    cases = make_cases(checkpoint, checkpoint.task.examples(data, options, 8 * _REAL_CASES), [], report)
    spread = np.maximum(bundle.manifest.spread, measure_spread(bundle.codec, cases))
    return check_parity(opened, cases + [case for case in bundle.cases() if case.edge], spread)


def _open(
    checkpoint: Checkpoint, data: str | os.PathLike[str] | Sequence[object] | None, options: ReadOptions
) -> tuple[Checkpoint, list[Record]]:
    if data is None or isinstance(data, str | os.PathLike):
        path = None if data is None else Path(data)
        task = checkpoint.task.bind(path)
        return dataclasses.replace(checkpoint, task=task), task.examples(path, options, _REAL_CASES)
    records = []
    for index, item in enumerate(data):
        with located(place := f"item {index}"):
            records.append(Record(checkpoint.task.codec.accept(item), None, index, place))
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

    sizes: dict[str, list[Dims]] = {form: [] for form in codec.forms}
    for k, record in enumerate(held):
        report("planning buckets", k, len(held))
        tensors = codec.encode(record.item)
        for form, layout in codec.forms.items():
            sizes[form].append(dims_of(layout, codec.convert(tensors, form)))
    return largest, held, sizes


def _write_onnx(
    folder: Path, checkpoint: Checkpoint, buckets: list[Bucket], precision: str, report: Report
) -> tuple[str, ...]:
    weights = SharedWeights((folder / TAPS).parent)
    symbolic = {}
    for k, bucket in enumerate(buckets):
        report("writing ONNX", k, len(buckets))
        if bucket.form not in symbolic:
            symbolic[bucket.form] = convert(StaticNetwork(checkpoint, bucket.form))
        model = specialise(symbolic[bucket.form], checkpoint.task.codec.forms[bucket.form], bucket)
        weights.save(model, folder / onnx_name(bucket, precision))
    blocks = block_names(symbolic[buckets[0].form])
    (folder / TAPS).write_bytes(taps(blocks))
    return blocks
