"""Training's kernels, against PyTorch's autograd on the dense form in float64."""

import copy
import json

import numpy as np
import pytest
import torch

from graphkiln.runtime import GraphkilnWarning
from graphkiln.runtime.readers.text.records import Record
from graphkiln.train import train
from graphkiln.train.data.batches import Collator, to_torch
from graphkiln.train.networks.ppgn.joined import kernels
from graphkiln.train.recipe import load_recipe
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from graphkiln.train.tasks.graphs.joining import Joining
from support import random_classifier, random_graph, ring

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not kernels.library(), reason="installed without a compiler")]


def graphs_of(*sizes):
    return [random_graph(np.random.default_rng(n), n, loops=True) for n in sizes]


def joined(task, graphs):
    collator = Joining(task.codec, "colour", task.cost)
    return collator.passes([collator.encode(Record(graph)) for graph in graphs])


def answers_and_gradients(network, inputs):
    outputs = network(inputs)
    weights = torch.arange(outputs.numel()).view_as(outputs).cos()
    return outputs, *torch.autograd.grad((outputs * weights).sum(), list(network.parameters()))


def require_the_dense_forms(graphs, **settings):
    checkpoint = random_classifier(graphs, **settings)
    task, network = checkpoint.task, checkpoint.network
    [batch], dense = joined(task, graphs), Collator(task.codec, "dense", task.cost)
    inputs = to_torch(dense.layout, [dense.tensors(each.record.item) for each in batch.examples], "float64")
    wanted = answers_and_gradients(copy.deepcopy(network).double(), inputs)
    for ours, theirs in zip(answers_and_gradients(network, batch.inputs), wanted, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-4 * max(1, theirs.abs().max().item()))


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("pooling", ["max", "sum", "mean"])
@pytest.mark.parametrize("normalise", [False, True])
def test_joined_graphs_have_the_dense_answers_and_gradients(lanes, pooling, normalise, monkeypatch):
    monkeypatch.setattr(kernels, "MOST_LANES", lanes)
    settings = {"pooling": pooling, "normalise": normalise, "sum_scale": 0.3, "epsilon": 1e-2}
    require_the_dense_forms([*graphs_of(1, 2, 4, 9, 14), ring(7, [0] * 7)], width=(21, 112, 48), **settings)


def test_a_lone_node_has_the_dense_answers_and_gradients():
    require_the_dense_forms(graphs_of(1, 2, 5), width=16, normalise=True, epsilon=1e-2, lone_nodes=True)


@pytest.mark.parametrize("form", ["auto", "dense"])
def test_the_default_recipe_tells_graphs_of_one_node_apart(form, tmp_path):
    lines = [{"num_nodes": 1, "edges": [], "node_labels": [k % 2], "target": k % 2} for k in range(40)]
    (file := tmp_path / "lone.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = train("graph-classification", file, out=tmp_path / "out", settings={"epochs": 15, "form": form})
    assert run.training["scores"]["test"]["error_rate"] == 0


@pytest.mark.parametrize(("room", "features", "form"), [(1e9, 3, "colour"), (1e5, 3, "dense"), (1e3, 0, "colour")])
def test_colours_that_fill_the_memory_must_save_arithmetic(room, features, form, tmp_path, monkeypatch):
    rng, line = np.random.default_rng(0), {"num_nodes": 60, "edges": np.asarray(ring(60).edges).tolist()}
    own = [{"node_features": rng.normal(size=(60, features)).tolist()} if features else {} for _ in range(10)]
    lines = [line | each | {"target": k % 2} for k, each in enumerate(own)]
    (file := tmp_path / "rings.jsonl").write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr("graphkiln.train.tasks.graphs.task._FEW_COLOUR_BYTES", room)
    recipe = load_recipe("graph-classification", {"device": "cpu"})
    assert ClassificationTask.prepare(recipe.model, recipe.data, recipe.train, file).batches.collator.form == form


def test_a_product_that_is_too_large_for_the_cache_is_made_in_bands():
    require_the_dense_forms(graphs_of(90), width=3, blocks=2, pooling="mean", sum_scale=0.05)


def test_a_share_of_a_pass_has_the_answers_of_its_items():
    checkpoint = random_classifier(graphs := graphs_of(3, 4, 5, 6, 7), width=4)
    [batch], own = joined(checkpoint.task, graphs), slice(1, None, 2)
    torch.testing.assert_close(checkpoint.network(batch.part(own).inputs), checkpoint.network(batch.inputs)[own])


def test_a_nan_reaches_the_answer_through_a_maximum():
    checkpoint = random_classifier(graphs := graphs_of(6, 5), width=4, blocks=1)
    [batch] = joined(checkpoint.task, graphs)
    batch.inputs["table"][1] = torch.nan
    assert checkpoint.network(batch.inputs).isnan().any(dim=1).tolist() == [True, False]


def test_threads_change_no_bit_of_the_kernels_results():
    checkpoint = random_classifier(graphs := graphs_of(*range(3, 30, 2)), width=16, normalise=True)
    [batch] = joined(checkpoint.task, graphs)
    alone = checkpoint.network.trace(batch.inputs)[1]
    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, checkpoint.network.trace(batch.inputs)[1], alone))
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("bf16", [False, True])
def test_training_without_the_kernels_says_so_and_learns_the_same(bf16, graph_file, tmp_path, monkeypatch):
    def losses(name):
        settings = {"width": 16, "blocks": 2, "epochs": 2, "bf16": bf16, "limit": 20, "learning_rate": 1e-3}
        run = train("graph-classification", graph_file, out=tmp_path / name, settings=settings)
        return [epoch["train_loss"] for epoch in run.training["history"]]

    ours = losses("with")
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    monkeypatch.setattr("graphkiln.train.tasks.graphs.task.library", kernels.library.__wrapped__)
    with pytest.warns(GraphkilnWarning, match="more slowly"):
        assert losses("without") == pytest.approx(ours, rel=0.05 if bf16 else 1e-3)
