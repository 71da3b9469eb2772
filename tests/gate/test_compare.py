"""`compare`: what must stop a release, and what must not."""

import dataclasses
import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from scipy import stats

import own_modules as own
from graphkiln.export import export
from graphkiln.runtime import Graph, InputError, compare, load, read_graphs
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.releases.changes import Answered, paired_metrics
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import RegressionCodec, Target
from graphkiln.train import train
from graphkiln.train.checkpoint import read_checkpoint, write_checkpoint
from graphkiln.train.tasks.graphs.generated import write_graph_text
from samples import write_bvh
from support import FORMATS, labelled_records, long_only, real_data, ring

pytestmark = pytest.mark.slow

SMALL = {"width": 8, "blocks": 1, "epochs": 12, "learning_rate": 0.01, "test": 0.5}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    write_graph_text(folder / "data.txt", labelled_records(120))
    train("graph-classification", folder / "data.txt", out=folder / "trained", settings=SMALL)
    export(
        folder / "trained",
        folder / "data.txt",
        out=folder / "old",
        buckets=1,
        batch=1,
        precision=["fp32", "bf16"],
        budget=1,
    )
    return folder


@pytest.fixture
def release(home, tmp_path):
    """A new bundle, from the old one's checkpoint after a change."""

    def make(change=lambda checkpoint: checkpoint, data=home / "data.txt", **more):
        with torch.no_grad():
            write_checkpoint(change(read_checkpoint(home / "trained")), tmp_path / "c", force=False)
        settings = {"precision": ["fp32", "bf16"], "budget": 100} | more
        export(tmp_path / "c", data, out=tmp_path / "new", buckets=2, batch=1, **settings)
        return tmp_path / "new"

    return make


def failed(result):
    assert result.passed == (not result.failures)
    return {check.name: check.message for check in result.checks if check.status == "failed"}


def with_task(checkpoint, **fields):
    return dataclasses.replace(checkpoint, task=dataclasses.replace(checkpoint.task, **fields))


def test_a_new_export_of_the_same_checkpoint_passes_with_no_flip(home, release):
    result = compare(home / "old", release(), home / "data.txt", max_flips=0, max_worse=0)
    assert (result.passed, result.changes, result.items, result.scored) == (True, (), 120, 60)
    assert [(each.backend, each.median_ms > 0) for each in result.latencies] == [("native-cpu", True)] * 2


def test_a_worse_model_fails_and_its_changed_decisions_are_listed(home, release):
    def biased(checkpoint):
        checkpoint.network.heads[0][0].bias[0] += 1e3
        return checkpoint

    result = compare(home / "old", new := release(biased, precision="fp32"), home / "data.txt")
    assert "so it has grown by over 2%" in failed(result)["error_rate"]
    assert failed(result)["backends"] == "it no longer holds bf16"
    data = read_graphs(home / "data.txt")
    before, after = (np.take([-1, 1], load(each).predict(data).argmax(1)) for each in (home / "old", new))
    assert [(x.id, x.old, x.new) for x in result.changes] == [(k, "1", "-1") for k in np.flatnonzero(before != after)]
    assert [x.effect == "worse" for x in result.changes] == [k % 2 == 1 for k in np.flatnonzero(before != after)]
    test = list(read_checkpoint(home / "trained").splits.test)
    [metric] = result.metrics
    assert [metric.old, metric.new] == [
        np.mean(each[test] != np.where(np.array(test) % 2, 1, -1)) for each in (before, after)
    ]
    share = len(result.changes) / 120
    assert [
        "decisions" in failed(compare(home / "old", new, home / "data.txt", max_flips=most))
        for most in (share, share - 0.005)
    ] == [False, True]


@pytest.mark.parametrize("nodes", [20, 26])
def test_a_smaller_max_nodes_fails_even_if_no_item_is_that_large(home, release, nodes):
    found = failed(compare(home / "old", release(max_nodes=nodes), home / "data.txt"))
    assert found["inputs"].startswith(f"it takes at most {nodes} nodes, and the old one 30")


