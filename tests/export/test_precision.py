import dataclasses

import numpy as np
import onnx
import pytest
import torch

from graphkiln.export import build, export
from graphkiln.export.cases.choice import make_cases
from graphkiln.export.onnx.int8 import calibrate
from graphkiln.runtime import BackendUnavailable, CheckFailed, GraphkilnWarning, load, verify
from graphkiln.runtime.parity.comparison import compare, measure_spread
from graphkiln.runtime.parity.criteria import judge, wrong_cases
from graphkiln.runtime.progress import silent
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.golden import Case
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.original import Original
from support import ROOT, random_classifier, random_graph, real_data, ring

LOWER = ("fp16", "bf16", "int8")


@pytest.fixture(scope="module", params=["ppgn", "fgnn"])
def lowered(request, tmp_path_factory, decoder_checkpoint, alist):
    """A bundle in all three lower precisions. PPGN's has both forms."""
    folder = tmp_path_factory.mktemp("lowered")
    if request.param == "fgnn":
        export(decoder_checkpoint, alist, out=folder / "b", precision=LOWER, batch=1)
        return folder / "b"
    graphs = [ring(n, [k] * n) for n in range(14, 24) for k in range(3)]
    write_checkpoint(random_classifier(graphs, width=96, blocks=1), folder / "c", force=False)
    export(folder / "c", graphs, out=folder / "b", precision=LOWER, buckets=1, batch=1)
    assert {bucket.form for bucket in open_bundle(folder / "b").manifest.buckets} == {"dense", "colour"}
    return folder / "b"


@pytest.mark.slow
def test_the_precision_is_in_the_file_while_the_ends_stay_fp32(lowered):
    kinds = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16, "int8": onnx.TensorProto.INT8}
    for file in lowered.glob("onnx/[!a]*.onnx"):  # Not any-shape-int8.
        onnx.checker.check_model(file, full_check=True)
        graph, kind = onnx.load(file, load_external_data=False).graph, kinds[file.name[:4]]
        assert {tensor.data_type for tensor in graph.initializer if len(tensor.dims) >= 2} >= {
            kind,
            onnx.TensorProto.FLOAT,
        }
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        ends = ["output", *(node.output[0] for node in graph.node if node.op_type == "LayerNormalization")]
        assert {types[name] for name in ends} == {onnx.TensorProto.FLOAT}
        assert any(node.op_type == "QuantizeLinear" for node in graph.node) == file.name.startswith("int8")


@pytest.mark.slow
@pytest.mark.parametrize("precision", LOWER)
def test_tensorrt_rtx_builds_every_lower_precision(lowered, precision, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    built = build(lowered, "tensorrt-rtx", precision=precision, engine_dir=tmp_path)
    assert built.engines == sum(bucket.form != "colour" for bucket in open_bundle(lowered).manifest.buckets)
    assert min(built.layers.values()) > 5


@pytest.mark.slow
def test_a_backend_says_which_precision_it_cannot_run_or_only_emulates(lowered):
    assert verify(lowered, "onnxruntime-cpu", precision="int8").passed
    with pytest.warns(GraphkilnWarning, match="only emulates fp16"):
        assert verify(lowered, "onnxruntime-cpu").passed
    with pytest.raises(BackendUnavailable, match="no CPU kernels for bf16"):
        load(lowered, "onnxruntime-cpu", precision="bf16")
    with pytest.raises(BackendUnavailable, match="int8"):
        build(lowered, "inductor-cpu", precision="int8")


@pytest.mark.slow
def test_a_network_that_overflows_fp16_only_on_the_largest_graph_is_refused(tmp_path):
    """The product is n times 60 times 60, which passes 65,504 at 19 nodes. The data stops at 16."""
    graphs = [ring(n) for n in range(4, 17)]
    checkpoint = random_classifier(graphs, width=2, blocks=1)
    block = checkpoint.network.blocks[0]
    with torch.no_grad():
        for mlp in (block.m1, block.m2):
            mlp[1].weight.zero_()
            mlp[1].bias.fill_(60)
        block.m4_product.weight.fill_(2**-10)
    write_checkpoint(checkpoint, tmp_path / "c", force=False)
    assert export(tmp_path / "c", graphs, out=tmp_path / "fits", precision="fp16", max_nodes=18, buckets=1)[0].passed
    with pytest.raises(CheckFailed, match=r"parity failed in fp16(.|\n)*20 nodes.*block0 holds NaN or infinity"):
        export(tmp_path / "c", graphs, out=tmp_path / "b", precision="fp16", buckets=1)
    assert not (tmp_path / "b").exists()


def cancelling(blocks):
    """In those blocks, m1 and m2 take small differences of large values, which rounding drowns."""
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n) for n in [6, 7, 8, 9] * 8]
    checkpoint = random_classifier(graphs, width=16, blocks=2, sum_scale=0.2)
    with torch.no_grad():
        for block in blocks:
            for first, second in (checkpoint.network.blocks[block].m1, checkpoint.network.blocks[block].m2):
                first.bias[:] = 300
                second.weight[:, 1::2] = -second.weight[:, ::2]
    return checkpoint, graphs


