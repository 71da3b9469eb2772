import json

import numpy as np
import pytest
import torch

from graphkiln.runtime import CheckFailed, InputError
from graphkiln.train import PPGN, GraphEncoding, PPGNConfig, collate, import_checkpoint, save_checkpoint, train
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.data.splits import random_split
from graphkiln.train.loop.epochs import score
from graphkiln.train.loop.optimisers import Muon
from graphkiln.train.original import Original
from graphkiln.train.recipe import built_in_recipes, load_recipe
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from support import authors_weights, labelled_records

SMALL = {
    "graph-classification": {"width": 8, "blocks": 2, "epochs": 4},
    "ldpc": {"width": 16, "repeats": 2, "epochs": 4, "words_per_epoch": 96, "held_out_words": 20, "other_codes": 0.5},
}


def stop_after(share):
    def report(what, done, total):
        if done > share * total:
            raise KeyboardInterrupt

    return report


@pytest.mark.parametrize("recipe", SMALL)
def test_a_resumed_run_gives_the_bytes_of_an_unbroken_one(tmp_path, graph_file, recipe):
    data, settings = graph_file if recipe != "ldpc" else None, SMALL[recipe]
    whole = train(recipe, data, out=tmp_path / "whole", settings=settings)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, data, out=tmp_path / "broken", settings=settings, report=stop_after(0.6))
    assert not (tmp_path / "broken").exists()

    with pytest.raises(InputError, match="--resume"):
        train(recipe, data, out=tmp_path / "broken", settings=settings)
    with pytest.raises(InputError, match=r"started with train\.seed = 0, not 1"):
        train(recipe, data, out=tmp_path / "broken", settings=settings | {"seed": 1}, resume=True)
    steps = []
    resumed = train(
        recipe, data, out=tmp_path / "broken", settings=settings, resume=True, report=lambda *a: steps.append(a[1])
    )

    assert steps[0] == steps[-1] // 2 + 1
    assert resumed.training["history"] == whole.training["history"]
    assert (tmp_path / "broken/weights.safetensors").read_bytes() == (
        tmp_path / "whole/weights.safetensors"
    ).read_bytes()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["broken", "whole"]


def test_the_best_epoch_is_kept_and_not_the_last(tmp_path, graph_file, monkeypatch):
    seen = []

    def second_is_best(task, network, batches):
        seen.append(next(network.parameters()).detach().clone())
        return score(task, network, batches) | {"error_rate": abs(len(seen) - 2)}

    monkeypatch.setattr("graphkiln.train.loop.epochs.score", second_is_best)
    train("graph-classification", graph_file, out=tmp_path / "c", settings=SMALL["graph-classification"])
    kept = next(read_checkpoint(tmp_path / "c").network.parameters())
    assert [torch.equal(kept, weight) for weight in seen] == [False, True, False, False]


def test_a_run_that_diverges_writes_no_checkpoint(tmp_path, graph_file):
    with pytest.raises(CheckFailed, match="diverged"):
        train("graph-classification", graph_file, out=tmp_path / "c", settings={"learning_rate": 1e12, "width": 8})
    assert not (tmp_path / "c").exists()


def test_a_gpu_gets_the_same_items_in_fewer_passes(graph_file, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def first_step(device):
        settings = {"width": 400, "batch_size": 64, "form": "dense", "device": device}
        recipe = load_recipe("graph-classification", settings)
        experiment = ClassificationTask.prepare(recipe.model, recipe.data, recipe.train, graph_file)
        passes = next(experiment.batches.epoch(np.random.default_rng(0)))
        return len(passes), sorted(example.record.id for batch in passes for example in batch.examples)

    (on_cpu, items), (on_gpu, same) = first_step("cpu"), first_step("auto")
    assert on_gpu < on_cpu
    assert items == same


def test_splits_are_disjoint_complete_and_stratified():
    classes = np.array([0] * 80 + [1] * 20)
    parts = random_split(classes, 0.1, 0.2, seed=3)
    assert sorted(k for part in parts for k in part) == list(range(100))
    assert [np.bincount(classes[list(part)]).tolist() for part in parts] == [[56, 14], [8, 2], [16, 4]]


@pytest.mark.parametrize("name", built_in_recipes())
def test_every_built_in_recipe_loads(name):
    assert load_recipe(name, {"epochs": 3}).train.epochs == 3


def test_a_recipe_file_changes_its_base_and_settings_change_both(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "csl"\n[model]\nhead = "mlp"\ndepth = 3\n')
    assert load_recipe(tmp_path / "mine.toml", {"model.depth": 1}).model == PPGNConfig(32, depth=1, head="mlp")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"epoch": 1}, "did you mean 'train.epochs'"), ({"epochs": 0}, "positive"), ({"head": "big"}, "per-block, mlp")],
)
def test_a_wrong_setting_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe("csl", settings)


