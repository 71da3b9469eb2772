"""No score counts an item that the model has learnt from, whatever file it comes in."""

import json
from base64 import b64decode

import networkx
import numpy as np
import pytest
from rdkit import Chem

from graphkiln.export import export
from graphkiln.runtime import Graph, GraphkilnWarning, read_graphs
from graphkiln.runtime.items.graph import select_nodes
from graphkiln.runtime.readers.text.records import Record
from graphkiln.train import load_checkpoint, save_checkpoint, train
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.data.digests import digests
from graphkiln.train.data.seen import Seen
from support import edit_manifest, random_graph

RINGS = ["", "C1CC1", "C1CCC1", "C1CCOC1", "C1CCNC1", "c1ccco1", "c1cccs1", "C1COC1"]
ROWS = [f"{a}{'C' * n}{ring},{(n + len(ring)) % 2}" for a in ("O", "N", "Cl") for n in (1, 2, 3) for ring in RINGS]
TINY = {"width": 4, "blocks": 1, "epochs": 1, "descriptors": 0, "targets": ["y"], "test": 0.25}


def write(file, rows):
    file.write_text("\n".join(["smiles,y", *rows]))
    return file


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    train("molecule-classification", write(folder / "t.csv", ROWS), out=folder / "c", settings=TINY)
    export(folder / "c", folder / "t.csv", out=folder / "b", buckets=1, batch=1)
    return folder


@pytest.fixture
def scored(cli):
    def score(path, data, *flags):
        first = cli("evaluate", path, "--data", data, "--json", *flags).json["scores"][0]
        return first["items"], first["condition"].get("left_out"), pytest.approx(first["metrics"]["roc_auc"])

    return score


@pytest.fixture
def respelt(tmp_path):
    """The same molecules, in another order and spelling."""
    pairs = (row.split(",") for row in ROWS[::-1])
    return write(
        tmp_path / "other.csv", [f"{Chem.MolToSmiles(Chem.MolFromSmiles(s), rootedAtAtom=1)},{y}" for s, y in pairs]
    )


def test_an_edited_table_gets_the_score_of_its_test_rows(trained, scored, respelt, tmp_path):
    items, _, score = scored(trained / "c", trained / "t.csv")
    assert scored(trained / "c", respelt) == (items, len(ROWS) - items, score.expected)
    assert scored(trained / "c", write(tmp_path / "t.csv", [*ROWS, "CCOCC,1"]))[:2] == (items + 1, len(ROWS) - items)
    assert scored(trained / "c", respelt, "--set", "split=all")[:2] == (len(ROWS), None)


def test_a_checkpoint_that_was_loaded_and_saved_knows_them_too(trained, scored, cli, respelt, tmp_path):
    own = load_checkpoint(trained / "c")
    save_checkpoint(own.network, tmp_path / "c", encoding=own.encoding, targets=own.targets)
    items, left_out, score = scored(trained / "c", respelt)
    assert scored(tmp_path / "c", respelt) == (items, left_out, score.expected)
    sample = read_graphs(trained / "t.csv")
    graphs = [read_checkpoint(trained / "c").task.codec.accept(record.molecule) for record in sample.records]
    export(own.network, graphs, out=tmp_path / "b", encoding=own.encoding, targets=own.targets, buckets=1, batch=1)
    assert read_checkpoint(tmp_path / "b").splits == read_checkpoint(trained / "b").splits


def test_a_bundle_notices_an_overlap_and_asks_for_its_checkpoint(
    trained, scored, cli, respelt, graph_checkpoint, tmp_path
):
    assert scored(trained / "b", trained / "t.csv")[0] == 18
    refused = cli("evaluate", trained / "b", "--data", respelt, "--min", "roc_auc=0")
    assert (refused.status, "--checkpoint" in refused.err) == (2, True)
    assert scored(trained / "b", respelt, "--checkpoint", trained / "c")[:2] == (18, 54)
    assert "other weights" in cli("evaluate", trained / "b", "--data", respelt, "--checkpoint", graph_checkpoint).err
    fresh = write(tmp_path / "new.csv", [f"C{row[1:]}" for row in ROWS[:24]])
    assert scored(trained / "b", fresh)[:2] == (24, None)
    assert "may hold some" in cli("evaluate", trained / "b", "--data", fresh).err
    gate = "evaluate", trained / "b", "--data", fresh, "--min", "roc_auc=0"
    assert (cli(*gate).status, cli(*gate, "--checkpoint", trained / "c").status) == (2, 0)


