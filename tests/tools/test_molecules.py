"""The molecule recipes, from a table to answers with their uncertainty."""

import csv
import io
import itertools
import json

import numpy as np
import onnxruntime
import pytest
import torch

pytest.importorskip("rdkit")

from rdkit import Chem

from graphkiln.export import build, export
from graphkiln.runtime import CheckFailed, GraphkilnWarning, InputError, load
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.properties import AssayCodec
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.runtime.tasks.plain import plain_form
from graphkiln.runtime.tasks.tensors import pad
from graphkiln.tools.options import parse_settings
from graphkiln.train import train
from graphkiln.train.checkpoint import read_checkpoint, write_checkpoint
from graphkiln.train.networks.ppgn.ensemble import Ensemble
from graphkiln.train.original import Original
from graphkiln.train.tasks.graphs.measures import assay_measures, regression_measures
from graphkiln.train.tasks.graphs.properties import AssayTask, PropertyTask
from support import randomised

RINGS = ["", "C1CC1", "C1CCC1", "C1CCCC1", "C1CCOC1", "C1CCNC1", "c1ccco1", "c1cccs1", "c1ccc[nH]1", "C1COC1", "C1CNC1"]
SMILES = [f"{group}{'C' * length}{ring}" for group in ("O", "N", "Cl") for length in (1, 2) for ring in RINGS]
TINY = {"width": 16, "blocks": 2, "head_widths": [16], "epochs": 12, "batch_size": 8, "warmup_steps": 0}
ONCE = TINY | {"epochs": 1, "descriptors": 0}


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def rows(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out)))


def size(smiles):
    return Chem.MolFromSmiles(smiles).GetNumAtoms()


@pytest.fixture(scope="module")
def table(once):
    def write(file):
        lines = [
            f"{s},{size(s)},{'' if k % 3 else s.count('C')},{int('Cl' in s)},{'' if k % 4 == 0 else s[0] == 'N'}"
            for k, s in enumerate(SMILES)
        ]
        file.write_text("\n".join(["smiles,size,carbons,chloride,amine", *lines]))

    return once("molecules.csv", write)


def exported(once, table, recipe, settings):
    def write(out):
        train(recipe, table, out=out.with_suffix(""), settings=TINY | settings)
        export(out.with_suffix(""), table, out=out, buckets=2, batch=2, max_nodes=12)

    return once(f"{recipe}.kiln", write)


@pytest.fixture(scope="module")
def ensemble(once, table):
    return exported(once, table, "molecule-regression", {"targets": ["size", "carbons"], "members": 3})


@pytest.fixture(scope="module")
def assays(once, table):
    return exported(once, table, "molecule-classification", {"targets": ["chloride", "amine"], "epochs": 30})


@pytest.mark.parametrize(
    "config",
    [
        PPGNConfig(5, 2, head="mlp", head_widths=(7, 4), pooling="sum"),
        PPGNConfig((3, 6), normalise=True, relu_after_m4=True),
        PPGNConfig(4, 2, product=False, radial_basis=3, head="mlp", head_widths=()),
    ],
)
def test_the_stored_network_answers_as_each_member_did(config):
    ensemble = randomised(Ensemble(config, 3, torch.ones(4), torch.zeros(2), 5))
    x = torch.rand(2, 6, 6, 4, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([member(x)[:, :2] for member in ensemble.members], dim=1)
    torch.testing.assert_close(ensemble.finished()(x), expected)


def test_the_measures_against_their_definitions():
    rng = np.random.default_rng(0)
    truth, answers = (rng.random(60) < 0.3).astype(float), rng.integers(8, size=60) / 8  # With ties.
    wins = [(p > n) + (p == n) / 2 for p, n in itertools.product(answers[truth == 1], answers[truth == 0])]
    precisions = [truth[answers >= answer].mean() for answer in answers[truth == 1]]
    expected = {"roc_auc": np.mean(wins), "pr_auc": np.mean(precisions), "positive_share": truth.mean()}
    assert assay_measures(truth, answers) == pytest.approx(expected)
    assert np.isnan(assay_measures(np.ones(3), answers[:3])["roc_auc"])
    found = regression_measures(np.array([3, -0.5, 2, 7]), np.array([2.5, 0, 2, 8]))
    assert found == pytest.approx({"rmse": 0.375**0.5, "mae": 0.5, "r2": 1 - 1.5 / 29.1875})


@pytest.mark.slow
def test_an_ensemble_gives_its_members_mean_and_spread_on_every_backend(ensemble, cli, tmp_path):
    original = Original(read_checkpoint(ensemble))
    each = np.array([original(smiles) for smiles in SMILES[:9]]).reshape(9, 3, 2)
    expected = np.hstack([each.mean(axis=1), each.std(axis=1, ddof=1)])
    assert expected[:, 2:].min() > 1e-3
    for backend in ("native-cpu", "onnxruntime-cpu"):
        with load(ensemble, backend) as model:
            assert model.targets == ("size", "carbons", "size_spread", "carbons_spread")
            np.testing.assert_allclose(model.predict(SMILES[:9]), expected, atol=1e-4)
            np.testing.assert_allclose(model.predict(map(Chem.MolFromSmiles, SMILES[:9])), expected, atol=1e-4)
            assert model.predict([]).shape == (0, 4)
    (file := tmp_path / "new.smi").write_text("\n".join(SMILES[:9]))
    found = [[float(row[name]) for name in model.targets] for row in rows(cli("predict", ensemble, file))]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert cli("predict", ensemble, file, "--out", tmp_path / "a.npy").status == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), found)