def cases_of(checkpoint, graphs):
    return make_cases(checkpoint, [Record(graph, id=k) for k, graph in enumerate(graphs)], [], silent)


def test_int8_has_a_scale_for_each_channel(monkeypatch):
    """A few channels are made large and their readers small. That changes nothing in fp32."""

    def error():
        cases, original = cases_of(checkpoint, graphs), Original(checkpoint, "float32")
        for name, layer in calibrate(checkpoint, cases).items():
            original.network.set_submodule(name, layer)
        errors = [np.abs(original(case.item) - case.expected) for case in cases]
        return np.mean(errors / measure_spread(checkpoint.task.codec, cases))

    monkeypatch.setattr("graphkiln.export.onnx.int8._AIM", np.inf)
    checkpoint, graphs = cancelling([])
    assert 1e-4 < (before := error()) < 0.05
    with torch.no_grad():
        for first, second in (mlp for block in checkpoint.network.blocks for mlp in (block.m1, block.m2)):
            first.weight[:4] *= 10
            first.bias[:4] *= 10
            second.weight[:, :4] /= 10
    assert error() < 1.5 * before


def test_the_layers_that_int8_hurts_most_stay_in_fp32():
    checkpoint, graphs = cancelling([1])
    bulk, lowered = checkpoint.network.bulk_layers(), calibrate(checkpoint, cases_of(checkpoint, graphs))
    assert {"blocks.1.m1.1", "blocks.1.m2.1"} <= set(bulk) - set(lowered)
    assert 2 * len(lowered) >= len(bulk)


@pytest.mark.slow
def test_an_int8_model_that_no_backend_runs_well_is_refused_with_the_figures(tmp_path, monkeypatch):
    checkpoint, graphs = cancelling([0, 1])
    write_checkpoint(checkpoint, tmp_path / "c", force=False)
    monkeypatch.setattr("graphkiln.export.onnx.int8._AIM", np.inf)
    with pytest.raises(CheckFailed, match=r"(?s)int8 on onnxruntime-cpu.*mean error is \d+.*int8 on native-cpu"):
        export(tmp_path / "c", graphs, out=tmp_path / "b", precision="int8", buckets=1, batch=1)
    assert not (tmp_path / "b").exists()


def deviations(codec, flipped, *, labelled=True, trained=True):
    """1,000 items on which the original errs 10 times, and the bundle `flipped` times more."""
    found = []
    for k in range(1000):
        truth = k % 2
        said = 1 - truth if k < 10 else truth if trained else 0
        case = Case(str(k), None, np.eye(2)[said], codec.classes[truth] if labelled else None)
        found.append(compare(codec, np.ones(2), case, np.eye(2)[1 - said] if k >= 1000 - flipped else case.expected))
    return found


def test_the_budget_is_on_the_tasks_error_and_agreement_is_only_the_fallback(graph_bundle):
    codec, costs = open_bundle(graph_bundle).codec, [1] * 1000

    def verdict(flipped, budget=0.02, **kind):
        return judge(codec, "int8", deviations(codec, flipped, **kind), costs, budget)

    assert not verdict(0).complaints
    assert "error_rate is 0.015 and the original's 0.01" in verdict(5).complaints[0]
    assert not verdict(5, budget=0.6).complaints
    for kind, excuse in (({"labelled": False}, "no labels"), ({"trained": False}, "trivial answer")):
        assert excuse in verdict(5, **kind).criterion
        assert not verdict(5, **kind).complaints
        assert "98.90% of the decisions agree" in verdict(11, **kind).complaints[0]


def test_the_largest_items_must_keep_the_budget_by_themselves(graph_bundle):
    codec = open_bundle(graph_bundle).codec
    [complaint] = judge(codec, "int8", deviations(codec, 5), list(range(1000)), 0.6).complaints
    assert complaint.startswith("on the largest items")
    [*_, flipped] = deviations(codec, 1)
    edge = dataclasses.replace(flipped, case=dataclasses.replace(flipped.case, edge=True))
    assert list(wrong_cases("int8", [flipped, edge], one_bucket=False)) == [edge]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data"), [("mutag", "graphs/benchmark/MUTAG.zip"), ("ldpc", "ldpc/96.3.963.alist")])
def test_each_shipped_checkpoint_passes_in_a_lower_precision(name, data, tmp_path):
    [report] = export(
        ROOT / "artifacts" / name, real_data(data), out=tmp_path / "b", precision="fp16", buckets=2, batch=1
    )
    assert report.passed
    assert report.criterion.startswith("task error")