def test_a_network_from_someones_own_loop_is_stored_whole(tmp_path):
    graphs = [record.item for record in labelled_records(4)]
    encoding = GraphEncoding.fit(graphs)
    network = PPGN(PPGNConfig(width=8), encoding.channels, 2)
    save_checkpoint(network, tmp_path / "c", encoding=encoding, classes=["no", "yes"])
    original = Original(read_checkpoint(tmp_path / "c"))
    np.testing.assert_allclose(network(collate(graphs, encoding)).detach(), [original(g) for g in graphs], rtol=1e-4)


@pytest.mark.parametrize(
    ("head", "config"),
    [
        ([(3, 8), (3, 12)], PPGNConfig((4, 6), 2, 3)),
        ([(512, 12), (256, 512), (3, 256)], PPGNConfig((4, 6), 2, 3, "mlp")),
    ],
)
def test_import_reads_the_architecture_off_the_weights(tmp_path, head, config):
    torch.save({"epoch": 1, "model_state_dict": authors_weights(5, (4, 6), 3, head)}, tmp_path / "a.tar")
    task = import_checkpoint(tmp_path / "a.tar", out=tmp_path / "c").task
    assert (task.model, task.encoding.node_labels, task.classes) == (config, (0, 1, 2, 3), (0, 1, 2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model_state_dict": authors_weights(2, (4,), 1, [(2, 8)]) | {"norm.weight": torch.ones(1)}}, "norm.weight"),
        ({"model_state_dict": {"conv.weight": torch.ones(1)}}, "has no weight reg_blocks"),
        ({"model_state_dict": print}, "plain weights"),
    ],
)
def test_import_refuses_other_networks_and_pickled_code(tmp_path, content, message):
    torch.save(content, tmp_path / "a.tar")
    with pytest.raises(InputError, match=message):
        import_checkpoint(tmp_path / "a.tar", out=tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_muon_takes_the_steps_of_pytorchs_own():
    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=generator) for shape in [(16, 24), (24, 16), (16, 24)]]
    ours, theirs = ([torch.nn.Parameter(weight.clone()) for weight in start] for _ in range(2))
    optimisers = Muon(ours, 0.5), torch.optim.Muon(theirs, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn(a.shape, generator=generator)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()  # Theirs rounds to bf16.


@pytest.mark.parametrize(
    ("prefix", "key"),
    [("_orig_mod.", None), ("module._orig_mod.", "model_state_dict"), ("net._orig_mod.", "state_dict")],
)
def test_weights_that_a_wrapper_has_renamed_give_the_same_checkpoint(cli, tmp_path, prefix, key):
    weights = {name: torch.randn_like(value) for name, value in authors_weights(4, (2,), 1, [(2, 4)]).items()}
    wrapped = {prefix + name: value for name, value in weights.items()}
    for name, content in (("plain", weights), ("wrapped", {key: wrapped, "epoch": 3} if key else wrapped)):
        torch.save(content, tmp_path / f"{name}.pt")
        assert cli("import", tmp_path / f"{name}.pt", "--out", tmp_path / name).status == 0
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("plain", "wrapped")}) == 1


@pytest.mark.parametrize(("most", "channels"), [(64, 6), (3, 3), (0, 0)])
def test_no_degree_channel_is_left_without_a_node_to_train_it(most, channels, tmp_path):
    stars = [{"num_nodes": n, "edges": [(0, k) for k in range(1, n)], "target": n % 2} for n in [3, 4, 5, 6] * 5]
    (file := tmp_path / "stars.jsonl").write_text("\n".join(map(json.dumps, stars)))
    recipe = load_recipe("graph-classification", {"degrees": most})
    assert ClassificationTask.prepare(recipe.model, recipe.data, recipe.train, file).task.encoding.degrees == channels
