"""Turns a bundle into one verified ONNX file that needs none of our code. The file can hold up to 2 GB.

Each value in the file's metadata is JSON. A key that does not apply to the model is left out.

- `task` and `precision` name the model's task and precision.
- `classes` or `targets` lists those in order. A target has a `name` and a `unit`.
- `outputs` names the output's columns, with an ensemble's spreads. `members` counts the ensemble's networks.
- `node_labels` and `edge_labels` are the vocabularies. `unknown_label` stands for any other node label.
- `molecules` says how a molecule becomes a graph, which the caller must do.
- `factor_types` has each type's `name`, and its `degree`: the most factors of that type at one variable.
- `sizes` says what each of a module's sizes counts.
- `parents` and `frame_seconds` are a motion model's skeleton, and the time between its frames.
- `dims`, `origins`, `bundle_sha256` and `source_sha256` let `verify` check the file against its bundle.
"""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphkiln.export.cases.choice import invented_records, make_cases
from graphkiln.export.cases.steadiness import steady
from graphkiln.export.onnx.int8 import calibrate
from graphkiln.export.onnx.plain_file import with_plain_inputs
from graphkiln.export.onnx.traced import specialise
from graphkiln.export.onnx.writers import stored_writer, traced_writer
from graphkiln.export.origins import Ledger
from graphkiln.runtime import limits
from graphkiln.runtime.backends.onnxruntime.single_file import SingleFileRunner, described, holds
from graphkiln.runtime.errors import CheckFailed, GraphkilnWarning, InputError
from graphkiln.runtime.parity.check import ParityReport, check_parity
from graphkiln.runtime.parity.weights import check_weights, recompute_all
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.steps import noting
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.store.bundle import Bucket, Bundle, any_shape_name, open_bundle
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.runtime.store.origins import SINGLE_FILE
from graphkiln.runtime.store.verdicts import checker_of_files
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.runtime.tasks.plain import Plain, plain_form
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint

_GRAPH_BYTES = 1 << 24  # Room in the file for everything but the weights.


@dataclass(frozen=True)
class SingleFile:
    out: str
    bytes: int
    inputs: dict[str, dict[str, Any]]
    output: tuple[int, ...]  # The shape of the first of the `outputs`.
    outputs: dict[str, tuple[int, ...]]
    metadata: dict[str, Any]
    parity: ParityReport


