"""A sample of the data lacks the rare labels, and the weights of a label that no case has could be anything."""

import dataclasses

import numpy as np
import pytest
from onnx import numpy_helper

from graphkiln.export import export
from graphkiln.runtime import FactorGraph, Graph, verify
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train import GraphEncoding, PPGNConfig
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.tasks.factors.task import FactorTask
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from support import edit_manifest, edit_onnx, randomised, ring, weight_of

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
    seen, honest = {}, OnnxRuntimeCpu.run

    def run(self, bucket, items):
        seen.setdefault(bucket, set()).update(*(np.nonzero(item[tensor])[1].tolist() for item in items))
        return honest(self, bucket, items)

    monkeypatch.setattr(OnnxRuntimeCpu, "run", run)
    assert verify(folder, "onnxruntime-cpu", threads=1).passed
    return [seen[bucket] for bucket in open_bundle(folder).manifest.buckets]


def test_every_channel_passes_through_every_bucket(rare_labels, monkeypatch):
    for columns in columns_run_in_each_bucket(rare_labels, "table", monkeypatch):
        assert columns == set(range(ENCODING.channels))


@pytest.mark.parametrize("channel", ["node label 17", "edge label c", "node feature 1", "degree 3"])
def test_wrong_weights_for_what_the_data_lacks_fail_in_any_one_bucket(rare_labels, copy, channel):
    def negate(graph):
        weight = numpy_helper.to_array(tensor := weight_of(graph, [ENCODING.channels, 7])).copy()
        weight[ENCODING.channel_names.index(channel)] *= -1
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
