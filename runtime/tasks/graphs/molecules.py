"""Molecules as graphs. RDKit is imported when the first one arrives."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.graphs.graph import Graph

_HYBRIDISATIONS = {"SP": 1, "SP2": 2, "SP3": 3}


@dataclass(frozen=True)
class Atoms:
    """What is known of a molecule's atoms, from RDKit or from arrays."""

    symbol: Sequence[str]
    number: Sequence[int] | np.ndarray
    charge: Sequence[int] | np.ndarray
    aromatic: Sequence[bool] | np.ndarray
    hydrogens: Sequence[int] | np.ndarray  # Bound to each, whether or not they are nodes.
    hybridisation: Sequence[int] | np.ndarray = ()  # 1 to 3 for sp to sp3, and otherwise 0.
    acceptor: Sequence[bool] | np.ndarray = ()
    donor: Sequence[bool] | np.ndarray = ()


@dataclass(frozen=True)
class MoleculeStyle:
    """Nodes are labelled by element, and edges "single", "double", "triple" or "aromatic".

    The node features "basic" are charge, aromatic and hydrogen count. "authors" are those of the PPGN authors'
    QM9: atomic number, acceptor, donor, aromatic, sp, sp2, sp3 and hydrogen count.
    """

    features: Literal["basic", "authors"] = "basic"
    hydrogens: bool = False  # Whether they are nodes.
    coordinates: bool = False

    def graph(self, atoms: Atoms, bonds: Any, kinds: Sequence[str], positions: np.ndarray | None) -> Graph:
        columns = [atoms.charge, atoms.aromatic, atoms.hydrogens]
        if self.features == "authors":
            one_hot = [np.asarray(atoms.hybridisation) == k for k in (1, 2, 3)]
            columns = [atoms.number, atoms.acceptor, atoms.donor, atoms.aromatic, *one_hot, atoms.hydrogens]
        features = np.array(columns, np.float64).T
        return Graph(len(features), bonds, atoms.symbol, features, kinds, None, positions if self.coordinates else None)

    def from_smiles(self, smiles: str) -> Graph:
        if self.coordinates:
            raise InputError("the model needs 3D coordinates, which SMILES do not have; give an SDF file with them")
        if len(smiles.split()) > 1 and "|" not in smiles:  # RDKit would take the rest as a name, and drop it.
            raise InputError(f"the SMILES {smiles[:80]!r} has a space in it; remove it")
        with rdkit("rdBase").BlockLogs():
            molecule = rdkit("Chem").MolFromSmiles(smiles.strip()) if smiles.isascii() else None
        if molecule is None or not molecule.GetNumAtoms():
            raise InputError(f"RDKit cannot read the SMILES {smiles[:80]!r}; correct it, or remove the row")
        return self.from_rdkit(molecule)

    def from_rdkit(self, molecule: Any) -> Graph:
        chem = rdkit("Chem")
        if self.coordinates:
            if not molecule.GetNumConformers() or not molecule.GetConformer().Is3D():
                raise InputError("the model needs 3D coordinates, and the molecule has none; embed it in 3D first")
            if self.hydrogens and any(atom.GetTotalNumHs() for atom in molecule.GetAtoms()):
                raise InputError("the model needs the hydrogens' coordinates, and some are missing; add them in 3D")
        with rdkit("rdBase").BlockLogs():
            molecule = chem.AddHs(molecule) if self.hydrogens else chem.RemoveHs(molecule)
        own = list(molecule.GetAtoms())
        roles = _roles(molecule) if self.features == "authors" else {}
        atoms = Atoms(
            [atom.GetSymbol() for atom in own],
            [atom.GetAtomicNum() for atom in own],
            [atom.GetFormalCharge() for atom in own],
            [atom.GetIsAromatic() for atom in own],
            [atom.GetTotalNumHs(includeNeighbors=True) for atom in own],
            [_HYBRIDISATIONS.get(str(atom.GetHybridization()), 0) for atom in own],
            *([k in roles.get(role, ()) for k in range(len(own))] for role in ("Acceptor", "Donor")),
        )
        bonds = list(molecule.GetBonds())
        return self.graph(
            atoms,
            [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds],
            [str(bond.GetBondType()).lower() for bond in bonds],
            molecule.GetConformer().GetPositions() if self.coordinates else None,
        )


def rdkit(module: str) -> Any:
    return importlib.import_module(f"rdkit.{module}")


def scaffold(molecule: Any) -> str:
    """The Bemis-Murcko scaffold's SMILES; empty without a ring."""
    chem = rdkit("Chem")
    molecule = chem.MolFromSmiles(molecule) if isinstance(molecule, str) else chem.RemoveHs(molecule)
    return str(rdkit("Chem.Scaffolds.MurckoScaffold").MurckoScaffoldSmiles(mol=molecule))


def _roles(molecule: Any) -> dict[str, set[int]]:
    return {
        role: {k for found in _factory().GetFeaturesForMol(molecule, includeOnly=role) for k in found.GetAtomIds()}
        for role in ("Acceptor", "Donor")
    }


@cache
def _factory() -> Any:
    definitions = Path(rdkit("RDConfig").RDDataDir, "BaseFeatures.fdef")
    return rdkit("Chem.ChemicalFeatures").BuildFeatureFactory(str(definitions))
