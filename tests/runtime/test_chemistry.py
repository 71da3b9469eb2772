"""What the molecule recipes see of a molecule."""

import itertools

import networkx
import numpy as np
import pytest

pytest.importorskip("rdkit")

from rdkit import Chem
from rdkit.Chem import Crippen, rdMolDescriptors

from graphkiln.runtime import InputError
from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.chemistry.rings import listed_rings, relevant_rings

STYLE = MoleculeStyle("rich", drawn_hydrogens=False, salts="strip", mixtures=True, redraw=True, rings="relevant")
COMPOUNDS = [
    "C",
    "C[C@H](N)C(=O)O",
    "C/C=C\\c1ccc2[nH]ccc2c1",
    "CN1CC[C@]23c4c5ccc(O)c4O[C@H]2[C@@H](O)C=C[C@H]3[C@H]1C5",
    "C12C3C4C1C5C2C3C45",
    "O=[N+]([O-])c1ccc(C#N)cc1",
    "C[C@H]1CC[C@@H](C)CC1",
    "CC(=O)[O-].CC(=O)[O-].[Zn+2]",
    "CCO.CCN",
    "[NH3]->[Pt](Cl)(Cl)<-[NH3]",
]


def contents(graph):
    """Equal for two orders of the same atoms."""
    atoms = [(label, *row) for label, row in zip(graph.node_labels.tolist(), graph.node_features.tolist(), strict=True)]
    pairs = zip(graph.edges.tolist(), graph.edge_labels.tolist(), graph.edge_features.tolist(), strict=True)
    return sorted(atoms), sorted((sorted([atoms[i], atoms[j]]), label, row) for (i, j), label, row in pairs)


@pytest.mark.parametrize("smiles", COMPOUNDS)
def test_every_spelling_of_a_compound_is_one_graph(smiles):
    molecule, expected = Chem.MolFromSmiles(smiles), contents(STYLE.from_smiles(smiles))
    for spelling in Chem.MolToRandomSmilesVect(molecule, 8, randomSeed=1):
        assert contents(STYLE.from_smiles(spelling)) == expected, spelling
    kekulised = Chem.Mol(molecule)
    Chem.Kekulize(kekulised, clearAromaticFlags=True)
    for other in (kekulised, Chem.AddHs(molecule), Chem.MolFromMolBlock(Chem.MolToMolBlock(molecule))):
        assert contents(STYLE.from_rdkit(other)) == expected


@pytest.mark.parametrize(
    "spellings",
    [
        ["C[C@H](N)C(=O)O", "C[C@@H](N)C(=O)O", "CC(N)C(=O)O"],
        ["C/C=C/C", "C/C=C\\C", "CC=CC"],
        ["C[C@H]1CC[C@@H](C)CC1", "C[C@H]1CC[C@H](C)CC1", "CC1CCC(C)CC1"],
    ],
)
def test_stereoisomers_differ(spellings):
    assert len({str(contents(STYLE.from_smiles(smiles))) for smiles in spellings}) == 3


@pytest.mark.parametrize(
    ("written", "plain", "left_out"),
    [
        ("CC(=O)[O-].[Na+]", "CC(=O)O", "[Na+]"),
        ("[Cl-].C[NH3+]", "CN", "[Cl-]"),
        ("OS(=O)(=O)O.CN.O", "CN", "O=S(=O)(O)O.O"),
        ("C[N+](C)(C)C.[Br-]", "C[N+](C)(C)C", "[Br-]"),
        ("[NH3+]CC(=O)[O-]", "NCC(=O)O", ""),
        ("C[N@H+](CC)CCC.[Cl-]", "CN(CC)CCC", "[Cl-]"),
        ("C1.C1", "CC", ""),
        ("[2H][C@@H](C)O", "CCO", ""),
        ("[H]/N=C(/C)CC", "N=C(C)CC", ""),
        ("[13CH4]", "C", ""),
    ],
)
def test_a_salt_or_a_labelled_compound_is_its_neutral_parent(written, plain, left_out):
    assert contents(STYLE.from_smiles(written)) == contents(STYLE.from_smiles(plain))
    assert contents(STYLE.from_rdkit(Chem.AddHs(Chem.MolFromSmiles(written)))) == contents(STYLE.from_smiles(plain))
    assert STYLE.left_out(written) == STYLE.left_out(Chem.MolFromSmiles(written)) == left_out


@pytest.mark.parametrize(
    "smiles",
    ["CC(=O)[O-].CC(=O)[O-].[Hg+2]", "CCCC(=O)[O-].[Ag+]", "c1ccccc1O.CCCCCN", "[Na+].[Cl-]", "CCCCO.[O-][As](=O)(O)O"],
)
def test_what_is_no_common_salt_is_kept_whole_or_refused(smiles):
    assert STYLE.from_smiles(smiles).num_nodes == Chem.MolFromSmiles(smiles).GetNumAtoms()
    assert STYLE.left_out(smiles) == ""
    with pytest.raises(InputError, match="a mixture, a metal complex or an uncommon salt"):
        MoleculeStyle("rich", drawn_hydrogens=False, salts="strip").from_smiles(smiles)


