"""Molecules as graphs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.chemistry.drawings import redrawn
from graphkiln.runtime.chemistry.features import hybridisation, rich_graph
from graphkiln.runtime.chemistry.salts import parent
from graphkiln.runtime.chemistry.toolkit import quietly, rdkit, without_hydrogens
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph

# A SMILES, and perhaps the extension of CXSMILES.
SMILES = re.compile(r"(\S+)(\s+\|[^|]*\|)?")
_MAY_BE_A_SALT = re.compile(r"\.|Li|Na|K|Mg|Ca")
_MOST_CHARACTERS = 100 * limits.ATOMS


@dataclass(frozen=True)
class Atoms:
    """What is known of a molecule's atoms, from RDKit or from arrays."""

    symbol: Sequence[str]
    number: Sequence[int] | np.ndarray
    charge: Sequence[int] | np.ndarray
    aromatic: Sequence[bool] | np.ndarray
    hydrogens: Sequence[int] | np.ndarray  # How many each atom has, whether or not they are nodes.
    hybridisation: Sequence[int] | np.ndarray = ()  # 1 to 3 for sp to sp3, and otherwise 0.
    acceptor: Sequence[bool] | np.ndarray = ()
    donor: Sequence[bool] | np.ndarray = ()


@dataclass(frozen=True)
class MoleculeStyle:
    """Nodes are labelled by element, and edges "single", "double", "triple" or "aromatic".

    The node features "basic" are charge, aromatic and hydrogen count. "authors" are those of the PPGN authors'
    QM9: atomic number, acceptor, donor, aromatic, sp, sp2, sp3 and hydrogen count. "rich" are the molecule recipes',
    which also give edges to atoms that are a few bonds apart.
    """

    features: Literal["basic", "authors", "rich"] = "basic"
    hydrogens: bool = False  # Whether hydrogens are nodes.
    coordinates: bool = False
    # Whether a stereo hydrogen or an isotope is a node even without `hydrogens`. True only in older checkpoints.
    drawn_hydrogens: bool = True
    salts: Literal["keep", "strip"] = "keep"  # Every fragment as it is written, or the neutral parent alone.
    # The molecule recipes set the next three. Their defaults are for checkpoints that lack the fields.
    mixtures: bool = False  # Whether a mixture with no single parent is kept whole. Otherwise it is refused.
    redraw: bool = False  # Whether a group that can be drawn in two ways is brought to one.
    rings: Literal["rdkit", "relevant"] = "rdkit"  # RDKit's choice of rings differs between its versions.

    def graph(self, atoms: Atoms, bonds: Any, kinds: Sequence[str], positions: np.ndarray | None) -> Graph:
        if self.features == "rich":
            raise InputError("the molecule recipes need SMILES or SDF; for arrays, use the recipe qm9")
        columns = [atoms.charge, atoms.aromatic, atoms.hydrogens]
        if self.features == "authors":
            one_hot = [np.asarray(atoms.hybridisation) == k for k in (1, 2, 3)]
            columns = [atoms.number, atoms.acceptor, atoms.donor, atoms.aromatic, *one_hot, atoms.hydrogens]
        features = np.array(columns, np.float64).T
        return Graph(len(features), bonds, atoms.symbol, features, kinds, None, positions if self.coordinates else None)

    def from_smiles(self, smiles: str) -> Graph:
        if self.coordinates:
            raise InputError("the model needs 3D coordinates, which SMILES do not have; give an SDF file with them")
        smiles = smiles.strip()
        found = SMILES.match(smiles)
        if found and not found[2] and found[1] != smiles:  # RDKit would take the rest as a name, and drop it.
            raise InputError(f"the SMILES {smiles[:80]!r} has a space in it; remove it")
        molecule = _parse_smiles(found[0]) if found and found[1].isascii() else None
        if molecule is None or not molecule.GetNumAtoms():
            raise InputError(f"RDKit cannot read the SMILES {smiles[:80]!r}; correct it, or remove the row")
        return self.from_rdkit(molecule, ours=True)

    def from_rdkit(self, molecule: Any, *, ours: bool = False) -> Graph:
        """A molecule that is `ours` is already sanitised, and needs no copy."""
        check_atoms(molecule.GetNumHeavyAtoms(), molecule.GetNumAtoms())
        with quietly():
            return self._convert(self._separated(molecule if ours else _sanitised(molecule))[0])

    def kept(self, molecule: Any) -> Any:
        """A sanitised copy of what the model sees of a sound SMILES or molecule."""
        return self._separated(_sanitised(molecule))[0]

    def left_out(self, molecule: Any) -> str:
        """The SMILES of the fragments that the model does not see."""
        if self.salts == "keep" or (isinstance(molecule, str) and not _MAY_BE_A_SALT.search(molecule)):
            return ""
        with quietly():
            fragments = self._separated(_sanitised(molecule))[1]
            return ".".join(rdkit("Chem").MolToSmiles(without_hydrogens(x)) for x in fragments)

    def _separated(self, molecule: Any) -> tuple[Any, list[Any]]:
        """The part that the model sees, and the fragments left out.

        `molecule` must be sanitised, and may be changed.
        """
        molecule = redrawn(molecule) if self.redraw else molecule
        if self.salts == "keep":
            return molecule, []
        if molecule.GetNumAtoms() > molecule.GetNumHeavyAtoms() and not (self.hydrogens and self.coordinates):
            molecule = without_hydrogens(molecule)  # RDKit takes no proton away that is drawn as an atom.
        if not (found := parent(molecule)) and not self.mixtures:
            raise InputError(
                f"{rdkit('Chem').MolToSmiles(molecule)[:80]!r} is a mixture, a metal complex or an uncommon salt, and "
                "the model was trained on single compounds; give the one compound that you mean, or train on a table "
                "that has such entries"
            )
        return found or (molecule, [])

    def _convert(self, molecule: Any) -> Graph:
        chem = rdkit("Chem")
        if self.coordinates:
            if not molecule.GetNumConformers() or not molecule.GetConformer().Is3D():
                raise InputError("the model needs 3D coordinates, and the molecule has none; embed it in 3D first")
            if self.hydrogens and any(atom.GetTotalNumHs() for atom in molecule.GetAtoms()):
                raise InputError("the model needs the hydrogens' coordinates, and some are missing; add them in 3D")
        if self.hydrogens:
            molecule = chem.AddHs(molecule)
        elif molecule.GetNumAtoms() > molecule.GetNumHeavyAtoms():
            molecule = chem.RemoveHs(molecule) if self.drawn_hydrogens else without_hydrogens(molecule)
        positions = molecule.GetConformer().GetPositions() if self.coordinates else None
        if self.features == "rich":
            return rich_graph(molecule, positions, self.rings == "rdkit")
        own = list(molecule.GetAtoms())
        roles = _roles(molecule) if self.features == "authors" else {}
        atoms = Atoms(
            [atom.GetSymbol() for atom in own],
            [atom.GetAtomicNum() for atom in own],
            [atom.GetFormalCharge() for atom in own],
            [atom.GetIsAromatic() for atom in own],
            [atom.GetTotalNumHs(includeNeighbors=True) for atom in own],
            [hybridisation(atom) for atom in own],
            *([k in roles.get(role, ()) for k in range(len(own))] for role in ("Acceptor", "Donor")),
        )
        bonds = list(molecule.GetBonds())
        return self.graph(
            atoms,
            [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds],
            [str(bond.GetBondType()).lower() for bond in bonds],
            positions,
        )


