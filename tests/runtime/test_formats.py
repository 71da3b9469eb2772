"""The formats of other programs, each against what it is known to mean."""

import gzip
import itertools
import re
import shutil
import tracemalloc

import networkx as nx
import numpy as np
import pybvh
import pytest
from rdkit import Chem

from graphkiln.runtime import GraphkilnWarning, InputError, Word, reading
from graphkiln.runtime.chemistry.molecules import MoleculeStyle, scaffold
from graphkiln.runtime.items.graph import parts_of
from graphkiln.runtime.readers.alist import read_alist
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.motion import read_bvh
from graphkiln.runtime.readers.text import matrices
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.readers.uai import read_uai
from graphkiln.runtime.schema import parse
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.train.tasks.decoding.channel import transmit
from samples import write_bvh
from support import best_by_brute_force, real_data

pytestmark = pytest.mark.filterwarnings("error::graphkiln.runtime.GraphkilnWarning")
STYLE = MoleculeStyle(drawn_hydrogens=False)


def write(file, content):
    data = content.encode() if isinstance(content, str) else content
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(gzip.compress(data) if file.suffix == ".gz" else data)
    return file


def records(path, **options):
    return list(read_graphs(path, ReadOptions(**options), STYLE))


def plain(graph):
    return graph.num_nodes, graph.edges.tolist(), {name: part.tolist() for name, part in parts_of(graph).items()}


# Molecules.


def compound(graph):
    """The same for any order of the atoms."""
    other = nx.Graph()
    other.add_nodes_from(
        (k, {"a": str(a)}) for k, a in enumerate(zip(graph.node_labels, graph.node_features, strict=True))
    )
    other.add_edges_from(
        (*edge, {"b": str(b)}) for edge, b in zip(graph.edges.tolist(), graph.edge_labels, strict=True)
    )
    return nx.weisfeiler_lehman_graph_hash(other, "b", "a")


@pytest.mark.parametrize("hydrogens", [False, True])
@pytest.mark.parametrize(
    "spellings",
    [
        r"CC(=N)c1ccccc1 [H]/N=C(\C)c1ccccc1 [H]N=C(C)C1=CC=CC=C1",
        "CCO [2H]C([2H])([2H])CO [13CH3]CO CCO[3H] [H:1]OCC [H]C([H])([H])CO",
        "CC(N)Cl C[C@]([H])(N)Cl C[C@@]([2H])(N)Cl",
        "c1cc[nH]c1 [2H]n1cccc1",
        "[H][H] [2H][2H]",
    ],
)
def test_one_compound_is_one_graph(spellings, hydrogens):
    style, spellings = MoleculeStyle(hydrogens=hydrogens, drawn_hydrogens=False), spellings.split()
    graphs = [style.from_smiles(smiles) for smiles in spellings]
    Chem.Kekulize(kekulised := Chem.MolFromSmiles(spellings[0]), clearAromaticFlags=True)
    graphs += [style.from_rdkit(each) for each in (kekulised, Chem.MolFromSmiles(spellings[1], sanitize=False))]
    assert len(set(map(compound, graphs))) == len({scaffold(each, STYLE) for each in spellings}) == 1


def test_a_hydrogen_with_a_note_on_it_is_no_node():
    assert plain(STYLE.from_smiles("[2H]OC |SgD:0:label:98%::::|")) == plain(STYLE.from_smiles("OC"))


def test_a_stored_model_gets_its_hydrogens_as_it_was_trained():
    stored = parse(MoleculeStyle, {"features": "basic", "hydrogens": False, "coordinates": False})
    assert stored.from_smiles("[2H]OC").node_labels.tolist() == ["H", "O", "C"]


def test_an_extension_is_no_id_and_rdkit_stays_quiet(tmp_path, capfd):
    text = "smiles id\nC[C@H](N)O |&1:1|\tcpd-1\t7\nC[CH]C |^1:1,$a b;;$| cpd 2\n"
    text += "CCO |r|\n[H+].[Cl-] salt\nC |r salt\nC1C\n"
    found = list(read_graphs(write(tmp_path / "a.cxsmiles", text), ReadOptions({"scaffolds": True}, True), STYLE))
    assert [record.id for record in found[:4]] == ["cpd-1", "cpd 2", 2, "salt"]
    assert [isinstance(record.item, InputError) for record in found] == [False] * 4 + [True] * 2
    with pytest.raises(InputError, match="RDKit cannot use the molecule"):
        STYLE.from_rdkit(Chem.MolFromSmiles("C(C)(C)(C)(C)C", sanitize=False))
    assert capfd.readouterr() == ("", "")


