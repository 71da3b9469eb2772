import csv
import io
import json

import numpy as np
import pytest
import torch

from graphkiln.export import export
from graphkiln.runtime import FactorGraph, InputError, load
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.train import train
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.data.batches import structure_inputs
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.network import FGNN
from graphkiln.train.networks.fgnn.structure import Structure
from graphkiln.train.original import Original
from samples import random_line
from support import randomised


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("factors"), np.random.default_rng(0)
    (folder / "g.jsonl").write_text("\n".join(json.dumps(random_line(rng)) for _ in range(100)))
    settings = {"width": 16, "layers": 1, "epochs": 12, "symmetric": "group", "learning_rate": 0.02}
    train("factor-graph", folder / "g.jsonl", out=folder / "c", settings=settings)
    export(folder / "c", folder / "g.jsonl", out=folder / "b", buckets=4, batch=4)
    return folder


@pytest.mark.slow
def test_varying_structure_is_learned_and_served_from_buckets_in_input_order(cli, served):
    [model, baseline] = cli("evaluate", served / "b", "--data", served / "g.jsonl", "--json").json["scores"]
    assert model["metrics"]["accuracy"] > 0.97 > 0.9 > baseline["metrics"]["accuracy"]
    rng = np.random.default_rng(1)
    graphs = [FactorGraph(**{k: v for k, v in random_line(rng).items() if k != "target"}) for _ in range(40)]
    original = Original(read_checkpoint(served / "b"))
    for graph, outputs in zip(graphs, load(served / "b").predict(graphs), strict=True):
        np.testing.assert_allclose(outputs, original(graph), atol=1e-4)


@pytest.mark.slow
def test_answers_of_different_lengths_go_to_csv_but_not_to_an_array(cli, served, tmp_path):
    rows = list(csv.DictReader(io.StringIO(cli("predict", served / "b", served / "g.jsonl").out)))
    sizes = [json.loads(line)["num_variables"] for line in (served / "g.jsonl").read_text().splitlines()]
    assert [len(json.loads(row["class"])) for row in rows] == sizes
    assert "differ in size" in cli("predict", served / "b", served / "g.jsonl", "--out", tmp_path / "a.npy").err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_tensorrt_rtx_builds_it(cli, served, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert cli("build", served / "b", "--backend", "tensorrt-rtx", "--engine-dir", tmp_path).status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"pair": {"scopes": [[0, 3]]}}, "from 0 to 2"),
        ({"pair": {"scopes": [[1, 1]]}}, "different variables"),
        ({"pair": {"scopes": [0, 1]}}, "one list for each factor"),
        ({"pair": {"scopes": [[0, 1, 2]]}}, "weights for 2 positions"),
        ({"pair": {"scopes": [[0, 1]], "features": [[1]]}}, "width 0, and these have 1"),
        ({"pairs": {"scopes": [[0, 1]]}}, "did you mean 'pair'"),
        ({"weighted": {"scopes": [[0, 1]], "edge_features": [[1]]}}, "one row for each of its variables"),
    ],
)
def test_a_factor_graph_that_would_be_misread_is_refused(served, factors, message):
    with pytest.raises(InputError, match=message):
        load(served / "b").predict([FactorGraph(3, factors, [0, 0, 0])])


@pytest.mark.parametrize(("config", "layers"), [({}, 1), ({"simultaneous": True}, 2), ({"pairwise": True}, 1)])
def test_news_crosses_a_factor_in_one_layer_or_in_two_if_both_sides_update_at_once(config, layers):
    network = randomised(FGNN(FGNNConfig(8, 2, **config), [EdgeKind()]))
    f, structure = torch.randn(1, 3, 8, requires_grad=True), Structure(structure_inputs(factor_tables([[0, 1]], 3)))
    after = network(f, [torch.zeros(1, 1, 8)], [structure])
    reached = [torch.autograd.grad(x[0, 1, 0], f, retain_graph=True)[0][0].any(1).tolist() for x in after]
    assert reached == [[layers == 1, True, False], [True, True, False]]
