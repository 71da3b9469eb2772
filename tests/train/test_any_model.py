"""The MAP network for any graphical model."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
import torch

from graphkiln.export import export
from graphkiln.export.cases.steadiness import steady
from graphkiln.export.planning import plan_buckets
from graphkiln.runtime import FactorGraph, InputError, load
from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.factors.config import NeuralMaxProductConfig
from graphkiln.runtime.tasks.factors.map_codec import Familiar, MapCodec
from graphkiln.runtime.tasks.tensors import cover, dims_of
from graphkiln.train import train
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint
from graphkiln.train.data.batches import Collator
from graphkiln.train.original import Original, predict_batched
from graphkiln.train.tasks.factors.any_model import AnyModelTask, with_entry_states
from graphkiln.train.tasks.factors.neural_max_product import expected_value
from graphkiln.train.tasks.factors.random_models import solved
from support import ROOT, best_by_brute_force, random_model, uai_text

CODEC = MapCodec(Familiar(7, 5, 12))


@pytest.fixture(scope="module")
def shipped():
    return read_checkpoint(ROOT / "artifacts/map")


def with_tables(states, scopes, seed=0):
    rng, scopes = np.random.default_rng(seed), (*scopes, *zip(range(len(states))))
    return GraphicalModel(tuple(states), scopes, tuple(rng.normal(size=[states[i] for i in s]) for s in scopes))


def ring(n, states=2):
    return with_tables([states] * n, [(i, (i + 1) % n) for i in range(n)])


@pytest.mark.parametrize("seed", range(12))
def test_any_weights_are_exact_on_trees_and_on_overlaps_that_form_one(seed):
    task, rng = AnyModelTask(NeuralMaxProductConfig(8, 6), CODEC), np.random.default_rng(seed)
    network = task.network()
    for weight in network.parameters():
        torch.nn.init.normal_(weight)
    overlaps = [(0, 1, 2, 3), (4, 2, 1), (1, 2), (5, 4, 1), (3, 6, 0), (6, 7), (2, 1, 4)]
    for model in (
        random_model(rng, zeros=0.2 * (seed % 2)),
        with_tables(rng.integers(2, 4, 8).tolist(), overlaps, seed),
    ):
        scores, (best, _) = Original(Checkpoint(task, network))(model), best_by_brute_force(model, {})
        assert CODEC.answer(scores)["possible"] == (best > -np.inf)
        assert model.log_value(scores.argmax(axis=1)) == pytest.approx(best)


def test_scale_constants_and_where_a_unary_term_stands_change_nothing(shipped):
    model, shift = ring(7, 3), np.array([5.0, -2, 1])
    tables = [1e3 * table + 40 for table in model.tables]
    tables[0], tables[7] = tables[0] + 1e3 * shift[:, None], tables[7] - 1e3 * shift
    other = GraphicalModel(model.cardinalities, model.scopes, tuple(tables))
    np.testing.assert_allclose(Original(shipped)(other), Original(shipped)(model), atol=1e-7)


def test_padding_changes_no_score(shipped):
    models = [ring(5), with_tables([3, 2, 4, 2, 1], list(itertools.combinations(range(5), 3))), with_tables([2], [])]
    collator = Collator(CODEC, "join", shipped.task.cost)
    batch = collator.pad([collator.encode(Record(model)) for model in models])
    for example, row in zip(batch.examples, shipped.network(batch.inputs).detach().numpy(), strict=True):
        model = example.record.item
        np.testing.assert_allclose(CODEC.finish(model, example.dims, row), Original(shipped)(model), atol=1e-3)


def test_the_loss_counts_each_table_once():
    model = with_tables([3, 2, 4, 2], list(itertools.combinations(range(4), 3)))
    collator, states = Collator(CODEC, "join", lambda *_: 0), list(np.ndindex(model.cardinalities))
    inputs = with_entry_states(collator.pad([collator.encode(Record(model))] * len(states))).inputs
    ours = expected_value(inputs, 100 * torch.eye(4)[torch.tensor(states)])
    assert np.corrcoef(ours, list(map(model.log_value, states)))[0, 1] == pytest.approx(1, abs=1e-6)


def test_whatever_the_network_says_the_answer_is_possible_or_says_that_it_is_not():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(40):
        model = random_model(rng, cycles=5, zeros=0.3)
        dims = {"variables": len(model.cardinalities), "states": max(model.cardinalities)}
        raw = np.where(np.arange(3) < np.c_[list(model.cardinalities)], -rng.random((dims["variables"], 3)), -30)
        answer = CODEC.answer(CODEC.finish(model, dims, raw))
        assert answer["possible"] == (best_by_brute_force(model, {})[0] > -np.inf)
        assert model.log_value(answer["class"]) > -np.inf if answer["possible"] else set(answer["class"]) == {None}
        for i, states in enumerate(model.cardinalities if answer["possible"] else ()):
            values = [model.log_value([*answer["class"][:i], k, *answer["class"][i + 1 :]]) for k in range(states)]
            assert np.argmax(values) == answer["class"][i]
        outcomes.add(answer["possible"])
    assert outcomes == {True, False}


def test_optima_that_mirror_each_other_are_not_mixed(shipped):
    differ = GraphicalModel((2,) * 9, tuple(itertools.pairwise(range(9))), (1 - np.eye(2),) * 8)
    assert differ.log_value(Original(shipped)(differ).argmax(axis=1)) == 8


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (ring(40), None),
        (with_tables([9] * 3, [(0, 1), (1, 2)]), None),
        (ring(4, 9), "over 7 states"),
        (with_tables([2] * 7, [(0, 1, 2, 3, 4, 5), (5, 6), (6, 0)]), "over 5 variables"),
        (with_tables([2] * 14, list(itertools.combinations(range(14), 2))), "over 12 factors"),
        (GraphicalModel((2,) * 3, ((0, 1), (1, 2), (2, 0)), (np.eye(2),) * 3), "no preference"),
    ],
)
def test_it_warns_of_models_unlike_those_of_training(model, words):
    assert [words in warning for warning in CODEC.data_warnings([model])] == [True] * bool(words)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"cardinalities": [2], "scopes": [[0]], "tables": [[0]]}, "one list of 2 logarithms"),
        ({"cardinalities": [2], "scopes": [[1]], "tables": [[0, 0]]}, "from 0 to 0"),
        ({"cardinalities": [0], "scopes": [], "tables": []}, "at least 1"),
        ({"cardinalities": [2], "scopes": [[0]], "tables": [[0, 0]], "num_variables": 1}, "or a factor graph"),
        ({"num_variables": 2}, "a log-potential for each"),
        ({"factors": {"pair": {"scopes": [[0, 1]], "features": [[1, 2]]}}}, "the 4 entries"),
        ({"factors": {"budget": {"scopes": [[0, 1]], "features": [[3]]}}}, "one-hot"),
        ({"factors": {"pairs": {"scopes": [[0, 1]]}}}, "did you mean 'pair'"),
    ],
)
def test_a_line_that_would_be_misread_is_refused(line, message):
    graph = {"num_variables": 2, "variable_features": [[0, 1], [0, 1]]} if "factors" in line else {}
    with pytest.raises(InputError, match=message):
        CODEC.parse_item(json.dumps(line | graph))


def test_a_budget_counts_the_variables_that_are_not_in_state_0(shipped):
    graph = FactorGraph(4, {"budget": {"scopes": [[0, 1, 2, 3]], "features": [[0, 1]]}}, [[0, k] for k in (1, 4, 2, 3)])
    assert Original(shipped)(graph).argmax(axis=1).tolist() == [0, 1, 0, 1]


def test_an_export_without_data_holds_the_chains_of_the_last_release(shipped):
    def sizes(records):
        return [dims_of(CODEC.forms["join"], CODEC.encode(record.item)) for record in records]

    largest = shipped.task.largest(cover(sizes(shipped.task.examples(None, ReadOptions(), 48))), None)
    chains = sizes(CODEC.read(ROOT / "tests/formats/772a917/map/chains.jsonl", ReadOptions()))
    assert cover([largest, *chains]) == largest


def test_a_model_just_above_a_bucket_does_not_pay_for_the_largest(shipped):
    def size(n):
        return dims_of(CODEC.forms["join"], CODEC.encode(ring(n)))

    task = shipped.task
    buckets = plan_buckets({"join": [size(30)]}, task.largest(size(30), 2000), task, 16, 1)
    for n in (31, 100, 500, 2000):
        assert min(b.cost for b in buckets if b.holds(size(n))) < 2.5 * task.cost("join", size(n))
    assert len(buckets) < 12


def test_only_a_model_on_which_pytorch_disagrees_with_itself_leaves_the_parity_check(shipped):
    cases = [Case(str(n), ring(n), Original(shipped)(ring(n))) for n in (4, 5, 6)]
    cases[1] = dataclasses.replace(cases[1], expected=cases[1].expected + 0.01)
    with pytest.warns(GraphkilnWarning, match="on 1 of 3 items"):
        assert [case.name for case in steady(shipped, cases, np.ones(1))] == ["4", "6"]


@pytest.mark.slow
def test_training_beats_the_max_product_that_it_starts_from(shipped):
    rng = np.random.default_rng(7)
    records, untrained = [Record(*solved("grids", rng)) for _ in range(16)], shipped.task.network().eval()
    before, after = (
        sum(
            r.item.log_value(r.target) - r.item.log_value(s.argmax(axis=1)) for r, s in zip(records, found, strict=True)
        )
        for found in (predict_batched(each, records) for each in (Checkpoint(shipped.task, untrained), shipped))
    )
    assert 0 < after < before / 2


@pytest.mark.slow
def test_uai_files_go_from_training_to_answers(cli, tmp_path):
    models = {
        f"m{k}.uai": random_model(np.random.default_rng(k), cycles=3, zeros=0.1, least_states=2) for k in range(3)
    }
    (folder := tmp_path / "models").mkdir()
    for name, model in (models | {"ring.uai": ring(4)}).items():
        (folder / name).write_text(uai_text(model))
    settings = {"rounds": 2, "width": 8, "models": 16, "held_out_models": 2, "epochs": 1}
    train("graphical-model", out=tmp_path / "c", settings=settings)
    export(tmp_path / "c", folder, out=tmp_path / "b", buckets=2, batch=2)
    rows = [json.loads(line) for line in cli("predict", tmp_path / "b", folder, "--json").out.splitlines()]
    assert [row["id"] for row in rows] == [*models, "ring.uai"]
    assert all(model.log_value(row["class"]) > -np.inf for model, row in zip(models.values(), rows, strict=False))
    assert load(tmp_path / "b").predict([folder / "m0.uai"])[0].argmax(axis=1).tolist() == rows[0]["class"]
    (tmp_path / "e.evid").write_text(f"1 2 {(other := 1 - rows[3]['class'][2])}")
    given = cli("predict", tmp_path / "b", folder / "ring.uai", "--evidence", tmp_path / "e.evid", "--json")
    assert json.loads(given.out)["class"][2] == other
    scores = cli("evaluate", tmp_path / "b", "--data", folder, "--json").json["scores"]
    assert (scores[0]["method"], scores[0]["metrics"]["impossible"]) == ("model", 0)