def write_single_file(
    path: Path, out: Path, nodes: int | None, batch: int, precision: str | None, *, force: bool, report: Report = silent
) -> SingleFile:
    check_target(out, force=force, folder=False, inputs=[path])
    require(out.suffix.lower() == ".onnx", "--out", str(out), "a file that ends in .onnx")
    bundle = open_bundle(path)
    precision = bundle.choose_precision(precision)
    checkpoint = None if bundle.checkpoint_manifest().module else read_checkpoint(path)
    bundle.require_not_refused(checker_of_files(precision), precision)
    if (weights := check_weights(bundle, precision)) and weights.failures:
        raise CheckFailed(f"{path} is not as it was exported, so no file was written: {weights.failures[0]}")
    plain = plain_form(bundle.codec, _dims(bundle, nodes, checkpoint is None), bundle.manifest.smallest)
    bucket = Bucket(next(iter(bundle.codec.forms)), batch, plain.dims, 0.0)
    _require_one_file(ir.load(bundle.onnx_file(bundle.manifest.buckets[0], precision)))
    cases = _cases(bundle, checkpoint, bucket, plain, report)

    report("writing the file", 0, 1)
    with noting() as notes, publish(out, force=force, folder=False) as draft:
        recompute_all(bundle)  # So that the steps which made the bundle's arrays are noted too.
        network, program = _network(bundle, checkpoint, bucket, precision)
        _require_one_file(model := with_plain_inputs(plain, network, bucket))
        metadata = described(bundle, plain, precision)
        proto, ledger = ir.to_proto(model), Ledger(bundle.path, notes)
        draft.write_bytes(proto.SerializeToString())
        ledger.add_onnx({SINGLE_FILE: (draft, program)})
        texts = {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
        onnx.helper.set_model_props(proto, texts | {"origins": ledger.text()})
        draft.write_bytes(proto.SerializeToString())
        onnx.checker.check_model(draft)
        report("verifying", 0, 1)
        parity = check_parity(runner := SingleFileRunner(bundle, draft), cases).require("so no file was written")
    if precision == "fp32" and runner.rounding > FP32_TOLERANCE:
        note = f"the answers are so large that float32 rounds them by up to {runner.rounding:.2g} standard deviations"
        warnings.warn(f"{note}; predict scales them in float64", GraphkilnWarning, stacklevel=2)
    inputs = {name: {"type": x.dtype, "shape": (batch, *x.shape(plain.dims))} for name, x in plain.layout.items()}
    outputs = {str(value.name): tuple(value.shape.numpy()) for value in model.graph.outputs if value.shape}
    return SingleFile(str(out), out.stat().st_size, inputs, next(iter(outputs.values())), outputs, metadata, parity)


def _require_one_file(model: ir.Model) -> None:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if size + _GRAPH_BYTES > limits.ONNX_BYTES:
        raise InputError(
            f"the weights take {size / 1e9:.2f} GB, and one ONNX file holds under {limits.ONNX_BYTES / 1e9:.2f} GB; "
            "choose a lower --precision, or serve the bundle itself"
        )


def _dims(bundle: Bundle, nodes: int | None, module: bool) -> Dims:
    """The bundle's largest shape, or the cheapest that has so many nodes or variables."""
    axis = next((axis for axis in bundle.largest if not axis[-1].isdigit()), None)
    if nodes is None:
        return bundle.largest
    require(axis, "--nodes", nodes, "left out, since this model's items all have one size")
    most = bundle.largest[str(axis)] if module or axis != "nodes" else limits.NODES
    least = max(1, bundle.manifest.smallest.get(str(axis), 1))
    require(
        least <= nodes <= most,
        "--nodes",
        nodes,
        f"from {least} to {most}; for more, export again with a larger --max-nodes",
    )
    first = next(iter(bundle.codec.forms))
    holding = [b for b in bundle.manifest.buckets if b.form == first and b.dims[str(axis)] >= nodes]
    return (min(holding, key=lambda bucket: bucket.cost).dims if holding else bundle.largest) | {str(axis): nodes}


def _cases(bundle: Bundle, checkpoint: Checkpoint | None, bucket: Bucket, plain: Plain, report: Report) -> list[Case]:
    """The golden cases that fit the file. If the original is at hand, edge cases of the file's size are added."""
    golden = bundle.cases()
    fits = partial(holds, plain)
    cases = [case for case in golden if fits(case.item)]
    real = any(not case.edge for case in cases)
    if bucket.dims and checkpoint:
        invented = [] if real else invented_records(checkpoint.task, [bucket.dims], 32, np.random.default_rng(0))
        made = checkpoint.task.edge_cases([case.item for case in golden if not case.edge], [bucket.dims])
        edges = [Record(item, id=name, place=name) for name, item in made if fits(item)]
        new = make_cases(checkpoint, [record for record in invented if fits(record.item)], edges, report)
        new = [replace(case, reach=golden[0].reach) for case in new]
        return cases + [
            _like_its_kind(case, golden) for case in steady(checkpoint, new, np.array(bundle.manifest.spread))
        ]
    if not real:
        raise InputError("no golden case is that small, so the file could not be checked; raise --nodes")
    return cases


def _like_its_kind(case: Case, golden: Sequence[Case]) -> Case:
    """Export recorded no rounding error for this new case, so allow it the worst of the golden cases of its kind."""
    kin = [each.rounding for each in golden if each.edge == case.edge]
    rounding = {precision: max(each[precision] for each in kin) for precision in golden[0].rounding}
    return replace(case, rounding=rounding, invented=case.invented or golden[0].invented)


def _network(
    bundle: Bundle, checkpoint: Checkpoint | None, bucket: Bucket, precision: str
) -> tuple[ir.Model, Program | None]:
    """The network's ONNX graph for this bucket, and the program if the graph was just written from one."""

    def loaded(file: Path) -> ir.Model:
        return ir.from_proto(onnx.load(file))

    if bucket in bundle.manifest.buckets:
        return loaded(bundle.onnx_file(bucket, precision)), None
    if (file := bundle.path / any_shape_name(precision)).exists():
        require(
            not isinstance(bundle.codec, TensorCodec), "--batch", bucket.batch, "1, since this module has no program"
        )
        return specialise(loaded(file), bundle.codec.forms[bucket.form], bucket), None
    if lean := stored_writer(bundle, bucket, precision):
        return lean.write(bucket), lean.program
    if not checkpoint:
        raise InputError(
            f"the code of {bundle.checkpoint_manifest().module} needs its sizes as numbers, so it has been traced "
            "at the bundle's shapes alone; replace its loops over the batch or the nodes by tensor operations, "
            "and export it again"
        )
    int8 = calibrate(checkpoint, bundle.cases()) if precision == "int8" else {}  # Before format 3.
    return traced_writer(checkpoint, bucket.form, precision, int8).write(bucket), None
