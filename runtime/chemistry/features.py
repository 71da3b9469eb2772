"""What the molecule recipes see of a molecule. Checkpoints depend on every column, so none may change.

Nothing here depends on the order in which the atoms were written, except the rings that RDKit chooses.
"""

from typing import Any

import numpy as np

from graphkiln.runtime.chemistry.rings import Rings, listed_rings, relevant_rings
from graphkiln.runtime.chemistry.toolkit import atoms_of, rdkit
from graphkiln.runtime.items.graph import Graph

# Two atoms have an edge if a path of at most this many bonds joins them.
_REACH = 4
_BONDS = {"SINGLE": 0, "DOUBLE": 1, "TRIPLE": 2, "AROMATIC": 3}
PAIR_LABELS = (*map(str.lower, _BONDS), "other bond", *(f"{k} bonds apart" for k in range(2, _REACH + 1)))
_LABELS = np.array(PAIR_LABELS)
_NOT_IN_RINGS = {"DATIVE", "DATIVEONE", "DATIVEL", "DATIVER", "HYDROGEN", "ZERO"}
_HYBRIDISATIONS = {"SP": 1, "SP2": 2, "SP3": 3}
_CIP_STEPS = 1_250_000  # About a second. A symmetric cage can take for ever.


def hybridisation(atom: Any) -> int:
    """1 to 3 for sp to sp3, and otherwise 0."""
    return _HYBRIDISATIONS.get(atom.GetHybridization().name, 0)


def rich_graph(molecule: Any, positions: np.ndarray | None, rdkit_rings: bool) -> Graph:
    """Of a sanitised molecule that is ours to change."""
    atoms = atoms_of(molecule)
    bonds = [molecule.GetBondWithIdx(k) for k in range(molecule.GetNumBonds())]
    ends = [sorted((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx())) for bond in bonds]
    kinds = [bond.GetBondType().name for bond in bonds]
    _label_stereo(molecule, [*atoms, *bonds])
    if rdkit_rings:
        rings = listed_rings(len(atoms), molecule.GetRingInfo().AtomRings())
    else:
        rings = relevant_rings(
            len(atoms), [x for x, kind in zip(ends, kinds, strict=True) if kind not in _NOT_IN_RINGS]
        )
    edges, labels, pair_features = _pairs(bonds, ends, kinds, rings)
    features = np.column_stack([_atom_features(atoms), rings.of_atoms, _contributions(molecule, atoms)])
    return Graph(len(atoms), edges, [atom.GetSymbol() for atom in atoms], features, labels, pair_features, positions)


def _label_stereo(molecule: Any, parts: list[Any]) -> None:
    """A centre in a racemic or relative stereo group is neither R nor S. An r or s is so in both mirror images."""
    for part in parts:
        part.ClearProp("_CIPCode")
    rdkit("Chem.rdCIPLabeler").AssignCIPLabels(molecule, maxRecursiveIterations=_CIP_STEPS)
    for group in molecule.GetStereoGroups():
        if group.GetGroupType().name != "STEREO_ABSOLUTE":
            for atom in group.GetAtoms():
                if atom.HasProp("_CIPCode") and atom.GetProp("_CIPCode").isupper():
                    atom.ClearProp("_CIPCode")


def _cip(part: Any, first: str, second: str) -> tuple[bool, bool]:
    """The lower-case r and s, which tell cis from trans on a ring, count as R and S."""
    own = part.GetProp("_CIPCode").upper() if part.HasProp("_CIPCode") else ""
    return own == first, own == second


def _atom_features(atoms: list[Any]) -> np.ndarray:
    weight = rdkit("Chem").GetPeriodicTable().GetAtomicWeight
    counts = [(min(a.GetTotalNumHs(True), 3), min(a.GetDegree(), 4), hybridisation(a)) for a in atoms]
    hydrogens, degree, hybrid = np.array(counts).T[..., None]
    own = [(a.GetFormalCharge(), a.GetIsAromatic(), weight(a.GetAtomicNum()) / 100, *_cip(a, "R", "S")) for a in atoms]
    one_hot = hydrogens == np.arange(4), degree == np.arange(1, 5), hybrid == np.arange(1, 4)
    return np.column_stack([own, *one_hot])


def _contributions(molecule: Any, atoms: list[Any]) -> np.ndarray:
    """Each atom's share, with its hydrogens', of Crippen's logP and refractivity and of the polar surface area; and
    its Gasteiger charge. All are scaled to about 1."""
    descriptors, n = rdkit("Chem.rdMolDescriptors"), molecule.GetNumAtoms()
    whole = rdkit("Chem").AddHs(molecule)  # They come last, in the order of their atoms.
    owners = np.concatenate([np.arange(n), np.repeat(np.arange(n), [a.GetTotalNumHs() for a in atoms])])
    log_p, refractivity = (np.bincount(owners, x) for x in np.transpose(descriptors._CalcCrippenContribs(whole, True)))
    area = np.array(descriptors._CalcTPSAContribs(molecule, True))
    rdkit("Chem.rdPartialCharges").ComputeGasteigerCharges(molecule)
    charge = [a.GetDoubleProp("_GasteigerCharge") + a.GetDoubleProp("_GasteigerHCharge") for a in atoms]
    known = np.nan_to_num(charge, posinf=0, neginf=0).clip(-1, 1)  # It has no parameters for most metals.
    # Rounded, so that equivalent atoms are equal whatever the order of the sums.
    return np.column_stack([2 * log_p, refractivity / 5, area / 20, 4 * known]).round(6)


def _pairs(
    bonds: list[Any], bond_ends: list[list[int]], kinds: list[str], rings: Rings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges, their labels, and whether each is in one ring, conjugated, E and Z."""
    n = len(rings.shared)
    rows = [
        (*own, _BONDS.get(kind, len(_BONDS)), bond.GetIsConjugated(), *_cip(bond, "E", "Z"))
        for bond, own, kind in zip(bonds, bond_ends, kinds, strict=True)
    ]
    table = np.array(rows, np.int64).reshape(-1, 6)
    ends, labels = [table[:, :2]], [table[:, 2]]
    step = np.eye(n, dtype=np.float32)
    step[table[:, 0], table[:, 1]] = step[table[:, 1], table[:, 0]] = 1
    reached = step > 0
    for apart in range(2, _REACH + 1):
        further = reached @ step > 0
        ends.append(np.argwhere(np.triu(further & ~reached)))
        labels.append(np.full(len(ends[-1]), len(_BONDS) + apart - 1))
        reached = further
    edges = np.concatenate(ends)
    features = np.zeros((len(edges), 4))
    features[:, 0], features[: len(table), 1:] = rings.shared[edges[:, 0], edges[:, 1]], table[:, 3:]
    return edges, _LABELS[np.concatenate(labels)], features
