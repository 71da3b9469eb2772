"""A sample of the data lacks the rare labels, and the weights of a label that no case has could be anything."""

import dataclasses
from collections import Counter
from functools import partial

import numpy as np
import pytest
from onnx import numpy_helper

from graphkiln.export import export
from graphkiln.runtime import FactorGraph, Graph, verify
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import dims_of
from graphkiln.train import GraphEncoding, PPGNConfig
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.decoding.golden import invented_rounds
from graphkiln.train.tasks.factors.task import FactorTask
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from support import ROOT, edit_manifest, edit_onnx, randomised, ring, weight_of

ENCODING = GraphEncoding("paper", tuple(range(20)), ("a", "b", "c"), Scaling.identity(2), degrees=4)


def exported(task, items, folder):
    write_checkpoint(Checkpoint(task, randomised(task.network())), folder / "c", force=False)
    export(folder / "c", items, out=folder / "b", buckets=2, batch=2)
    return folder / "b"


@pytest.fixture(scope="module")
def rare_labels(tmp_path_factory):
    """The data has one node label of 20, one edge label of 3, one degree of 4, and features that are always 0."""
    graphs = [ring(n, [0] * n) for n in (4, 4, 5, 9, 10)]
    graphs = [
        Graph(g.num_nodes, g.edges, g.node_labels, np.zeros((g.num_nodes, 2)), ["a"] * g.num_nodes) for g in graphs
    ]
    task = ClassificationTask(PPGNConfig(width=7, blocks=1, depth=1), ENCODING, (0, 1))
    return exported(task, graphs, tmp_path_factory.mktemp("rare"))


def columns_run_in_each_bucket(folder, tensor, monkeypatch):
    seen, honest = {}, OnnxRuntimeCpu.probe

    def probe(self, bucket):
        def run(items):
            seen.setdefault(bucket, set()).update(*(np.nonzero(item[tensor])[1].tolist() for item in items))
            return honest(self, bucket)(items)

        return run

    monkeypatch.setattr(OnnxRuntimeCpu, "probe", probe)
    assert verify(folder, "onnxruntime-cpu", threads=1).passed
    return [seen[bucket] for bucket in open_bundle(folder).manifest.buckets]


def test_every_channel_passes_through_every_bucket(rare_labels, monkeypatch):
    for columns in columns_run_in_each_bucket(rare_labels, "table", monkeypatch):
        assert columns == set(range(ENCODING.channels))


@pytest.mark.parametrize("channel", ["node label 17", "edge label c", "node feature 1", "degree 3"])
def test_wrong_weights_for_what_the_data_lacks_fail_in_any_one_bucket(rare_labels, copy, channel):
    def negate(graph):
        weight = numpy_helper.to_array(tensor := weight_of(graph, [7, ENCODING.channels])).copy()
        weight[:, ENCODING.channel_names.index(channel)] *= -1
        tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))

    name = open_bundle(rare_labels).manifest.buckets[-1].name
    edit_onnx(folder := copy(rare_labels), f"*{name}", negate)
    edit_manifest(folder)
    assert {failure.bucket for failure in verify(folder, threads=1).failures} == {name}


def test_a_factor_type_that_the_data_lacks_passes_through_every_bucket(tmp_path, monkeypatch):
    common = FactorType("common", Scaling(), Scaling(), 2)
    rare = dataclasses.replace(common, name="rare", features=Scaling.identity(2))
    task = FactorTask(FGNNConfig(width=4, layers=1), FactorCodec(Scaling.identity(1), (common, rare), (0, 1)))
    graphs = [FactorGraph(n, {"common": {"scopes": [[0, 1]]}}, np.arange(n)) for n in (3, 4, 8)]
    for columns in columns_run_in_each_bucket(exported(task, graphs, tmp_path), "features1", monkeypatch):
        assert columns == {0, 1, 2}


def asleep(checkpoint, cases, others):
    """The inputs of linear layers that are 0 in all `cases`, though a twentieth of the `others` wake them."""
    original, woken = Original(checkpoint), set()

    def note(name, layer, inputs):
        woken.update((name, int(k)) for k in inputs[0].flatten(0, -2).any(0).nonzero())

    def woken_by(item):
        woken.clear()
        original(item)
        return set(woken)

    for name in original.network.linear_layers(""):
        original.network.get_submodule(name).register_forward_pre_hook(partial(note, name))
    common = Counter(unit for item in others for unit in woken_by(item))
    return {unit for unit, count in common.items() if count > len(others) / 20}.difference(*map(woken_by, cases))


def test_a_decoders_cases_wake_what_other_receivers_wake(shipped_decoder):
    bundle = open_bundle(shipped_decoder)
    words = list(invented_rounds(bundle.codec.code, 1, 200, np.random.default_rng(7)))
    cases = [case.item for case in bundle.cases()]
    assert asleep(read_checkpoint(shipped_decoder), cases, words) == set()


def test_the_cases_for_one_family_of_models_wake_what_other_families_wake():
    rng, checkpoint = np.random.default_rng(7), read_checkpoint(ROOT / "artifacts/map")
    checkpoint.network.rounds, codec = 3, checkpoint.task.codec
    scopes = [(k, k + step) for step in (1, 4) for k in range(16 - step)]
    smooth = GraphicalModel((3,) * 16, (*scopes, *zip(range(16))), (*[np.eye(3)] * 27, *rng.normal(size=(16, 3))))
    dims = checkpoint.task.largest(dims_of(codec.forms["join"], codec.encode(smooth)), None)
    cases = [smooth, *(model for _, model in checkpoint.task.edge_cases([smooth], [dims]))]
    assert asleep(checkpoint, cases, list(checkpoint.task.mixed(dims, 60, rng))) == set()


@pytest.mark.slow
def test_invented_items_on_which_rounding_grows_do_not_fail_a_sound_export(tmp_path):
    """The shipped network repeats its layer 16 times, and on one invented item float32 is 2.8e-4 off."""
    assert all(report.passed for report in export(ROOT / "artifacts/map-paper", None, out=tmp_path / "b"))
    kept = [case for case in open_bundle(tmp_path / "b").cases() if case.name.startswith("invented item")]
    assert 112 <= len(kept) < 128