@pytest.mark.slow
def test_an_ensemble_builds_for_gpus(ensemble, copy):
    pytest.importorskip("tensorrt_rtx")
    pytest.importorskip("triton")
    assert build(copy(ensemble), "tensorrt-rtx").engines
    from graphkiln.runtime.backends.native.cuda.interpreter import Interpreted

    expected = list(map(Original(read_checkpoint(ensemble)), SMILES[5:8]))
    np.testing.assert_allclose(
        Interpreted(open_bundle(ensemble), "fp32", None).answer(SMILES[5:8]), expected, atol=1e-4
    )


@pytest.mark.slow
def test_both_recipes_learn_past_blanks_and_are_scored_by_target(ensemble, assays, table, cli, tmp_path):
    def scores(bundle, *more):
        found = cli("evaluate", bundle, "--data", table, "--set", "split=all", "--json", *more).json["scores"]
        return {s["condition"]["target"]: s["metrics"] | {"items": s["items"]} for s in found if s["method"] == "model"}

    found = scores(ensemble, "--plot", tmp_path / "parity.svg")
    assert [own["items"] for own in found.values()] == [66, 22]
    assert min(own["r2"] for own in found.values()) > 0.7
    errors = [
        float(row["size"]) - size(s) for row, s in zip(rows(cli("predict", ensemble, table)), SMILES, strict=True)
    ]
    assert found["size"]["rmse"] == pytest.approx(np.sqrt(np.mean(np.square(errors))))
    assert "predicted" in (tmp_path / "parity.svg").read_text()

    found = scores(assays, "--plot", tmp_path / "roc.svg")
    assert {name: own["items"] for name, own in found.items()} == {"chloride": 66, "amine": 49, "mean of all": 66}
    assert min(own["roc_auc"] for own in found.values()) > 0.95
    assert "true positive rate" in (tmp_path / "roc.svg").read_text()
    with load(assays) as model:
        np.testing.assert_allclose(model.predict(["ClCCC", "NCCC"]), np.eye(2), atol=0.3)


@pytest.mark.slow
def test_salts_and_unseen_elements_are_answered_and_flagged(ensemble, cli, tmp_path):
    (file := tmp_path / "new.smi").write_text("NCC\n[NH3+]CC.[Br-]\n[SeH]C[SiH3]\n")
    result = cli("predict", ensemble, file)
    base, salt, unseen = rows(result)
    assert salt == base | {"id": "1", "left_out": "[Br-]"}
    assert (base["unseen_elements"], base["left_out"], unseen["unseen_elements"]) == ("", "", "Se Si")
    assert 1 < float(unseen["size"]) < 5
    with load(ensemble) as model, pytest.warns(GraphkilnWarning, match="trained without Se"):
        model.predict(["[SeH]C"])
    checkpoint = read_checkpoint(ensemble)
    other = checkpoint.task.encoding.channel_names.index("node label other")
    assert not checkpoint.network.blocks[0].m4_input.weight[:, other].any()


