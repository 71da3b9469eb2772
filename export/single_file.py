"""From a bundle to one verified ONNX file that needs none of our code."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from graphkiln.export.cases.choice import invented_records, make_cases
from graphkiln.export.cases.steadiness import steady
from graphkiln.export.onnx.int8 import calibrate
from graphkiln.export.onnx.plain_inputs import PlainInputs, plain_inputs
from graphkiln.export.onnx.plain_tensors import PlainTensors
from graphkiln.export.onnx.traced import specialise, taps, to_onnx
from graphkiln.export.onnx.writers import stored_writer, traced_writer
from graphkiln.export.static import capture_at
from graphkiln.runtime import limits
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.backends.onnxruntime.emulation import emulated
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.errors import CheckFailed, GraphkilnWarning, InputError
from graphkiln.runtime.parity.check import ParityReport, check_parity
from graphkiln.runtime.parity.comparison import FP32_TOLERANCE
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.store.bundle import OUTPUT, Bucket, Bundle, any_shape_name, open_bundle
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.store.verdicts import checker_of_files
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.graphs.properties import AssayCodec, PropertyCodec
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.runtime.tasks.tensors import Dims, Tensors, corner, dims_of, pad
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint

_UNSCALED, _SCALED = "unscaled", "plain.outputs"
_GRAPH_BYTES = 1 << 24  # Kept free for all but the weights.
_ROUNDING = 8 * np.finfo(np.float32).eps  # Of the largest term: what the scaling's few float32 operations may lose.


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
    dims, codec = _dims(bundle, nodes, checkpoint is None), bundle.codec
    plain = (
        PlainTensors(codec, dims, bundle.manifest.smallest)
        if isinstance(codec, TensorCodec)
        else plain_inputs(codec, dims)
    )
    bucket = Bucket(next(iter(bundle.codec.forms)), batch, plain.dims, 0.0)
    _require_one_file(ir.load(bundle.onnx_file(bundle.manifest.buckets[0], precision)))
    cases = _cases(bundle, checkpoint, bucket, plain, report)

    report("writing the file", 0, 1)
    model = _joined(plain, _network(bundle, checkpoint, bucket, precision), bucket)
    _require_one_file(model)
    metadata = _metadata(bundle, plain, precision)
    model.metadata_props.update({key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()})
    with publish(out, force=force, folder=False) as draft:
        draft.write_bytes(ir.to_proto(model).SerializeToString())
        onnx.checker.check_model(draft)
        report("verifying", 0, 1)
        runner = _Runner(bundle, precision, draft, plain, batch)
        parity = check_parity(runner, cases).require("so no file was written")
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


def _cases(
    bundle: Bundle, checkpoint: Checkpoint | None, bucket: Bucket, plain: PlainInputs, report: Report
) -> list[Case]:
    """The golden cases that fit; and if the original is at hand, the corner cases of a size that they lack."""
    codec, golden = bundle.codec, bundle.cases()

    def fits(item: Any) -> bool:
        return bucket.holds(dims_of(codec.forms[bucket.form], codec.encode(codec.accept(item))))

    cases = [case for case in golden if fits(case.item) and plain.arrays(case.item)]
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
    """Export has not met this case, so it may round as the worst golden one of its kind did."""
    kin = [each.rounding for each in golden if each.edge == case.edge]
    rounding = {precision: max(each[precision] for each in kin) for precision in golden[0].rounding}
    return replace(case, rounding=rounding, invented=case.invented or golden[0].invented)


def _output_shape(plain: PlainInputs, batch: int) -> tuple[int, ...]:
    return tuple(plain.codec.results(np.zeros((batch, *plain.codec.output.shape(plain.dims)))).shape)


def _network(bundle: Bundle, checkpoint: Checkpoint | None, bucket: Bucket, precision: str) -> ir.Model:
    def loaded(file: Path) -> ir.Model:
        return ir.from_proto(onnx.load(file))

    if bucket in bundle.manifest.buckets:
        return loaded(bundle.onnx_file(bucket, precision))
    if (file := bundle.path / any_shape_name(precision)).exists():
        require(
            not isinstance(bundle.codec, TensorCodec), "--batch", bucket.batch, "1, since this module has no program"
        )
        return specialise(loaded(file), bundle.codec.forms[bucket.form], bucket)
    if lean := stored_writer(bundle, bucket, precision):
        return lean.write(bucket)
    if not checkpoint:
        raise InputError(
            f"the code of {bundle.checkpoint_manifest().module} needs its sizes as numbers, so it has been traced "
            "at the bundle's shapes alone; replace its loops over the batch or the nodes by tensor operations, "
            "and export it again"
        )
    int8 = calibrate(checkpoint, bundle.cases()) if precision == "int8" else {}  # Before format 3.
    return traced_writer(checkpoint, bucket.form, precision, int8).write(bucket)


class _Front(nn.Module):
    """Plain inputs -> the network's, and then the scale, the offset and the mask of its output."""

    def __init__(self, plain: PlainInputs, bucket: Bucket) -> None:
        super().__init__()
        self.plain, self.bucket, self.inner = plain, bucket, plain.codec.forms[bucket.form]
        self.scale = nn.Buffer(torch.tensor(plain.codec.scale, dtype=torch.float32))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, offset, real = self.plain(dict(zip(self.plain.layout, tensors, strict=True)))
        absent = {name: spec for name, spec in self.inner.items() if name not in inputs}
        inputs |= {
            name: torch.from_numpy(x) for name, x in pad(absent, [], self.bucket.dims, self.bucket.batch).items()
        }
        last = offset, torch.ones(1) > 0 if real is None else real
        return tuple(x.clone() for x in (*(inputs[name] for name in self.inner), self.scale, *last, torch.zeros(1)))