def test_an_sdf_with_a_vendors_note_and_stray_blank_lines(tmp_path):
    one, two = (Chem.MolToMolBlock(Chem.MolFromSmiles(smiles)) for smiles in ("CCO", "[2H]NC"))
    text = f"{one}>  <id>  (1)\na\n\n> <bp>\n78 °C\nor so\n\n$$$$\n\nb{two}> 25 <y>\n\n> <z>\n>5\n$$$$\n"
    found = records(write(tmp_path / "a.sdf", text.lstrip("\n").encode("latin-1")))
    assert [(record.id, record.item.num_nodes) for record in found] == [("a", 3), ("b", 2)]
    assert [record.fields for record in found] == [{"id": "a", "bp": "78 \ufffdC\nor so"}, {"y": "", "z": ">5"}]


# Graphs.


@pytest.mark.parametrize("n", [1, 2, 5, 62, 63, 130])
def test_graph6_is_what_networkx_writes(tmp_path, n):
    graph = nx.gnp_random_graph(n, 0.4, seed=n)
    [record] = records(write(tmp_path / "a.g6", nx.to_graph6_bytes(graph)))
    assert plain(record.item) == (n, sorted(map(sorted, graph.edges)), {})


def test_a_complete_graph_on_a_thousand_nodes_is_within_the_limits(tmp_path):
    n = 1001
    text = f"1\n{n} 0\n" + f"0 {n} {' '.join(map(str, range(n)))}\n" * n
    assert len(records(write(tmp_path / "a.txt", text))[0].item.edges) == n * (n + 1) // 2


def test_a_directed_graph_is_not_read_as_undirected(tmp_path):
    for name, text in (("a.jsonl", '{"num_nodes": 2, "edges": [[0, 1]], "directed": true}'), ("a.g6", "&AO")):
        with pytest.raises(InputError, match=r"directed|digraph6"):
            records(write(tmp_path / name, text))


def write_tu(folder, **tables):
    for role, rows in tables.items():
        write(folder / f"T_{role}.txt", "".join(", ".join(map(str, np.ravel(row))) + "\n" for row in rows))
    return folder


def test_several_columns_of_labels_are_one_label(tmp_path):
    labels = {"node_labels": [[0, 2], [1, 1], [0, 2]], "edge_labels": [[1, 0]], "graph_labels": [[1, 0], [0, 1]]}
    one, two = records(write_tu(tmp_path, A=[[1, 2]], graph_indicator=[1, 1, 2], **labels))
    assert plain(one.item) == (2, [[0, 1]], {"node_labels": ["0:2", "1:1"], "edge_labels": ["1:0"]})
    assert (two.item.node_labels.tolist(), two.fields) == (["0:2"], {"target_0": 0, "target_1": 1})


@pytest.mark.parametrize(("ids", "count"), [([1, 3, 4], 4), ([3, 4, 7], 7), ([2, 4, 5], 6)])
def test_graphs_without_nodes_shift_no_label(tmp_path, ids, count):
    write_tu(tmp_path, A=[[1, 2], [3, 4], [5, 6]], graph_indicator=np.repeat(ids, 2), graph_labels=range(1, count + 1))
    with pytest.warns(GraphkilnWarning, match=f"leaving out {count - 3} of {count} graphs"):
        assert [(r.id + 1, r.target, r.item.edges.tolist()) for r in records(tmp_path)] == [
            (k, k, [[0, 1]]) for k in ids
        ]


def test_graph_labels_that_pandas_or_a_spreadsheet_saved_stay_with_their_graphs(tmp_path):
    write_tu(tmp_path, A=[[1, 2]], graph_indicator=[1, 1, 2])
    for text in (",label\n0,7\n1,8\n", "7,,\n,,\n8,,\n"):
        write(tmp_path / "T_graph_labels.txt", text)
        assert [record.target for record in records(tmp_path)] == [7, 8]


@pytest.mark.parametrize("labels", [[0, 1, 0], [2, 1, 0], [[0, 1], [1, 1], [0, 0]]])
def test_a_number_above_the_graph_labels_shifts_none(tmp_path, labels):
    with pytest.raises(InputError, match=r"3 rows for 2 graphs\. If its first row is a header"):
        records(write_tu(tmp_path, A=[[1, 2]], graph_indicator=[1, 1, 2], graph_labels=labels))