def _sanitised(molecule: Any) -> Any:
    chem = rdkit("Chem")
    if isinstance(molecule, str):
        return chem.MolFromSmiles(molecule.strip())
    perceived, molecule = molecule.HasProp("_StereochemDone"), chem.Mol(molecule)
    chem.SanitizeMol(molecule)  # A caller's molecule may be kekulised, or unchecked.
    # An unchecked molecule has E and Z only as bond directions. Assigning them again could lose what a user set.
    if not perceived and all(bond.GetStereo() <= chem.BondStereo.STEREOANY for bond in molecule.GetBonds()):
        chem.AssignStereochemistry(molecule, cleanIt=True, force=True)
    return molecule


def _parse_smiles(text: str) -> Any:
    """The molecule, or None. In a long SMILES the atoms are counted first, before RDKit searches for rings."""
    limits.check_limit("the SMILES' length in characters", len(text), _MOST_CHARACTERS)
    with quietly():
        if len(text) > limits.ATOMS:
            if (unchecked := rdkit("Chem").MolFromSmiles(text, sanitize=False)) is None:
                return None
            check_atoms(unchecked.GetNumHeavyAtoms(), unchecked.GetNumAtoms())
        return rdkit("Chem").MolFromSmiles(text)


def check_atoms(heavy: int, total: int) -> None:
    limits.check_limit("the number of atoms other than hydrogen", heavy, limits.ATOMS)
    limits.check_limit("the number of atoms", total, 3 * limits.ATOMS)


def compound(molecule: Any, style: MoleculeStyle) -> str:
    """One SMILES for all spellings of what the model sees."""
    with quietly():
        molecule = without_hydrogens(style.kept(molecule))
        for k in range(molecule.GetNumAtoms()):
            (atom := molecule.GetAtomWithIdx(k)).SetIsotope(0)
            atom.SetAtomMapNum(0)
        return str(rdkit("Chem").MolToSmiles(molecule))


def scaffold(molecule: Any, style: MoleculeStyle) -> str:
    """The Bemis-Murcko scaffold's SMILES; empty without a ring."""
    with quietly():
        molecule = without_hydrogens(style.kept(molecule))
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