def _joined(plain: PlainInputs, network: ir.Model, bucket: Bucket) -> ir.Model:
    model = to_onnx(capture_at(_Front(plain, bucket).eval(), plain.layout, bucket), list(plain.layout), None)
    graph, inner = model.graph, network.graph
    for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        value.name = f"plain.{value.name}"
    for node in graph:
        node.name = f"plain.{node.name}"
    *encoded, scale, offset, real, zero = graph.outputs
    for ours, theirs in zip(encoded, inner.inputs, strict=True):
        theirs.replace_all_uses_with(ours)
    nodes, weights, raw = list(inner), list(inner.initializers.values()), inner.outputs.pop()
    inner.remove(nodes)
    inner.initializers.clear()
    raw.name = _UNSCALED
    for value in weights:
        graph.register_initializer(value)
    tape = ir.tape.Tape(graph)
    graph.extend(nodes)
    scaled = tape.op("Add", [tape.op("Where", [real, tape.op("Mul", [raw, scale]), zero]), offset])
    scaled.name, scaled.shape, scaled.type = _SCALED, raw.shape, raw.type
    if isinstance(plain, PlainTensors):
        outputs = list(plain.split(tape, scaled, bucket.batch))
    else:
        outputs = [output := tape.op("Identity", [_results(plain.codec, tape, scaled)])]
        output.name, output.shape, output.type = OUTPUT, ir.Shape(_output_shape(plain, bucket.batch)), raw.type
    graph.outputs[:], graph.name = outputs, bucket.form
    common.NameFixPass()(model)
    common.RemoveUnusedNodesPass()(model)
    return model


def _results(codec: Codec, tape: ir.tape.Tape, outputs: ir.Value) -> ir.Value:
    """`codec.results`, as operators."""

    def constant(value: Any, dtype: str = "int64") -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, dtype))})

    if isinstance(codec, AssayCodec):  # A sigmoid may turn NaN into a probability, so that is added again.
        outputs = tape.op("Add", [tape.op("Sigmoid", [outputs]), tape.op("Sub", [outputs, outputs])])
    if not isinstance(codec, PropertyCodec) or codec.members == 1:
        return outputs
    each, axis = tape.op("Reshape", [outputs, constant([0, codec.members, len(codec.targets)])]), constant([1])
    mean = tape.op("ReduceMean", [each, axis])
    squares = tape.op("ReduceSumSquare", [tape.op("Sub", [each, mean]), axis])
    spread = tape.op("Sqrt", [tape.op("Div", [squares, constant(codec.members - 1, "float32")])])
    return tape.op("Flatten", [tape.op("Concat", [mean, spread], {"axis": 2})])