def test_utf_16_in_a_folder_gets_the_message_that_names_the_flag(tmp_path):
    write(tmp_path / "G.txt", "1\n1 0\n0 0\n".encode("utf-16"))
    with pytest.raises(InputError, match="--encoding utf-16"):
        records(tmp_path)


@pytest.mark.parametrize(("edges", "message"), [([], "at all"), ([[1, 2]], "after graph 1")])
def test_a_list_of_edges_that_is_empty_or_cut_off_is_refused(tmp_path, edges, message):
    with pytest.raises(InputError, match=f"T_A.txt lists no edges {message}"):
        assert len(records(write_tu(tmp_path, A=edges, graph_indicator=[1, 1, 2, 2, 3, 3]))) == 3


@pytest.mark.parametrize(("mix_nodes", "mix_edges"), [*itertools.product([False, True], repeat=2)])
def test_a_tudataset_in_any_order_gives_each_graph_its_own_rows(tmp_path, mix_nodes, mix_edges):
    """Graph g is a path of three nodes, which are labelled 3g to 3g + 2. An edge has the sum of its ends' labels."""
    rng, count = np.random.default_rng(0), 3000
    labels = rng.permutation(3 * count) if mix_nodes else np.arange(3 * count)
    pairs = np.array([(k, k + 1) for k in range(3 * count) if k % 3 < 2])
    pairs = rng.permutation(pairs) if mix_edges else pairs
    tables = {"A": np.argsort(labels)[pairs] + 1, "node_labels": labels, "edge_attributes": pairs.sum(1)}
    found = records(write_tu(tmp_path, graph_indicator=labels // 3 + 1, graph_labels=range(count), **tables))
    assert len(found) == count
    for g, (graph, target) in enumerate((record.item, record.target) for record in found):
        assert (target, sorted(graph.node_labels)) == (g, [3 * g, 3 * g + 1, 3 * g + 2])
        assert graph.node_labels[graph.edges].sum(1).tolist() == graph.edge_features.ravel().tolist()
        assert len(graph.edges) == 2


def test_a_tudataset_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "_BLOCK_CHARACTERS", 2000)

    def peak(count):
        edges = np.arange(1, 200 * count + 1).reshape(-1, 2)
        for role, rows in (("A", edges), ("graph_indicator", np.arange(200 * count) // 200 + 1)):
            np.savetxt(tmp_path / f"T_{role}.txt", rows, "%d", ", ")
        tracemalloc.start()
        assert sum(1 for _ in read_graphs(tmp_path, ReadOptions())) == count
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(10)[0] * 1.5 > peak(100)[0]


OGB = {
    "edge": "0,1\n1,2\n0,1\n",
    "num-node-list": "3\n2\n1\n",
    "num-edge-list": "2\n1\n0\n",
    "graph-label": "0\n1\n1\n",
}


def write_ogb(folder, changes):
    for role, text in (OGB | changes).items():
        write(folder / f"raw/{role}.csv.gz", text)
    write(folder / "mapping/mol.csv.gz", "smiles\nC\n")
    return folder


def test_ogb_from_its_folder_its_zip_or_one_of_its_files(tmp_path):
    (root := tmp_path / "set").mkdir()
    write_ogb(root, {"node-feat": "".join(f"{k},1\n" for k in range(6)), "edge-feat": "7\n8\n9\n"})
    archive = tmp_path / shutil.make_archive(tmp_path / "set", "zip", root)
    for path in (root, root / "raw", root / "raw/edge.csv.gz", archive):
        found = records(path)
        assert [(r.target, r.item.edges.tolist()) for r in found] == [(0, [[0, 1], [1, 2]]), (1, [[0, 1]]), (1, [])]
        assert plain(found[1].item)[2] == {"node_features": [[3, 1], [4, 1]], "edge_features": [[9]]}


def test_ogb_labels_may_be_missing(tmp_path):
    found = records(write_ogb(tmp_path, {"graph-label": "1.0,\n,\nnan,0.5\n"}))
    np.testing.assert_equal([list(r.fields.values()) for r in found], [[1, np.nan], [np.nan] * 2, [np.nan, 0.5]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge": "0,1\n1,2\n"}, "has 2 rows, but needs one per edge: 3"),
        ({"edge": "0,1\n1,2\n3,4\n"}, r"graph 1: the edge \(3, 4\) is out of range"),
        ({"graph-label": "0\n1\n"}, "needs one per graph"),
        ({"node_depth": "0\n" * 6}, "node_depth.csv.gz would be dropped"),
    ],
)
def test_a_malformed_ogb_set_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        records(write_ogb(tmp_path, changes))


# Codes.

SHIFTS = np.array([[0, 1, -1, 2], [4, -1, 0, 7]])
MATRIX = np.block([[np.roll(np.eye(5), s, axis=1) * (s >= 0) for s in row] for row in SHIFTS])
CHECKS = tuple(tuple(np.flatnonzero(row).tolist()) for row in MATRIX)
QC = "4 2 5\n\n0 1 -1 2\n4 -1 0 7\n"


def alist_text(h):
    lists = [np.flatnonzero(line) + 1 for line in (*h.T, *h)]
    lines = [h.shape[::-1], (h.sum(0).max(), h.sum(1).max()), h.sum(0), h.sum(1), *lists]
    return "".join(" ".join(str(int(value)) for value in line) + "\n" for line in lines)


def test_an_alist_with_more_checks_than_bits_is_read_only_in_the_order_that_is_named(tmp_path):
    file = write(tmp_path / "h.alist", alist_text(MATRIX.T))
    with pytest.raises(InputError, match=r"rows first, for a code of 20 bits and 10 checks, pass --alist-order rows"):
        read_alist(file)
    with reading(alist_order="rows"):
        assert (read_alist(file).bits, read_alist(file).checks) == (20, CHECKS)
    with reading(alist_order="columns"):
        assert (read_alist(file).bits, len(read_alist(file).checks)) == (10, 20)


def test_a_quasi_cyclic_code_is_its_shifted_identities(tmp_path):
    assert read_alist(write(tmp_path / "h.qc", QC)) == read_alist(write(tmp_path / "h.alist", alist_text(MATRIX)))


def test_punctured_bits_are_not_sent_and_need_not_be_given(tmp_path):
    code = read_alist(write(tmp_path / "h.QC.gz", QC + "\n1 0 1 1\n"))
    assert (code.checks, code.punctured) == (CHECKS, (5, 6, 7, 8, 9))
    llr = transmit(code, 1, 3, 0, np.random.default_rng(0))[1][0]
    assert np.flatnonzero(llr == 0).tolist() == [5, 6, 7, 8, 9]
    for given in (llr, llr[llr != 0]):
        np.testing.assert_array_equal(DecoderCodec(code).accept(Word(given)).llr, llr)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (QC.replace("4 2 5", "2 4 5"), "line 3: expected 2 shifts"),
        (QC.replace("4 2 5", "4 3 5"), "ends after 2"),
        (QC.replace("4 2 5", "4 1 5"), "line 4: .* only a puncturing line"),
        (QC.replace("-1 2", "-2 2"), "the shift -2"),
        (QC + "1 1 1 1\n1 1 1 1\n", "line 6: more lines follow"),
    ],
)
def test_a_malformed_quasi_cyclic_code_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_alist(write(tmp_path / "h.qc", text))


# Graphical models.


@pytest.mark.parametrize("name", ["m.LG", "m.lg.gz", "m.uai.LG"])
def test_the_tables_of_an_lg_file_are_logarithms(tmp_path, name):
    model = read_uai(write(tmp_path / name, "MARKOV 2 2 2 2 1 0 2 0 1\n2 0.5 0\n4 -inf -2\n0 -1000"))
    assert [table.tolist() for table in model.tables] == [[0.5, 0], [[-np.inf, -2], [0, -1000]]]
    assert best_by_brute_force(model, {}) == (0, (1, 0))


def test_a_bayes_table_that_does_not_sum_to_one_is_named_and_used(tmp_path):
    text = "BAYES 2 3 2 2 1 0 2 0 1 3 0.33 0.33 0.33 6 0.5 0.5 0.1 0.9 {} 0.8"
    read_uai(write(tmp_path / "m.uai", text.format(0.2)))
    with pytest.warns(GraphkilnWarning, match="table of factor 1, for variable 1, sums to 1.4"):
        assert read_uai(write(tmp_path / "m.uai", text.format(0.6))).tables[1][2, 0] == np.log(0.6)


# Motion.


def with_positions(file, place):
    """The sample clip with six channels on each joint; `place` gives the positions from the offsets and the frames."""
    head, _, rows = write_bvh(file, 30).read_text().partition("Frame Time: ")
    frames = np.loadtxt(rows.splitlines()[1:])
    offsets = np.array([[1, 0, 0], [0, -4, 0], [-1, 0, 0], [0, -4, 0]])
    positions = np.broadcast_to(place(offsets, np.arange(30)[:, None, None]), (30, 4, 3))
    joints = np.concatenate([positions[..., ::-1], frames[:, 6:].reshape(30, 4, 3)], axis=2).reshape(30, -1)
    head = head.replace("CHANNELS 3", "CHANNELS 6 Zposition Yposition Xposition")
    lines = [" ".join(map(str, row)) for row in np.hstack([frames[:, :6], joints])]
    return write(file, f"{head}Frame Time: {1 / 120}\n" + "\n".join(lines))


@pytest.mark.parametrize("place", [lambda offsets, t: offsets, lambda offsets, t: 0], ids=["offsets", "zeros"])
def test_six_channels_a_joint_are_the_same_motion_and_are_continued_as_six(tmp_path, place):
    three, six = (
        read_bvh(File(file)) for file in (write_bvh(tmp_path / "3.bvh", 30), with_positions(tmp_path / "6.bvh", place))
    )
    for name, bvh in (("3", three), ("6", six)):
        with (tmp_path / f"{name}-next.bvh").open("wb") as stream:
            bvh.write_continued(stream, three.clip.rotations[:5], 2)
    for one, other in ((three, six), [read_bvh(File(tmp_path / f"{name}-next.bvh")) for name in "36"]):
        assert one.skeleton == other.skeleton
        np.testing.assert_array_equal(one.clip.rotations, other.clip.rotations)
    assert len(other.clip.rotations) == 40


def test_notes_around_the_frame_time_change_nothing(tmp_path):
    clean = write_bvh(tmp_path / "a.bvh", 5)
    text = re.sub(r"(Frame Time: \S+)", r"\1 s", clean.read_text().replace("MOTION", "# take 2\nMOTION"))
    one, other = read_bvh(File(clean)), read_bvh(File(write(tmp_path / "b.bvh", text)))
    assert (one.frame_seconds, one.clip.rotations.tolist()) == (other.frame_seconds, other.clip.rotations.tolist())


def test_a_joint_that_slides_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"'LeftHip' slides by 2\.9"):
        read_bvh(File(with_positions(tmp_path / "a.bvh", lambda offsets, t: offsets + t / 10 * [[1], [0], [0], [0]])))


