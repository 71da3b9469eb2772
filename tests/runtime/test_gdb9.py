"""The spurious formal charges of MoleculeNet's QM9."""

import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem import AllChem

from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.text.records import ReadOptions

STYLE = MoleculeStyle(hydrogens=True, coordinates=True)


def read(file, smiles, charges, bonds):
    """The true molecule's graph, and the record of a file that has these charges and bond orders in its place."""
    true = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(true, randomSeed=0)
    stated = Chem.Mol(true)
    for atom, charge in charges.items():
        stated.GetAtomWithIdx(atom).SetFormalCharge(charge)
    for ends, order in bonds.items():
        stated.GetBondBetweenAtoms(*ends).SetBondType(Chem.BondType.values[order])
    stated.SetProp("_Name", "gdb_7")
    file.write_text(Chem.MolToMolBlock(stated) + "> <mu>\n1.5\n\n$$$$\n")
    [record] = read_graphs(file, ReadOptions(), STYLE)
    return STYLE.from_rdkit(true), record


def bonds_of(graph):
    return sorted(zip(np.sort(graph.edges).tolist(), graph.edge_labels.tolist(), strict=True))


@pytest.mark.parametrize(
    ("smiles", "charges", "bonds"),
    [
        ("CCN", {2: 1}, {}),  # RDKit would add a hydrogen that has no coordinates.
        ("CC(=O)N", {2: -1, 3: 1}, {(1, 2): 1, (1, 3): 2}),
        ("C[N+](=O)[O-]", {}, {}),  # These charges are true, and stay.
    ],
)
def test_a_molecule_of_gdb9_has_only_the_charges_that_it_needs(tmp_path, smiles, charges, bonds):
    true, record = read(tmp_path / "gdb9.sdf", smiles, charges, bonds)
    np.testing.assert_equal(record.item.node_features, true.node_features)
    np.testing.assert_allclose(record.item.positions, true.positions, atol=1e-4)
    assert (bonds_of(record.item), record.id, record.fields) == (bonds_of(true), "gdb_7", {"mu": "1.5"})


def test_any_other_file_keeps_its_charges(tmp_path):
    _, record = read(tmp_path / "mine.sdf", "CC(=O)N", {2: -1, 3: 1}, {(1, 2): 1, (1, 3): 2})
    assert record.item.node_features[:4, 0].tolist() == [0, 0, -1, 1]
