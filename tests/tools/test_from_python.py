"""What `predict` is handed in a user's own process, and how a model gets to another."""

import multiprocessing
import pickle
import shutil
import unicodedata
from concurrent.futures import ProcessPoolExecutor

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, InMemoryDataset

from graphkiln.runtime import GraphkilnWarning, InputError, load
from graphkiln.train import PPGNConfig, train
from graphkiln.train.recipe import load_recipe
from support import RELEASE, ring

TINY = {"width": 2, "blocks": 1, "depth": 1, "epochs": 1}


class Frame:
    columns = ("C", "CC")

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    "items", ["CCO", b"CCO", {"C": "CC"}, Frame(), ring(3), nx.path_graph(3), Data(num_nodes=2), 7]
)
def test_one_item_or_a_table_is_no_list_of_items(items):
    with (
        load(RELEASE / "graph-regression/model.kiln") as model,
        pytest.raises(InputError, match="takes a list of items"),
    ):
        model.predict(items)


def test_a_pyg_data_set_or_batch_is_answered_graph_by_graph(graph_bundle):
    graphs = [ring(n, [n % 3] * n) for n in (3, 4, 5)]
    pairs = [torch.tensor(np.vstack([graph.edges, graph.edges[:, ::-1]]).T) for graph in graphs]
    theirs = [Data(torch.tensor(g.node_labels)[:, None], index) for g, index in zip(graphs, pairs, strict=True)]
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = InMemoryDataset.collate(theirs)
    with load(graph_bundle) as model:
        for items in (dataset, Batch.from_data_list(theirs), iter(theirs)):
            np.testing.assert_array_equal(model.predict(items), model.predict(graphs))
        with pytest.raises(InputError, match="without brackets"):
            model.predict([dataset])


@pytest.mark.slow
def test_a_model_goes_to_a_worker(graph_bundle):
    graphs = [ring(4, [0, 1, 2, 0])]
    with load(graph_bundle) as model, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(model.predict, graphs).result(), model.predict(graphs))


def test_a_model_pickles_as_its_path_and_options(graph_bundle, decoder_bundle, copy, monkeypatch, tmp_path):
    folder = copy(graph_bundle)
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(load(folder.name, "onnxruntime-cpu", threads=1))
    monkeypatch.chdir(folder)
    other = pickle.loads(pickled)
    assert (len(pickled) < 1000, other.backend, other._backend.threads) == (True, "onnxruntime-cpu", 1)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(folder)
    shutil.copytree(decoder_bundle, folder)
    stale = pickle.loads(pickled)
    with pytest.raises(InputError, match="is not the bundle that this model was loaded from"):
        stale.predict([])


@pytest.mark.filterwarnings("ignore:.*have no label")
@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["é", unicodedata.normalize("NFD", "é"), "Na", "?", "-", "#1"], ("#1", "Na", "é")),
        (["+", "-", "?"], ("+", "-")),
    ],
)
def test_training_finds_the_classes_and_drops_drawn_hydrogens(tmp_path, cells, classes):
    rows = (f"[2H]OC{'C' * k},{cell}\n" for k, cell in enumerate(cells * 5))
    (tmp_path / "t.csv").write_text("smiles,target\n" + "".join(rows), "utf-8")
    task = train("graph-classification", tmp_path / "t.csv", out=tmp_path / "c", settings=TINY).task
    assert (task.classes, task.encoding.node_labels) == (classes, ("C", "O"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", ["graph-classification", "graph-regression", "qm9", "paper-classification"])
def test_a_preset_replaces_the_recipes_model_and_other_settings_change_it(recipe, tmp_path):
    assert load_recipe(recipe, {"preset": "network-3"}).model == PPGNConfig.preset("network-3")
    assert load_recipe(recipe, {"width": 7, "preset": "network-1"}).model.widths == (7, 7, 7)
    (tmp_path / "own.toml").write_text(f'base = "{recipe}"\n[model]\npreset = "network-1"\nblocks = 2\n')
    assert load_recipe(tmp_path / "own.toml", {}).model.widths == (400, 400)
    assert load_recipe(tmp_path / "own.toml", {"preset": "lin"}).model == PPGNConfig.preset("lin")


@pytest.mark.parametrize("changes", [{"preset": "mp", "blocks": 2}, {"head_widths": 9}, {"decay": 0.5}])
def test_a_setting_without_effect_gets_a_warning(changes):
    with pytest.warns(GraphkilnWarning, match=f"{list(changes)[-1]} has no effect"):
        load_recipe("graph-classification", changes)
