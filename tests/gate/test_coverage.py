"""A sample of the data lacks the rare labels. The golden cases have them all, since an engine hides its weights."""

import dataclasses

import numpy as np
import pytest
from onnx import numpy_helper

from graphkiln.export import export
from graphkiln.runtime import FactorGraph, Graph, verify
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train import GraphEncoding, PPGNConfig
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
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


def test_the_golden_cases_have_every_channel(rare_labels):
    bundle = open_bundle(rare_labels)
    tables = np.concatenate([bundle.codec.encode(case.item)["table"] for case in bundle.cases()])
    assert tables.any(axis=0).all()


@pytest.mark.parametrize("channel", ["node label 17", "edge label c", "node feature 1", "degree 3"])
def test_wrong_weights_for_what_the_data_lacks_fail_on_the_cases_alone(rare_labels, copy, channel):
    def negate(graph):
        weight = numpy_helper.to_array(tensor := weight_of(graph, [7, ENCODING.channels])).copy()
        weight[:, ENCODING.channel_names.index(channel)] *= -1
        tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))

    edit_onnx(folder := copy(rare_labels), "*", negate)
    edit_manifest(folder)
    assert not verify(folder, "onnxruntime-cpu", threads=1).passed


def test_a_factor_type_that_the_data_lacks_is_in_the_golden_cases(tmp_path):
    common = FactorType("common", Scaling(), Scaling(), 2)
    rare = dataclasses.replace(common, name="rare", features=Scaling.identity(2))
    task = FactorTask(FGNNConfig(width=4, layers=1), FactorCodec(Scaling.identity(1), (common, rare), (0, 1)))
    graphs = [FactorGraph(n, {"common": {"scopes": [[0, 1]]}}, np.arange(n)) for n in (3, 4, 8)]
    cases = open_bundle(exported(task, graphs, tmp_path)).cases()
    assert np.concatenate([task.codec.encode(case.item)["features1"] for case in cases]).any(axis=0).all()


@pytest.mark.slow
def test_a_network_that_repeats_its_layer_16_times_is_exported(tmp_path):
    """Rounding grows in it, on some invented items and under some redrawn weights."""
    assert all(report.passed for report in export(ROOT / "artifacts/map-paper", None, out=tmp_path / "b"))
    assert not open_bundle(tmp_path / "b").manifest.untested