@pytest.mark.slow
def test_the_inputs_columns_stay_beside_the_answers(assays, cli, tmp_path):
    (file := tmp_path / "new.csv").write_text("ID;Smiles;Amine;note\n007;NCC;-1,5e-3;=1+1\n008;C(;;x\n")
    first, second = rows(cli("predict", assays, file, "--keep-columns", "--on-error", "skip"))
    given = {"ID": "007", "Smiles": "NCC", "Amine": "-1,5e-3", "note": "'=1+1"}
    assert list(first) == [*given, "chloride", "predicted_amine", "unseen_elements", "left_out", "error"]
    assert first.items() >= given.items()
    assert (second["Smiles"], second["chloride"], "cannot read" in second["error"]) == ("C(", "", True)
    lines = cli("predict", assays, file, "--keep-columns", "--on-error", "skip", "--json").out.splitlines()
    assert json.loads(lines[0])["input"] == given | {"note": "=1+1"}
    assert "no room" in cli("predict", assays, file, "--keep-columns", "--out", tmp_path / "a.npy").err

    block = Chem.MolToMolBlock(Chem.MolFromSmiles("NCC"))
    (file := tmp_path / "new.sdf").write_text(f"{block}> <a>\n1\n\n$$$$\n{block}> <b>\n2\n\n$$$$\n")
    assert [(row["a"], row["b"]) for row in rows(cli("predict", assays, file, "--keep-columns"))] == [
        ("1", ""),
        ("", "2"),
    ]
    file.write_text(f"good{block}> <ID>\n7\n\n$$$$\nbad{block.replace(' N ', ' Xx')}> <ID>\n8\n\n$$$$\n")
    found = rows(cli("predict", assays, file, "--keep-columns", "--on-error", "skip"))
    assert [(row["title"], row["ID"], bool(row["error"])) for row in found] == [
        ("good", "7", False),
        ("bad", "8", True),
    ]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0", "1", "2"], "y is '2'; write 1, 0 or nothing"),
        (["-1", "1"], "y is '-1'; write 1, 0 or nothing"),
        (["0.5"], "for measured values molecule-regression"),
        (["+", "-"], r"y is '\+'"),
        (["0", ""], "no training molecule has 1 for y"),
    ],
)
@pytest.mark.filterwarnings("ignore::graphkiln.runtime.GraphkilnWarning")
def test_an_assay_that_is_not_yes_or_no_is_refused(cells, message, tmp_path):
    lines = [f"{smiles},{cell}" for smiles, cell in zip(SMILES[:20], itertools.cycle(cells))]
    (file := tmp_path / "a.csv").write_text("\n".join(["smiles,y", *lines]))
    with pytest.raises(InputError, match=message):
        train("molecule-classification", file, out=tmp_path / "a", settings=ONCE | {"targets": ["y"]})


def test_assays_keep_the_epoch_that_ranks_best_and_a_regression_that_of_the_least_loss():
    losses = [{"validation_loss": loss} for loss in (0.3, 0.2, 0.5, 0.4, 0.6)]
    history = [epoch | {"validation_roc_auc": x} for epoch, x in zip(losses, (0.7, 0.8, 0.9, 0.9, 0.85), strict=True)]
    assert (AssayTask.best_epoch(history), PropertyTask.best_epoch(history)) == (4, 2)
    assert AssayTask.best_epoch(losses) == 2


def test_assays_train_when_the_validation_molecules_are_of_one_class(tmp_path):
    parts = ["train", "train", "validation", "test"]
    lines = [f"{smiles},{int(k % 4 == 0)},{parts[k % 4]}" for k, smiles in enumerate(SMILES)]
    (file := tmp_path / "a.csv").write_text("\n".join(["smiles,active,part", *lines]))
    settings = ONCE | {"targets": ["active"], "split_column": "part"}
    (epoch,) = train("molecule-classification", file, out=tmp_path / "out", settings=settings).training["history"]
    assert "validation_roc_auc" not in epoch


def test_only_the_splits_own_seed_moves_the_test_set(table, tmp_path):
    def tested(**settings):
        changes = ONCE | {"targets": ["size"]} | settings
        return train("molecule-regression", table, out=tmp_path / "a", settings=changes, force=True).splits.test

    assert tested() == tested(seed=1) != tested(split_seed=1)


