"""From a chemist's table, an SDF file, JSON Lines or someone's own loop to a served model."""

import csv
import functools
import http.server
import io
import itertools
import json
import runpy
import threading
import zipfile

import numpy as np
import pytest
import torch
from rdkit import Chem

from graphkiln.export import export
from graphkiln.runtime import InputError, load
from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.items.graph import parts_of
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.text.cells import real_cell
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.train import train
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original, predict_batched
from graphkiln.train.tasks.graphs.classification import roc_auc
from graphkiln.train.tasks.graphs.cross_validation import summarise
from samples import write_sdf
from support import ROOT, authors_weights, real_data

RINGS = ["", "c1ccccc1", "C1CC1", "c1ccncc1", "C1CCC1", "C1CCOC1", "C1CCCC1", "c1ccoc1"]
SMILES = [tail + ring for ring in RINGS for tail in ("C", "CC", "OC", "NCC", "O=CC")]
TINY = {"width": 8, "blocks": 1, "depth": 1, "epochs": 2}


def table_text():
    lines = ["Name,Structure,Weight,Rings,Part,Kind"]
    for k, smiles in enumerate(SMILES):
        weight = sum(atom.GetMass() for atom in Chem.MolFromSmiles(smiles).GetAtoms())
        part, kind = ("Train", "train", "valid", "TEST")[k % 4], "flat" if "c" in smiles else "bent"
        lines.append(f"{k:03},{smiles},{weight:.4f},{('', 'NA', 1)[min(k % 7, 2)]},{part},{kind}")
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    file = tmp_path_factory.mktemp("molecules") / "table.csv"
    file.write_text(table_text())
    return file


@pytest.fixture(scope="module")
def served(table):
    settings = {
        "targets": ["weight", "rings"],
        "smiles_column": "structure",
        "additive": "weight",
        "units": {"weight": "u"},
    }
    train("graph-regression", table, out=table.with_name("c"), settings=TINY | settings | {"split_column": "part"})
    export(table.with_name("c"), table, out=table.with_name("b"), buckets=2)
    return table.with_name("b")


def test_a_regression_learns_despite_missing_values_and_answers_in_the_targets_units(cli, served, table):
    checkpoint = read_checkpoint(served)
    assert (checkpoint.splits.validation, checkpoint.splits.test) == (tuple(range(2, 40, 4)), tuple(range(3, 40, 4)))
    assert [(target.name, target.unit) for target in checkpoint.task.targets] == [("Weight", "u"), ("Rings", "")]
    np.testing.assert_allclose(checkpoint.task.targets[0].per_label, [12.011, 14.007, 15.999], atol=1e-3)
    [model, _] = cli("evaluate", served, "--data", table, "--json").json["scores"]
    assert (model["items"], model["metrics"]["mae_Weight"] < 1e-3, model["metrics"]["mae_Rings"] < 2) == (
        10,
        True,
        True,
    )


