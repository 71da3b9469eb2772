import itertools
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from graphkiln.export import build, export
from graphkiln.export.planning import plan_buckets, plan_shapes
from graphkiln.runtime import CheckFailed, load
from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.store.bundle import SHARED_WEIGHTS, open_bundle
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original
from support import ROOT, labelled_records, random_classifier, ring


def test_every_file_is_plain_onnx_in_which_every_dimension_is_a_constant(bundle):
    opened = open_bundle(bundle)
    files = sorted(bundle.glob("onnx/*.onnx"))
    assert len(files) == len(opened.manifest.buckets)
    for file in files:
        onnx.checker.check_model(file, full_check=True)
        model = onnx.load(file)
        del model.graph.value_info[:]  # Infer the shapes afresh, so as not to take the exporter's word.
        graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
        types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        produced = [name for node in graph.node for name in node.output]
        for name in [*produced, *(value.name for value in graph.input)]:
            assert types[name].HasField("shape"), name
            assert all(dim.dim_value > 0 for dim in types[name].shape.dim), name

        assert {node.domain for node in graph.node} == {""}
        assert not any(node.op_type.startswith(("Scatter", "If", "Loop", "Scan", "Shape")) for node in graph.node)
        assert [value.name for value in graph.output] == ["output"]
        assert {"block0", "block1"} <= set(produced)
        assert str(ROOT).encode() not in file.read_bytes()


def test_all_buckets_share_one_copy_of_the_weights(graph_bundle):
    weights = (graph_bundle / "checkpoint/weights.safetensors").stat().st_size
    assert (graph_bundle / "onnx/weights.bin").stat().st_size < 1.1 * weights
    for file in graph_bundle.glob("onnx/*.onnx"):
        inline = [tensor.raw_data for tensor in onnx.load(file, load_external_data=False).graph.initializer]
        assert sum(map(len, inline)) < 0.02 * weights


def test_every_buckets_session_reads_the_one_copy_of_the_weights(graph_bundle):
    """A session with a copy of its own would not see the change. The head, which is small, is such a copy."""
    with load(graph_bundle, "onnxruntime-cpu", threads=1) as model:
        backend, item = model._backend, model._backend.codec.encode(ring(3, [0] * 3))
        probes = {bucket: backend.probe(bucket) for bucket in backend.buckets if bucket.form == "colour"}
        assert len(probes) > 1
        np.frombuffer(backend._opened[SHARED_WEIGHTS], np.uint8)[:] = 0
        for bucket, probe in probes.items():
            assert not probe([backend.codec.convert(item, bucket.form)])["block1"].any()
    assert np.fromfile(graph_bundle / SHARED_WEIGHTS, np.uint8).any()


def test_an_export_that_fails_parity_leaves_the_old_bundle(
    decoder_checkpoint, decoder_bundle, alist, copy, monkeypatch
):
    out, honest = copy(decoder_bundle), Original.__call__
    before = open_bundle(out).digest
    monkeypatch.setattr(Original, "__call__", lambda self, item: honest(self, item) + 0.01)
    with pytest.raises(CheckFailed, match="no bundle was written"):
        export(decoder_checkpoint, alist, out=out, batch=1, force=True)
    assert open_bundle(out).digest == before
    assert list(out.parent.iterdir()) == [out]


def test_tensorrt_rtx_builds_an_engine_for_each_bucket_that_it_routes_to(bundle, copy):
    pytest.importorskip("tensorrt_rtx")
    folder = copy(bundle)
    build(folder, "tensorrt-rtx")
    engines = {file.stem: file.stat().st_size for file in folder.glob("engines/*/*.engine")}
    assert set(engines) == {bucket.name for bucket in open_bundle(folder).manifest.buckets if bucket.form != "colour"}
    assert min(engines.values()) > 1000


def area(dims):
    return dims["a"] ** 2 + 10 * dims["b"]


def total_cost(sizes, shapes):
    return sum(min((area(s) for s in shapes if s["a"] >= d["a"] and s["b"] >= d["b"]), default=np.inf) for d in sizes)


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_holds_every_item_and_is_close_to_the_best_by_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes = [{"a": int(a), "b": int(b)} for a, b in rng.geometric(0.45, (40, 2)).clip(max=6)]
    grid = [{"a": a, "b": b} for a in range(1, 7) for b in range(1, 7)]
    best = min(total_cost(sizes, shapes) for shapes in itertools.combinations(grid, 3))
    planned = plan_shapes(sizes, area, 3)
    assert len(planned) <= 3
    assert total_cost(sizes, planned) <= 1.1 * best


def test_a_form_that_is_never_cheaper_gets_no_buckets():
    sizes = {"dense": [{"a": 3, "b": 1}], "colour": [{"a": 3, "b": 1}]}
    task = SimpleNamespace(
        cost=lambda form, dims: area(dims) + (form == "colour"), rounded=lambda _, dims: dims, grown=lambda *_: None
    )
    buckets = plan_buckets(sizes, {"a": 9, "b": 9}, task, 4, 8)
    assert [(b.form, b.batch, b.dims["a"]) for b in buckets] == [("dense", 1, 3), ("dense", 1, 9), ("dense", 8, 3)]


@pytest.mark.parametrize("style", ["paper", "authors"])
def test_dense_buckets_are_even_and_one_more_node_never_costs_three_times_as_much(style):
    graphs = [record.item for record in labelled_records()]
    task = random_classifier(graphs, style, width=400).task
    encoded = [Forms(task.codec, task.codec.encode(graph)) for graph in graphs]
    sizes = {form: [item[form][1] for item in encoded] for form in task.codec.forms}
    singles = [b for b in plan_buckets(sizes, task.largest({"nodes": 24}, 121), task, 16, 1) if b.batch == 1]
    dense = [bucket for bucket in singles if bucket.form == "dense"]
    assert dense[-1].dims["nodes"] == 122
    assert all(bucket.dims["nodes"] % 2 == 0 for bucket in dense)
    assert max(above.cost / below.cost for below, above in itertools.pairwise(dense)) < 2.5
    rings = (Forms(task.codec, task.codec.encode(ring(n, [0] * n))) for n in range(6, 123))
    costs = [min(bucket.cost for bucket in singles if item.fits(bucket)) for item in rings]
    assert max(above / below for below, above in itertools.pairwise(costs)) < 3


def test_factor_graphs_get_buckets_in_geometric_steps_too():
    task = read_checkpoint(ROOT / "tests/formats/772a917/factor-graph/model.kiln").task
    seen = open_bundle(ROOT / "tests/formats/772a917/factor-graph/model.kiln").manifest.buckets[0].dims
    buckets = plan_buckets({"tables": [seen]}, task.largest(seen, 1000), task, 16, 1)
    costs = []
    for n in range(seen["variables"], 1001):
        like = seen | {axis: seen[axis] * n // seen["variables"] for axis in seen if axis[:3] in ("var", "fac")}
        costs.append(1e7 + min(bucket.cost for bucket in buckets if bucket.holds(like)))  # With a call's own cost.
    assert max(above / below for below, above in itertools.pairwise(costs)) < 3
    assert costs[-1] < buckets[-1].cost