def test_an_older_checkpoint_refuses_a_changed_table_of_the_same_name(trained, cli, copy, tmp_path):
    splits = json.loads(((old := copy(trained / "c")) / "splits.json").read_text())
    (old / "splits.json").write_text(json.dumps({key: value for key, value in splits.items() if key != "seen"}))
    edit_manifest(old)
    assert cli("evaluate", old, "--data", trained / "t.csv").status == 0
    assert "kept no record" in (refused := cli("evaluate", old, "--data", write(tmp_path / "t.csv", ROWS[1:]))).err
    assert refused.status == 2
    renamed = "evaluate", old, "--data", write(tmp_path / "u.csv", ROWS[1:])
    assert (cli(*renamed).status, cli(*renamed, "--min", "roc_auc=0").status) == (0, 2)


def test_a_split_column_makes_no_test_item_of_a_training_molecule(tmp_path):
    rows = [f"{row},train" for row in ROWS[:40]] + [f"{row},test" for row in ROWS[30:50]]
    (file := tmp_path / "t.csv").write_text("\n".join(["smiles,y,part", *rows]))
    with pytest.warns(GraphkilnWarning, match="leaving out 10 of 20 test molecules"):
        found = train("molecule-classification", file, out=tmp_path / "c", settings=TINY | {"split_column": "part"})
    assert found.splits.test == tuple(range(50, 60))


def test_what_the_first_weights_have_learnt_is_no_test_item(trained, tmp_path):
    settings = TINY | {"start_from": str(trained / "c"), "split_seed": 1}
    with pytest.warns(GraphkilnWarning, match=r"leaving out \d+ of 18 test items"):
        tuned = train("molecule-classification", trained / "t.csv", out=tmp_path / "c", settings=settings)
    assert set() < set(tuned.splits.test) < set(read_checkpoint(trained / "c").splits.test)


def test_a_molecule_that_stands_twice_is_on_one_side_of_the_split(tmp_path):
    settings = {"width": 4, "blocks": 1, "epochs": 1, "targets": ["y"]}
    splits = train(
        "graph-classification", write(tmp_path / "t.csv", 2 * ROWS), out=tmp_path / "c", settings=settings
    ).splits
    assert {k % len(ROWS) for k in splits.test}.isdisjoint(k % len(ROWS) for k in splits.train)


def test_a_test_item_with_a_twin_in_training_counts_once():
    twins = [Record(Graph(2, [(0, 1)]), label) for label in (0, 1, 1)]
    assert Seen().with_items([twins[0].item], twins[1:2]).unseen(twins) == [1]


def test_graphs_have_one_digest_exactly_if_they_are_isomorphic():
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, features=True) for _ in range(30)]
    assert (digests(graphs) == digests(select_nodes(g, rng.permutation(g.num_nodes)) for g in graphs)).all()
    atlas = [Graph(len(each), list(each.edges)) for each in networkx.graph_atlas_g()[1:]]
    assert len(set(digests(atlas).tolist())) == len(atlas)
    # The ten circular skip-link graphs of Murphy et al., each relabelled in two ways.
    rng, skips = np.random.default_rng(0), (2, 3, 4, 5, 6, 9, 11, 12, 13, 16)
    edges = [[(k, (k + step) % 41) for k in range(41) for step in (1, skip)] for skip in 2 * skips]
    assert len(set(digests(Graph(41, rng.permutation(41)[np.array(own)]) for own in edges).tolist())) == 10


def test_a_sketch_shows_an_overlap_of_many_and_little_of_one():
    members, others = ([Record(k) for k in range(start, start + 4000)] for start in (0, 4000))
    sketch = Seen().with_items([record.item for record in members]).sketched()
    assert not sketch.learnt and len(sketch.sketches[0]) * 6 < 4.1 * len(members)
    assert sketch.may_overlap(members[:40]) and sketch.may_overlap(members[:400] + others[:2000])
    assert not sketch.may_overlap(others)
    bits = np.unpackbits(np.frombuffer(b64decode(sketch.sketches[0]), np.uint8))
    inside, outside = (bits[digests(r.item for r in own) % np.uint64(len(bits))].mean() for own in (members, others))
    assert (inside, outside) == pytest.approx((0.75, 0.36), abs=0.03)