def test_smiles_sdf_and_python_give_the_same_answers_with_the_rows_ids(cli, served, table, tmp_path):
    expected = load(served).predict(SMILES)
    (tmp_path / "m.smi").write_text("".join(f"{smiles}\t{k:03}\n" for k, smiles in enumerate(SMILES)))
    for file in (table, write_sdf(tmp_path / "m.sdf", SMILES, embed=False), tmp_path / "m.smi"):
        rows = list(csv.DictReader(io.StringIO(cli("predict", served, file).out)))
        assert [row["id"] for row in rows] == [f"{k:03}" for k in range(40)]
        np.testing.assert_allclose([[float(row["Weight"]), float(row["Rings"])] for row in rows], expected, atol=1e-5)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: "Solubility, by structure\n\n" + text.replace("\n", "\n,,,,,\n"),
        lambda text: text.replace("Name,Structure,Weight", ' NAME ,"structure",weight '),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(served, table, tmp_path, save):
    (tmp_path / "saved.CSV").write_bytes(save(table_text()).encode())
    task = read_checkpoint(served).task
    clean, saved = (task.examples(file, ReadOptions(), 0) for file in (table, tmp_path / "saved.CSV"))
    assert [(r.id, task.codec.dump_item(r.item)) for r in saved] == [
        (r.id, task.codec.dump_item(r.item)) for r in clean
    ]
    np.testing.assert_array_equal([r.target for r in saved], [r.target for r in clean])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("smiles\nCC\nC1CC\n", "line 3: RDKit cannot read the SMILES 'C1CC'"),
        ("smiles,x\nCC,1\n,2\n", "line 3: RDKit cannot read"),
        ("smiles\nCC O\n", "has a space"),
        ("smiles\nCS\n", "line 2: unknown node label S"),
        ("smiles,x\nCC,1,5\n", "3 cells under 2 columns"),
        ("smiles,Smiles\nC,C\n", "two columns are called"),
        ("formula\nCC\n", "--smiles-column"),
        ("smiles,x,\nCC,1,5\n", "3 cells under 2 columns"),
        ("smiles,x\nCC,1\nsmiles,x,y\nCO,1,2\n", "line 3: 3 cells under 2 columns"),
    ],
)
def test_a_bad_table_is_refused_by_line(cli, served, tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    result = cli("predict", served, tmp_path / "bad.csv")
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_an_ambiguous_number_is_refused():
    assert [real_cell(cell, "y") for cell in ("1,5", "0,125", "1,234.5", "\N{MINUS SIGN}2")] == [1.5, 0.125, 1234.5, -2]
    for cell in ("1,234", "<5", "inf"):
        with pytest.raises(InputError, match=f"y is '{cell}'"):
            real_cell(cell, "y")


def test_a_scaffold_split_keeps_each_ring_on_one_side_and_classes_get_a_roc_auc(cli, table, tmp_path):
    flags = [part for key, value in TINY.items() for part in ("--set", f"{key}={value}")]
    flags += [
        "--set",
        "split=scaffold",
        "--set",
        "test=0.5",
        "--set",
        "validation=0.13",
        "--smiles-column",
        "Structure",
    ]
    assert (
        cli(
            "train", "graph-classification", "--data", table, "--out", tmp_path / "c", "--target", "kind", *flags
        ).status
        == 0
    )
    splits = read_checkpoint(tmp_path / "c").splits
    rings = [{k // 5 for k in part} for part in (splits.train, splits.validation, splits.test)]
    assert list(map(len, rings)) == [3, 1, 4]
    scores = cli("evaluate", tmp_path / "c", "--data", table, "--set", "split=all", "--json").json["scores"]
    assert scores[1]["metrics"]["roc_auc"] == 0.5


def test_roc_auc_is_the_share_of_pairs_in_the_right_order():
    rng = np.random.default_rng(0)
    score, truth = rng.integers(0, 5, 50), rng.integers(0, 2, 50)
    pairs = [(a > b) + (a == b) / 2 for a, b in itertools.product(score[truth == 1], score[truth == 0])]
    assert roc_auc(np.column_stack([0.0 * score, score]), truth) == pytest.approx(np.mean(pairs))


def test_json_lines_carry_features_ids_and_targets(cli, tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        {"id": f"g{k}", "num_nodes": 3, "edges": [[0, 1], [2, 1]], "node_features": rng.random((3, 2)).tolist()}
        | {"edge_features": [1.5, k], "target": [k, None if k % 2 else -k]}
        for k in range(20)
    ]
    (tmp_path / "g.jsonl").write_text("\n".join(map(json.dumps, lines)))
    checkpoint = train("graph-regression", tmp_path / "g.jsonl", out=tmp_path / "c", settings=TINY)
    record = checkpoint.task.examples(tmp_path / "g.jsonl", ReadOptions(), 0)[3]
    np.testing.assert_equal((record.id, record.target, record.item.edge_features), ("g3", [3, np.nan], [[1.5], [3]]))
    for line, message in (('{"num_nodes": 2, "edge": [[0, 1]]}', "did you mean 'edges'"), ("{", "not valid JSON")):
        (tmp_path / "g.jsonl").write_text("\n" + line)
        with pytest.raises(InputError, match=f"line 2: .*{message}"):
            checkpoint.task.examples(tmp_path / "g.jsonl", ReadOptions(), 0)


def by_the_authors(weights, molecule):
    """Their 19 channels and their block, for ethanol, whose oxygen is its one acceptor and donor."""
    n, x = molecule.GetNumAtoms(), torch.zeros(19, molecule.GetNumAtoms(), molecule.GetNumAtoms())
    for i, atom in enumerate(molecule.GetAtoms()):
        z = atom.GetAtomicNum()
        hydrogens = sum(other.GetAtomicNum() == 1 for other in atom.GetNeighbors())
        x[:13, i, i] = torch.tensor(
            [z == 1, z == 6, z == 7, z == 8, z == 9, z, z == 8, z == 8, 0, 0, 0, z > 1, hydrogens]
        )
    x[13] = torch.from_numpy(Chem.Get3DDistanceMatrix(molecule))
    x[14] = x[15] = torch.from_numpy(Chem.GetAdjacencyMatrix(molecule))

    def conv(name, x):
        return torch.conv2d(x, weights[f"reg_blocks.0.{name}.weight"], weights[f"reg_blocks.0.{name}.bias"])

    x = conv("skip.conv", torch.cat([x, conv("mlp1.convs.0", x).relu() @ conv("mlp2.convs.0", x).relu()]))
    pooled = torch.cat([x[:, torch.eye(n) > 0].amax(1), x[:, torch.eye(n) == 0].amax(1)])
    return (weights["fc_layers.0.fc.weight"] @ pooled + weights["fc_layers.0.fc.bias"]).numpy()


def test_a_qm9_import_asks_for_its_scaling_and_is_checked_against_the_users_outputs(cli, tmp_path):
    torch.manual_seed(0)
    weights = {name: torch.randn_like(value) for name, value in authors_weights(19, (6,), 1, [(12, 12)]).items()}
    torch.save({"model_state_dict": weights}, tmp_path / "a.tar")
    sdf = write_sdf(tmp_path / "m.sdf", ["CCO"], embed=True)
    theirs = by_the_authors(weights, next(Chem.SDMolSupplier(str(sdf), removeHs=False))) * 2 + 5
    command = "import", tmp_path / "a.tar", "--out", tmp_path / "c"
    scaling = (
        "--mean",
        ",".join(["5"] * 12),
        "--std",
        ",".join(["2"] * 12),
        "--data",
        sdf,
        "--expect",
        tmp_path / "y.npy",
    )

    assert "--mean and --std" in cli(*command).err
    np.save(tmp_path / "y.npy", [theirs * 1.001])
    assert (cli(*command, *scaling).status, (tmp_path / "c").exists()) == (1, False)
    np.save(tmp_path / "y.npy", [theirs])
    assert cli(*command, *scaling, "--json").json["task"]["targets"][0]["unit"] == "debye"


@pytest.mark.slow
def test_a_model_that_needs_coordinates_refuses_input_without_them_and_ignores_rotation(cli, tmp_path):
    sdf = write_sdf(tmp_path / "3d.sdf", ["CCO", "c1ccncc1", "CC(=O)F", "C#N"], embed=True)
    export(ROOT / "artifacts/qm9", sdf, out=tmp_path / "b", buckets=2)
    (tmp_path / "m.csv").write_text("smiles\nCCO\n")
    for file in (tmp_path / "m.csv", write_sdf(tmp_path / "2d.sdf", ["CCO"], embed=False)):
        result = cli("predict", tmp_path / "b", file)
        assert (result.status, "needs 3D coordinates" in result.err) == (2, True)
    ethanol, turned = (next(Chem.SDMolSupplier(str(sdf), removeHs=False)) for _ in range(2))
    turned.GetConformer().SetPositions(np.ascontiguousarray(turned.GetConformer().GetPositions()[:, [1, 2, 0]] + 7))
    with load(tmp_path / "b") as model:
        np.testing.assert_allclose(*model.predict([ethanol, turned]), rtol=1e-5)
        assert model.predict([ethanol])[0, 7] == pytest.approx(-154.9727, abs=0.05)  # QM9's U0, in hartree.
        with pytest.raises(InputError, match="hydrogens' coordinates"):
            model.predict([Chem.RemoveHs(ethanol)])


@pytest.mark.slow
def test_qm9_from_sdf_is_the_same_as_from_the_arrays():
    checkpoint = read_checkpoint(ROOT / "artifacts/qm9")
    codec = checkpoint.task.codec
    from_sdf = list(itertools.islice(codec.read(real_data("graphs/qm9/qm9_12k.zip"), ReadOptions()), 600))
    by_id = {r.id: r for r in itertools.islice(codec.read(real_data("graphs/qm9/qm9_full.npz"), ReadOptions()), 9000)}
    from_arrays = [by_id[record.id] for record in from_sdf]
    for one, other in zip(from_sdf, from_arrays, strict=True):
        np.testing.assert_equal(parts_of(one.item), parts_of(other.item), err_msg=one.id)
        assert codec.label(one) == codec.label(other)
    np.testing.assert_allclose(
        predict_batched(checkpoint, from_sdf[:5]),
        [Original(checkpoint)(r.item) for r in from_arrays[:5]],
        rtol=1e-3,
        atol=1e-5,
    )


@pytest.mark.slow
def test_someones_own_geometric_loop_ends_in_a_bundle_that_counts_triangles(tmp_path):
    error, trivial = runpy.run_path(str(ROOT / "examples/own_loop.py"))["main"](tmp_path)
    assert error < trivial / 3


def test_cross_validation_uses_the_supplied_folds_resumes_and_draws_its_curves(cli, graph_file, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.write(graph_file, "SET/SET.txt")
        for fold in range(10):
            archive.writestr(f"SET/10fold_idx/test_idx-{fold + 1}.txt", f"{fold}\n{fold + 20}\n")
    flags = [part for key, value in TINY.items() for part in ("--set", f"{key}={value}")]
    command = "train", "csl", "--data", tmp_path / "set.zip", "--out", tmp_path / "cv", "--cross-validate", *flags
    first = cli(*command, "--json").json
    splits = read_checkpoint(tmp_path / "cv/fold-4").splits
    assert (splits.test, len({*splits.train, *splits.validation, *splits.test})) == ((3, 23), 40)

    (tmp_path / "cv/fold-7").rename(tmp_path / "gone")
    kept = (tmp_path / "cv/fold-2/manifest.json").stat().st_mtime_ns
    assert cli(*command).status == 2
    again = cli(*command, "--resume", "--plot", tmp_path / "curves.png", "--json").json
    assert (again["histories"], (tmp_path / "cv/fold-2/manifest.json").stat().st_mtime_ns) == (first["histories"], kept)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_papers_measure_picks_on_the_test_folds_and_the_honest_one_does_not():
    runs = [
        {"history": [{"test_error_rate": error} for error in errors], "best_epoch": best, "seconds": 1}
        for errors, best in (((0.5, 0.1, 0.3), 1), ((0.1, 0.3, 0.4), 3))
    ]
    found = summarise(runs)
    assert (found.papers_measure.accuracy, found.papers_measure.epochs) == (pytest.approx(0.8), (2, 2))
    assert found.honest.accuracy == pytest.approx(0.55)


def test_named_data_sets_are_downloaded_once(tmp_path, monkeypatch, graph_file):
    (site := tmp_path / "site").mkdir()
    for name, file in (("TOY", graph_file), ("qm9", write_sdf(tmp_path / "gdb9.sdf", ["CO"], embed=True))):
        with zipfile.ZipFile(site / f"{name}.zip", "w") as archive:
            archive.write(file, file.name)
    (site / "PAGE.zip").write_text("<html>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("GRAPHKILN_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)

        def count(name):
            return len(list(read_graphs(type(tmp_path)(name), ReadOptions(), MoleculeStyle())))

        assert (count("tu:TOY"), count("qm9")) == (40, 1)
        for name, message in (("tu:NONE", "404"), ("tu:PAGE", "not a whole zip")):
            with pytest.raises(InputError, match=message):
                count(name)
        whole = (cached := tmp_path / "cache/TOY.zip").read_bytes()
        for damaged in (whole[:-30], whole[:100] + b"?" + whole[101:]):
            cached.write_bytes(damaged)
            assert (count("tu:TOY"), cached.read_bytes()) == (40, whole)
        server.shutdown()
    assert count("tu:TOY") == 40
    assert sorted(file.name for file in (tmp_path / "cache").iterdir()) == ["TOY.zip", "qm9.zip"]
    for folder in (site, site.as_uri()):
        monkeypatch.setenv("GRAPHKILN_MIRROR", str(folder))
        monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "empty"))
        assert count("tu:TOY") == 40
        with pytest.raises(InputError, match=r"there is no .*NONE\.zip"):
            count("tu:NONE")


@pytest.mark.parametrize(
    ("recipe", "cells", "settings", "message"),
    [
        ("graph-classification", "0 1 x", {}, "mix numbers and text"),
        ("graph-classification", "yes no yes.", {}, "spell each one way"),
        ("graph-classification", "yes no \uff4e\uff4f", {}, "spell each one way"),
        ("graph-classification", "0 1 1e-05", {}, "use graph-regression"),
        ("graph-regression", "0 1 2", {"additive": "targte"}, "did you mean 'target'"),
        ("graph-regression", "NA ? -", {}, "has no labels"),
    ],
)
def test_doubtful_labels_and_misspelt_targets_are_refused(tmp_path, recipe, cells, settings, message):
    (tmp_path / "t.txt").write_text("smiles\ttarget\n" + "".join(f"CC\t{cell}\n" for cell in cells.split() * 5))
    with pytest.raises(InputError, match=message):
        train(recipe, tmp_path / "t.txt", out=tmp_path / "c", settings=settings)


def test_molecules_joined_without_a_separator_are_not_lost(tmp_path):
    (tmp_path / "m.sdf").write_text(Chem.MolToMolBlock(Chem.MolFromSmiles("CC")) * 2)
    with pytest.raises(InputError, match="a second molecule in one record"):
        list(read_graphs(tmp_path / "m.sdf", ReadOptions(), MoleculeStyle()))