def _metadata(bundle: Bundle, plain: PlainInputs, precision: str) -> dict[str, Any]:
    codec = bundle.codec
    found = {
        "task": codec.name,
        "precision": precision,
        "classes": getattr(codec, "classes", None),
        "targets": [{"name": target.name, "unit": target.unit} for target in getattr(codec, "targets", ())],
        "outputs": getattr(codec, "result_names", None),
        "members": getattr(codec, "members", 1),
        **plain.metadata,
        **bundle.hashes,
    }
    return {key: value for key, value in found.items() if value}


class _Runner(Backend):
    """The file, as another program would run it.

    Parity is held on the network's output before its scaling, since float32 cannot hold a large offset and a small
    spread together. The file's own output must then be what `predict` makes of that, to float32's rounding.
    """

    name = "onnxruntime-cpu"

    def __init__(self, bundle: Bundle, precision: str, file: Path, plain: PlainInputs, batch: int) -> None:
        super().__init__(bundle, precision, None)
        self.plain, self.batch, self.rounding = plain, batch, 0.0
        self.largest = plain.dims
        data = emulated(ir.load(file)) if precision in ("fp16", "bf16") else file.read_bytes()
        options = ort.SessionOptions()
        options.log_severity_level = 3
        data += taps((_SCALED, _UNSCALED))
        self.session = ort.InferenceSession(data, options, providers=["CPUExecutionProvider"])

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return OnnxRuntimeCpu.identify()

    def answer(self, items: Sequence[Any]) -> list[np.ndarray | InputError]:
        answers: list[np.ndarray | InputError] = []
        for start in range(0, len(items), self.batch):
            own = [self.codec.accept(item) for item in items[start : start + self.batch]]
            feeds = pad(self.plain.layout, [self.plain.arrays(item) or {} for item in own], self.plain.dims, self.batch)
            if isinstance(plain := self.plain, PlainTensors):
                outputs = self.session.run(list(plain.outputs), feeds)
                answers += [
                    plain.joined(rows, item.sizes).astype(float) for item, *rows in zip(own, *outputs, strict=False)
                ]
                continue
            outputs = self.session.run([OUTPUT, _SCALED, _UNSCALED], feeds)
            for item, results, output, raw in zip(own, *outputs, strict=False):
                answers.append(exact := self.codec.finish(item, self.encode(item)[1], raw))
                self._require_scaled(output[corner(exact.shape)], exact, self.codec.offset(item))
                self._require_results(results, output)
        return answers

    def _require_scaled(self, output: np.ndarray, exact: np.ndarray, offset: np.ndarray | float) -> None:
        spread, error = np.array(self.bundle.manifest.spread), np.abs(output - exact)[np.isfinite(exact)]
        allowed = (_ROUNDING * np.maximum(np.abs(exact), np.abs(offset)) + FP32_TOLERANCE * spread)[np.isfinite(exact)]
        if not (error <= allowed).all():
            raise CheckFailed(f"the file scales an output {error.max():.3g} away from predict's, so it was not written")
        self.rounding = max(self.rounding, float(np.nan_to_num(np.abs(output - exact) / spread).max()))

    def _require_results(self, results: np.ndarray, output: np.ndarray) -> None:
        exact = self.codec.results(output.astype(np.float64))
        allowed = _ROUNDING * max(np.abs(output).max(), np.abs(exact).max())
        if np.isfinite(allowed) and not (error := np.abs(results - exact).max()) <= allowed:
            raise CheckFailed(f"the file gives a result {error:.3g} away from predict's, so it was not written")

    def run_encoded(self, items: Sequence[Tensors]) -> Sequence[np.ndarray]:
        raise NotImplementedError("the file has its own encoder")

    def warmup(self) -> None:
        return None
