"""PPGN's heads for nodes and pairs, and its parts as a library."""

import json

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from graphkiln import train as kiln
from graphkiln.export import export
from graphkiln.runtime import Graph, InputError, load, read_factor_graphs, read_graphs
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.graphs.nodes_and_pairs import NodeClassificationCodec
from graphkiln.train.checkpoint import read_checkpoint
from own_modules import factor_graphs
from support import LONG, RELEASE, random_graph, randomised


def write(file, label, count=60):
    rng, lines = np.random.default_rng(0), []
    for _ in range(count):
        graph = random_graph(rng, int(rng.integers(4, 8)), labels=0, density=0.5)
        adjacency = np.zeros((graph.num_nodes,) * 2)
        adjacency[tuple(graph.edges.T)] = adjacency[tuple(graph.edges.T[::-1])] = 1
        target = label(adjacency).astype(object)
        target[0] = None
        lines.append(
            json.dumps({"num_nodes": graph.num_nodes, "edges": graph.edges.tolist(), "target": target.tolist()})
        )
    file.write_text("\n".join(lines))
    return file


# Each is about triangles or common neighbours, which message passing cannot count.
LABELS = {
    "node-classification": lambda a: np.where(np.diag(a @ a @ a) > 0, "in a triangle", "in none"),
    "node-regression": lambda a: np.column_stack([np.diag(a @ a @ a) / 2, 100 + a.sum(1)]),
    "pair-classification": lambda a: (a @ a > 0).astype(int),
    "pair-regression": lambda a: a @ a,
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", LABELS)
def test_a_recipe_learns_and_its_bundle_answers_for_each(cli, recipe, tmp_path):
    data = write(tmp_path / "graphs.jsonl", LABELS[recipe])
    settings = {"width": 16, "blocks": 2, "depth": 1, "epochs": 25, "learning_rate": 0.02, "warmup_steps": 0}
    kiln.train(recipe, data, out=tmp_path / "c", settings=settings | {"test": 0.25})
    model, trivial = (
        score["metrics"] for score in cli("evaluate", tmp_path / "c", "--data", data, "--json").json["scores"]
    )
    assert all(model[name] < trivial[name] / 2 for name in model if name.startswith(("mae", "error")))
    if recipe != "pair-classification" and not LONG:
        return
    export(tmp_path / "c", data, out=tmp_path / "b", buckets=1, batch=2)
    trained, graphs = kiln.load_checkpoint(tmp_path / "b"), read_graphs(data)
    wanted = trained.network(kiln.collate(graphs[:1], trained.encoding))[0].detach().numpy()
    row = json.loads(cli("predict", tmp_path / "b", data, "--json").out.splitlines()[0])
    if trained.classes:
        assert row["class"] == np.array(trained.classes)[wanted.argmax(-1)].tolist()
    for k, target in enumerate(trained.targets or ()):
        np.testing.assert_allclose(row[target.name], wanted[..., k] * target.deviation + target.mean, atol=1e-4)
    assert len(cli("predict", tmp_path / "b", data).out.splitlines()) == 1 + len(graphs)
    with load(tmp_path / "b") as served:
        assert [len(x) for x in served.predict(graphs)] == [len(labels) for labels in graphs.labels()]


@pytest.mark.parametrize("target", [[1, 2], 1, [[1], [2, 3], [4]], [[[1]], [[2]], [[3]]]])
@pytest.mark.parametrize("recipe", LABELS)
def test_labels_of_another_shape_are_refused(recipe, target, tmp_path):
    (tmp_path / "g.jsonl").write_text(json.dumps({"num_nodes": 3, "target": target}))
    with pytest.raises(InputError, match=r"line 1: target must be .* each of 3 nodes"):
        kiln.train(recipe, tmp_path / "g.jsonl", out=tmp_path / "c")


def test_a_known_class_is_not_taken_for_a_missing_label():
    codec = NodeClassificationCodec(kiln.GraphEncoding(), 0, ("NA", "007"))
    assert codec.label(Record(Graph(3), fields={"target": ["NA", None, "007"]})) == ["NA", None, "007"]


@pytest.mark.parametrize(("how", "reduce"), [("max", np.max), ("sum", np.sum), ("mean", np.mean)])
def test_the_pools_are_those_of_the_real_nodes_whatever_the_padding_holds(how, reduce):
    real, x = (
        np.random.default_rng(0).normal(-3, 1, (4, 4, 2)),
        torch.full((2, 6, 6, 2), torch.nan, dtype=torch.float64),
    )
    x[0, :4, :4], mask, off = (
        torch.from_numpy(real),
        torch.tensor([[1.0] * 4 + [0] * 2, [0] * 6]),
        ~np.eye(4, dtype=bool),
    )
    np.testing.assert_allclose(kiln.pool_graph(x, mask, how)[0], [*reduce(real[~off], 0), *reduce(real[off], 0)])
    rows = np.hstack([real[~off], reduce(real[off].reshape(4, 3, 2), 1)])
    np.testing.assert_allclose(kiln.pool_nodes(x, mask, how)[0, :4], rows)
    np.testing.assert_allclose(
        kiln.standardise(x, mask, 1e-30)[0, :4, :4], (real - real.mean((0, 1))) / real.std((0, 1))
    )
    weights = kiln.masked_softmax(x[:, 0], mask[..., None], 1)
    np.testing.assert_allclose(weights[0, :4], np.exp(real[0]) / np.exp(real[0]).sum(0))
    assert not weights[1].any()


def test_a_block_by_itself_is_the_networks_and_collate_takes_a_pyg_batch():
    data = [Data(edge_index=torch.tensor([[0, 1], [1, 0]]), x=torch.randn(n, 2)) for n in (3, 5)]
    encoding, config = kiln.GraphEncoding.fit(data), kiln.PPGNConfig(width=4, blocks=1, normalise=True)
    x, mask = kiln.collate(Batch.from_data_list(data), encoding, dense=True)
    assert (mask.sum(1).tolist(), x[0, 3:].any(), x[0, :, 3:].any()) == ([3, 5], False, False)
    network, block = randomised(kiln.PPGN(config, encoding.channels, 3)), kiln.PPGNBlock(encoding.channels, 4, config)
    block.load_state_dict(network.blocks[0].state_dict())
    torch.testing.assert_close(
        network.heads[0](kiln.pool_graph(block(x, mask), mask)), network(kiln.collate(data, encoding))
    )


def test_an_fgnn_from_its_parts_is_the_stock_one():
    trained, graphs = (
        kiln.load_checkpoint(RELEASE / "factor-graph/model.kiln"),
        read_factor_graphs(RELEASE / "factor-graph/factors.jsonl"),
    )
    encoding, tables = trained.encoding, kiln.collate(graphs, trained.encoding)
    assert (
        kiln.FactorEncoding.fit(graphs).widths
        == encoding.widths
        == [layer.in_features for layer in trained.network.embed]
    )
    fgnn = kiln.FGNN(read_checkpoint(RELEASE / "factor-graph/model.kiln").task.model, encoding.kinds)
    fgnn.load_state_dict(trained.network.fgnn.state_dict())
    names = "variable_features", *(f"features{k}" for k in range(len(encoding.kinds)))
    f, *g = (embed(tables[name]) for embed, name in zip(trained.network.embed, names, strict=True))
    torch.testing.assert_close(
        trained.network.head(fgnn(f, g, encoding.structures(tables))[-1]), trained.network(tables)
    )
    with pytest.raises(InputError, match="no dense form"):
        kiln.collate(factor_graphs(1), encoding, dense=True)