@pytest.mark.slow
def test_a_regression_cross_validates_by_scaffold(table, cli, tmp_path):
    command = "train", "molecule-regression", "--data", table, "--target", "size", "--out", tmp_path, "--cross-validate"
    command += "--target", "carbons", *flags(ONCE | {"split": "scaffold"})
    found = cli(*command, "--json").json
    folds = [read_checkpoint(tmp_path / f"fold-{k}") for k in range(1, 11)]
    assert sorted(k for fold in folds for k in fold.splits.test) == list(range(len(SMILES)))
    assert sum(len({k % len(RINGS) for k in fold.splits.test}) for fold in folds) == len(RINGS)
    assert found["mean"]["rmse"] == pytest.approx(np.mean([fold.training["scores"]["test"]["rmse"] for fold in folds]))
    each = [cli("evaluate", tmp_path / f"fold-{k}", "--data", table, "--json").json["scores"] for k in range(1, 11)]
    for target in ("size", "carbons"):
        own = [s for fold in each for s in fold if (s["method"], s["condition"]["target"]) == ("model", target)]
        assert found["targets"][target]["mean"]["rmse"] == pytest.approx(np.mean([s["metrics"]["rmse"] for s in own]))
    assert "carbons" in cli(*command, "--resume").out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*have no label")
def test_every_member_starts_from_a_single_network(assays, ensemble, table, tmp_path):
    settings = TINY | {"targets": ["amine"], "members": 2, "epochs": 1, "learning_rate": 1e-12}
    tuned = train("molecule-classification", table, out=tmp_path / "a", settings=settings | {"start_from": str(assays)})
    np.testing.assert_allclose(Original(tuned)("NCCO"), Original(read_checkpoint(assays))("NCCO")[[1, 1]], atol=1e-5)
    with pytest.raises(InputError, match="a single network"):
        train("molecule-classification", table, out=tmp_path / "b", settings=settings | {"start_from": str(ensemble)})


@pytest.mark.slow
def test_a_table_that_trains_despite_a_bad_smiles_is_scored_and_exported_too(table, cli, tmp_path):
    (file := tmp_path / "a.csv").write_text(table.read_text().replace("\n", "\nC(,1,1,1,1\n", 1))
    model, bundle = tmp_path / "a", tmp_path / "a.kiln"
    for command in (
        ["train", "molecule-regression", "--target", "size", "--out", model, *flags(ONCE)],
        ["evaluate", model],
        ["export", model, "--out", bundle, "--buckets", 1, "--batch", 1],
        ["verify", bundle],
    ):
        result = cli(*command, "--data", file)
        assert (result.status, "1 of 67 items cannot be read" in result.err) == (0, True), result.err


def test_evaluate_does_not_score_training_molecules_unawares(table, cli, tmp_path):
    for name, seeds in {"a": {}, "b": {"seed": 1}, "c": {"split_seed": 1}}.items():
        train("molecule-regression", table, out=tmp_path / name, settings=ONCE | {"targets": ["size"]} | seeds)
    command = "evaluate", tmp_path / "a", "--data"
    assert cli(*command, table, "--beside", tmp_path / "b").status == 0
    assert "not scored on the same items" in cli(*command, table, "--beside", tmp_path / "c").err
    assert cli(*command, table, "--beside", tmp_path / "c", "--set", "split=all").status == 0


def test_the_gate_does_not_take_the_share_of_positives_for_a_trained_model():
    codec = AssayCodec(GraphEncoding(), 0, (Target("rare"), Target("blank")), 2)
    truth = [[float(k < 5), np.nan] for k in range(100)]
    guess = codec.errors([np.full(4, np.log(5 / 95))] * 100, truth)
    assert codec.errors(codec.trivial_outputs(truth, truth), truth) == pytest.approx(guess, rel=0.01)


def test_a_compound_that_was_measured_again_is_never_on_both_sides(tmp_path):
    spellings = [SMILES[:30], [f"Cl.{Chem.CanonSmiles(s)}" for s in SMILES[:30]], ["[2H]" + s for s in SMILES[:30]]]
    lines = [f"{s},{size(s)},{'train' if k else 'test'}" for k, own in enumerate(spellings) for s in own]
    (file := tmp_path / "a.csv").write_text("\n".join(["smiles,y,part", *lines]))

    def splits(**settings):
        changes = ONCE | {"targets": ["y"]} | settings
        found = train("molecule-regression", file, out=tmp_path / "a", settings=changes, force=True).splits
        return [(len(part), len({k % 30 for k in part})) for part in (found.train, found.validation, found.test)]

    assert splits() == splits(fold=3) == [(72, 24), (9, 3), (9, 3)]
    with pytest.warns(GraphkilnWarning, match=r"leaving out \d+ of 30 test molecules"):
        splits(split_column="part")