def test_a_lost_label_fails_without_data_and_without_pytorch(home, release):
    def renamed(checkpoint):
        return with_task(checkpoint, encoding=dataclasses.replace(checkpoint.task.encoding, node_labels=(0, 1, 7)))

    program = "import sys; sys.modules.update(torch=None, scipy=None); import graphkiln.tools.__main__"
    new = release(renamed, [ring(n, [0, 1, 7] * (n // 3)) for n in (6, 24)], precision="fp32")
    done = subprocess.run([sys.executable, "-c", program, "compare", home / "old", new], capture_output=True, text=True)
    assert (done.returncode, "it no longer knows the node label 2; it refuses" in done.stdout) == (1, True), done.stderr


@pytest.mark.parametrize("with_the_weights", [False, True])
def test_swapped_classes_fail_even_if_each_answer_names_the_same_class(home, release, with_the_weights):
    def swapped(checkpoint):
        for weight in checkpoint.network.heads.parameters() if with_the_weights else ():
            weight.copy_(weight.flip(0))
        return with_task(checkpoint, classes=checkpoint.task.classes[::-1])

    result = compare(home / "old", release(swapped), home / "data.txt")
    assert failed(result)["outputs"].startswith("its outputs are in another order: class 1, class -1")
    assert len(result.changes) == (0 if with_the_weights else 120)


def test_no_item_that_either_was_trained_on_counts(home, tmp_path):
    train(
        "graph-classification", home / "data.txt", out=tmp_path / "c", settings=SMALL | {"split_seed": 1, "epochs": 1}
    )
    export(tmp_path / "c", home / "data.txt", out=tmp_path / "new", buckets=1, batch=1)
    both = set.intersection(*(set(read_checkpoint(each).splits.test) for each in (home / "trained", tmp_path / "c")))
    assert compare(home / "old", tmp_path / "new", home / "data.txt").scored == len(both) < 60

    records = labelled_records(120)[::2]  # The rings have twins.
    write_graph_text(other := tmp_path / "other.txt", records[::-1])
    with pytest.raises(InputError, match="--checkpoint"):
        compare(home / "old", tmp_path / "new", other)
    result = compare(home / "old", tmp_path / "new", other, checkpoints=[tmp_path / "c", home / "trained"])
    assert result.scored == sum(k % 2 == 0 for k in both)
    assert compare(home / "old", tmp_path / "new", other, split="all").scored == 60


def test_too_few_items_that_are_new_to_both_are_refused(home, tmp_path):
    settings = SMALL | {"split_seed": 1, "epochs": 1, "test": 0.05}
    train("graph-classification", home / "data.txt", out=tmp_path / "c", settings=settings)
    export(tmp_path / "c", home / "data.txt", out=tmp_path / "new", buckets=1, batch=1)
    with pytest.raises(InputError, match="new to both models, and the errors need 10"):
        compare(home / "old", tmp_path / "new", home / "data.txt")


def test_an_added_assay_does_not_count_in_the_error(tmp_path, recwarn):
    rows = [f"{'C' * n}{tail},{n % 2},{int(tail == 'O')}" for n in range(1, 16) for tail in "ON"]
    (data := tmp_path / "a.csv").write_text("\n".join(["smiles,odd,oxygen", *rows]))
    small = {"width": 4, "blocks": 1, "head_widths": [4], "epochs": 1}
    more = {"targets": ["odd", "oxygen"], "members": 2}
    for name, settings in (("old", {"targets": ["odd"]}), ("new", more)):
        train("molecule-classification", data, out=tmp_path / f"{name}.ckpt", settings=small | settings)
        export(tmp_path / f"{name}.ckpt", data, out=tmp_path / name, buckets=1, batch=1, max_nodes=20)
    result = compare(tmp_path / "old", tmp_path / "new", data, split="all", max_worse=100)
    assert (result.failures, result.items) == ((), 30)
    chance = load(tmp_path / "new").predict([row.partition(",")[0] for row in rows])[:, 0]
    odd = np.repeat(np.arange(1, 16) % 2, 2)
    np.testing.assert_allclose(result.metrics[0].new, -np.log(np.where(odd, chance, 1 - chance)).mean())


@pytest.mark.parametrize("change", ["width", "rank", "table"])
def test_a_module_that_takes_other_tensors_fails(change, tmp_path):
    def exported(name, module, items):
        export(module, items, out=tmp_path / name, buckets=1, batch=1)
        return tmp_path / name

    if change == "table":
        old, new = (exported(f"{k}", torch.nn.Embedding(k, 2), [torch.arange(n) % k for n in (3, 9)]) for k in (9, 4))
    else:
        old = exported("old", torch.nn.Linear(6, 2), [torch.randn(n, 6) for n in (3, 9)])
        shape = (7,) if change == "width" else (2, 6)
        new = exported("new", torch.nn.Linear(shape[-1], 2), [torch.randn(n, *shape) for n in (3, 9)])
    assert "it refuses the golden case" in failed(compare(old, new))["inputs"]


def test_all_reports_agree_and_users_text_stays_text(cli, home, release, tmp_path):
    name = "<script>|[a](http://b) @c"
    new = release(
        lambda checkpoint: with_task(checkpoint, classes=(-1, name)), [ring(30, [0, 1, 2] * 10)], precision="fp32"
    )
    lines = [
        {"id": f"{name}{n}", "num_nodes": n, "edges": ring(n).edges.tolist(), "node_labels": [0] * n} for n in (8, 9)
    ]
    (data := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = {suffix: tmp_path / f"r.{suffix}" for suffix in ("json", "xml", "html", "md")}
    words = "compare", home / "old", new, "--data", data, *(x for file in files.values() for x in ("--report", file))
    result = cli(*words, "--max-slowdown", 1e-3, "--json")
    assert (result.status, result.json) == (1, json.loads(files["json"].read_text()))
    assert [each["id"] for each in result.json["changes"]] == [line["id"] for line in lines]
    cases = ElementTree.parse(files["xml"]).iter("testcase")
    assert {case.get("name") for case in cases if case[0].tag == "failure"} == {"outputs", "backends", "latency"}
    page, summary = files["html"].read_text(), files["md"].read_text()
    assert (page.count("<svg"), "<script" in page) == (2, False)
    assert not any(text in summary.replace("\\<", "") for text in ("<script", "[a](", "://", "@c", ">|"))

    shutil.rmtree(new)
    assert cli(*words, "--force").status == 2
    assert "does not exist" in files["md"].read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-flips", 5], "a share from 0 to 1"),
        (["--max-worse", "nan"], "a share"),
        (["--set", "split=test"], "auto or all"),
        (["--set", "words=4"], "unknown setting"),
        (["--precision", "int8"], "holds fp32, bf16"),
        (["--report", "r.txt"], "must end in"),
    ],
)
def test_bad_flags_are_refused(cli, home, flags, message):
    result = cli("compare", home / "old", home / "old", *flags)
    assert (result.status, message in result.err) == (2, True), result.err


def test_a_decoder_is_compared_on_words_that_it_draws(decoder_bundle, graph_bundle, alist):
    assert compare(decoder_bundle, FORMATS / "3/decoder.kiln", alist).metrics
    result = compare(decoder_bundle, decoder_bundle, alist, max_flips=0)
    assert (result.passed, [each.name for each in result.metrics]) == (True, ["bit_error_rate", "frame_error_rate"])
    with pytest.raises(InputError, match="compare two of a kind"):
        compare(decoder_bundle, graph_bundle)


@pytest.mark.parametrize("task", sorted(FORMATS.glob("*/*/predict.json")), ids=lambda file: "/".join(file.parts[-3:-1]))
def test_a_releases_bundle_of_any_task_may_replace_itself(task):
    result = compare(task.with_name("model.kiln"), task.with_name("model.kiln"), threads=1)
    assert (result.passed, result.changes, result.items > 0) == (True, (), True)


def test_motion_is_compared_on_its_test_takes(tmp_path):
    (tmp_path / "clips").mkdir()
    write_bvh(tmp_path / "clips/test/walk.bvh", 40)
    bundle = FORMATS / "9681b7c/motion/model.kiln"
    assert compare(bundle, bundle, tmp_path / "clips", split="all").scored > 3


def test_a_modules_items_that_moved_most_are_listed(gin, tmp_path):
    module, items = own.trained_gin(), list(map(own.edge_list, (2, 5, 9)))
    module.layers[1][0].weight.data *= 1.5
    export(module, items, out=tmp_path / "new", buckets=1, batch=1)
    result = compare(gin, tmp_path / "new", items)
    moves = [
        np.abs(a - b).max()
        for a, b in zip(load(gin).predict(items), load(tmp_path / "new").predict(items), strict=True)
    ]
    assert (result.passed, result.changes[0].id) == (True, np.argmax(moves))
    size = result.changes[0].size
    assert [compare(gin, tmp_path / "new", items, max_move=k * size).passed for k in (0.9, 1.1)] == [False, True]
    with pytest.raises(InputError, match="makes no decisions"):
        compare(gin, tmp_path / "new", max_flips=0.1)


def test_the_interval_of_a_mean_is_the_paired_t_tests():
    codec, rng = RegressionCodec(GraphEncoding(), 0, (Target("y"),)), np.random.default_rng(0)
    old, new = rng.normal(size=(2, 60, 1))
    [metric] = paired_metrics(
        codec, codec, *([Answered(Record(Graph(1, []), [0.0]), x) for x in side] for side in (old, new))
    )
    wanted = stats.ttest_rel(abs(new).ravel(), abs(old).ravel()).confidence_interval(0.95)
    np.testing.assert_allclose([metric.low, metric.high], wanted)


@long_only
def test_19_of_20_retrainings_with_another_seed_pass(tmp_path):
    data = real_data("graphs/benchmark/MUTAG.zip")
    for seed in range(21):
        train("graph-classification", data, out=tmp_path / "c", settings={"seed": seed}, force=True)
        export(tmp_path / "c", data, out=tmp_path / str(seed), buckets=1, batch=1)
    assert sum(compare(tmp_path / "0", tmp_path / str(seed), data).passed for seed in range(1, 21)) >= 19