def test_a_real_bvh_file_is_read_as_the_bvh_library_reads_it():
    file = real_data("motion/bvh/10_03.bvh")
    ours, theirs = read_bvh(File(file)), pybvh.read_bvh_file(file, world_up="+y")
    np.testing.assert_array_equal(ours.parsed.node_positions(), theirs.node_positions())
    assert ours.frame_seconds == theirs.frame_time


def test_an_empty_line_before_the_end_of_a_molecule_changes_nothing(tmp_path):
    blocks = [Chem.MolToMolBlock(Chem.MolFromSmiles(smiles)) + "$$$$\n" for smiles in ("CCO", "CN")]
    clean, spaced = (
        write(tmp_path / "m.sdf", "".join(blocks).replace("M  END", end)) and records(tmp_path / "m.sdf")
        for end in ("M  END", "\nM  END")
    )
    assert [plain(r.item) for r in spaced] == [plain(r.item) for r in clean]
    assert len(clean) == 2


def test_a_polymer_is_not_its_repeating_unit(tmp_path):
    with pytest.raises(InputError, match="polymer"):
        records(write(tmp_path / "m.smi", "*CCO* |Sg:n:1,2,3::ht|\n"))


@pytest.mark.parametrize("header", [True, False])
def test_sparse6_is_read_as_networkx_wrote_it(tmp_path, header):
    graphs = [nx.cycle_graph(5), nx.gnm_random_graph(70, 90, 0)]
    file = write(tmp_path / "g.s6", b"".join(nx.to_sparse6_bytes(graph, header=header) for graph in graphs))
    assert [r.item.edges.tolist() for r in records(file)] == [sorted(map(sorted, graph.edges)) for graph in graphs]


def test_edges_that_are_partly_listed_one_way_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"\(2, 3\) is listed one way"):
        records(write_tu(tmp_path, A=[[1, 2], [2, 1], [2, 3]], graph_indicator=[1, 1, 1]))