def test_a_setting_keeps_the_brackets_around_a_columns_unit():
    found = parse_settings(["a=MW [g/mol]", "b=[logS,MW [g/mol]]", "c=[x]"])
    assert found == {"a": "MW [g/mol]", "b": ["logS", "MW [g/mol]"], "c": ["x"]}


@pytest.mark.slow
@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_molecule_is_named_as_such(missing, assays):
    with load(assays) as model, pytest.raises(InputError, match=f"item 1: got {missing} in place of a SMILES"):
        model.predict(["CC", missing])


def test_a_finished_run_from_before_the_splits_own_seed_is_kept_on_resume(table, tmp_path):
    settings = {"targets": ["size"], "epochs": 1, "width": 8, "blocks": 1, "seed": 3, "split_seed": 3}
    old = train("graph-regression", table, out=tmp_path / "a", settings=settings)
    del old.training["settings"]["data.split_seed"]
    write_checkpoint(old, tmp_path / "a", force=True)
    assert train("graph-regression", table, out=tmp_path / "a", settings=settings, resume=True).training == old.training
    with pytest.raises(InputError, match="--force"):
        train("graph-regression", table, out=tmp_path / "a", settings=settings | {"split_seed": 0}, resume=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the model was trained without")
@pytest.mark.parametrize("recipe", ["molecule-classification", "molecule-regression"])
def test_one_onnx_file_gives_what_predict_gives(recipe, cli, tmp_path):
    """Vanadium is only among the test molecules."""
    lines = [f"{s},{k % 2},{k // 2 % 2},train" for k, s in enumerate(SMILES[:20])] + ["CC[V],1,0,test", "CCO,0,1,test"]
    (file := tmp_path / "t.csv").write_text("\n".join(["smiles,a,b,part", *lines]))
    settings = ONCE | {"targets": ["a", "b"], "members": 3, "split_column": "part"}
    train(recipe, file, out=tmp_path / "c", settings=settings)
    export(tmp_path / "c", file, out=tmp_path / "b", buckets=1, batch=1, golden="real")
    written = cli("onnx", tmp_path / "b", "--out", tmp_path / "m.onnx", "--batch", 3, "--json").json
    bundle, session = (
        open_bundle(tmp_path / "b"),
        onnxruntime.InferenceSession(tmp_path / "m.onnx", None, ["CPUExecutionProvider"]),
    )
    plain, molecules = plain_form(bundle.codec, bundle.largest, {}), ["CC[V]", "OCC1CC1", "CCO"]
    feeds = pad(plain.layout, [plain.arrays(bundle.codec.accept(each)) for each in molecules], plain.dims, 3)
    feeds["node_features"][2, 0, 0] = np.nan
    [output] = session.run(None, feeds)
    np.testing.assert_allclose(output[:2], load(tmp_path / "b").predict(molecules[:2]), atol=1e-5)
    assert np.isnan(output[2]).all()
    assert (written["output"], written["metadata"]["outputs"]) == ([3, 4], ["a", "b", "a_spread", "b_spread"])


def test_an_rdkit_that_reads_molecules_otherwise_is_noticed(assays, cli, monkeypatch):
    monkeypatch.setattr("rdkit.rdBase.rdkitVersion", "2099.1")
    assert load(assays).predict(["CCO"]).shape == (1, 2)
    monkeypatch.setattr(
        "rdkit.Chem.rdMolDescriptors._CalcTPSAContribs", lambda molecule, _: [1.0] * molecule.GetNumAtoms()
    )
    result = cli("verify", assays, "--json")
    assert (result.status, "RDKit 2099.1 reads" in result.json["problems"][0]) == (1, True)
    with pytest.raises(CheckFailed, match="install that version"):
        load(assays)


def test_mercury_acetate_is_not_answered_as_acetic_acid(assays):
    model = load(assays)
    np.testing.assert_array_equal(*model.predict(["CC(=O)[O-].[Na+]", "CC(=O)O"]))
    with pytest.raises(InputError, match="uncommon salt"):
        model.predict(["CC(=O)[O-].CC(=O)[O-].[Hg+2]"])