@pytest.mark.parametrize(
    "drawings",
    [("O=S1CCC1", "[O-][S+]1CCC1"), ("CC(=O)O[Na]", "CC(=O)[O-].[Na+]"), ("CN=[N+]=[N-]", "C[N-][N+]#N")],
)
def test_two_drawings_of_a_group_are_one_graph(drawings):
    assert contents(STYLE.from_smiles(drawings[0])) == contents(STYLE.from_smiles(drawings[1]))


def test_a_racemate_is_not_the_enantiomer_that_is_drawn():
    racemate, unknown, one = (STYLE.from_smiles(s) for s in ("C[C@H](N)CO |&1:1|", "CC(N)CO", "C[C@H](N)CO"))
    assert contents(racemate) == contents(unknown) != contents(one)


@pytest.mark.parametrize("smiles", ["C/C=C/CO", "C/C=C\\CO", "C[C@H](N)/C=N/O"])
def test_a_molecule_that_was_never_sanitised_keeps_its_stereochemistry(smiles):
    assert contents(STYLE.from_rdkit(Chem.MolFromSmiles(smiles, sanitize=False))) == contents(STYLE.from_smiles(smiles))


@pytest.mark.parametrize("seed", range(40))
def test_the_rings_are_the_cycles_that_are_no_sum_of_shorter_ones(seed):
    graph = networkx.gnm_random_graph(n := 6 + seed % 7, n + 1 + seed % 4, seed)
    bit, sums, rings = {frozenset(edge): 1 << k for k, edge in enumerate(graph.edges)}, {0}, []
    for _, cycles in itertools.groupby(sorted(networkx.simple_cycles(graph), key=len), len):
        bonds = {sum(bit[frozenset(pair)] for pair in itertools.pairwise([*c, c[0]])): c for c in cycles}
        rings += [cycle for own, cycle in bonds.items() if own not in sums]
        for own in bonds:
            sums |= {own ^ each for each in sums}
    found, expected = relevant_rings(n, list(graph.edges)), listed_rings(n, rings)
    np.testing.assert_array_equal(found.of_atoms, expected.of_atoms)
    np.testing.assert_array_equal(found.shared, expected.shared)


def test_salts_can_be_kept_and_a_complex_that_cannot_be_neutral_stays_charged():
    kept = MoleculeStyle("rich", drawn_hydrogens=False).from_smiles("CC(=O)[O-].[Na+]")
    assert kept.node_features[:, 0].tolist() == [0, 0, 0, -1, 1]
    assert 4 not in kept.edges
    assert STYLE.from_smiles("F[Sb-](F)(F)(F)(F)F.[Na+]").node_features[:, 0].tolist() == [0, -1, *[0] * 5, 1]


@pytest.mark.parametrize("smiles", COMPOUNDS[:7])
def test_distances_and_shares_agree_with_the_whole_molecule(smiles):
    molecule, graph = Chem.MolFromSmiles(smiles), STYLE.from_smiles(smiles)
    lengths = networkx.all_pairs_shortest_path_length(networkx.Graph(Chem.GetAdjacencyMatrix(molecule)), cutoff=4)
    found = zip(map(tuple, graph.edges.tolist()), graph.edge_labels.tolist(), strict=True)
    assert {pair: int(label[0]) if "apart" in label else 1 for pair, label in found} == {
        (i, j): length for i, own in lengths for j, length in own.items() if i < j
    }
    whole = 2 * Crippen.MolLogP(molecule), Crippen.MolMR(molecule) / 5, rdMolDescriptors.CalcTPSA(molecule) / 20, 0
    np.testing.assert_allclose(graph.node_features[:, -4:].sum(axis=0), whole, atol=1e-4)


def test_the_columns_that_checkpoints_depend_on():
    graph = STYLE.from_smiles("C[C@H](O)/C=C/c1ccco1")
    #           charge, aromatic, weight, R, S; hydrogens 0 to 3; degree 1 to 4; sp to sp3; in 1 or 2 rings; of 3 to 7
    carbinol = [0, 0, 0.12011, 0, 1, *[0, 1, 0, 0], *[0, 0, 1, 0], *[0, 0, 1], 0, 0, *[0, 0, 0, 0, 0]]
    ring_oxygen = [0, 1, 0.15999, 0, 0, *[1, 0, 0, 0], *[0, 1, 0, 0], *[0, 1, 0], 1, 0, *[0, 0, 1, 0, 0]]
    np.testing.assert_allclose(graph.node_features[[1, 9], :-4], [carbinol, ring_oxygen])
    # Wildman and Crippen's type O1, and Ertl's aromatic oxygen.
    np.testing.assert_allclose(graph.node_features[9, -4:-1], [2 * 0.1552, 1.08 / 5, 13.14 / 20])
    pairs = dict(
        zip(
            map(tuple, graph.edges.tolist()),
            zip(graph.edge_labels, graph.edge_features.tolist(), strict=True),
            strict=True,
        )
    )
    assert pairs[3, 4] == ("double", [0, 1, 1, 0])
    assert pairs[5, 7] == ("2 bonds apart", [1, 0, 0, 0])
