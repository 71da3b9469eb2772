"""What the molecule recipes see of a molecule. Checkpoints depend on every column, so none may change.

Nothing here depends on the order in which the atoms were written, except the rings that RDKit chooses.
"""

import math
from functools import lru_cache
from itertools import chain, islice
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
    """The graph that the molecule recipes see. `molecule` must be sanitised, and may be changed."""
    atoms, bonds = atoms_of(molecule), list(map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())))
    ends = [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds]
    kinds = [bond.GetBondType().name for bond in bonds]
    _label_stereo(molecule, [*atoms, *bonds])
    listed = molecule.GetRingInfo().AtomRings()
    covalent = [x for x, kind in zip(ends, kinds, strict=True) if kind not in _NOT_IN_RINGS]
    # Rings that share no atom leave RDKit nothing to choose.
    apart = len(covalent) == len(ends) and len(set(chain(*listed))) == sum(map(len, listed))
    rings = listed_rings(len(atoms), listed) if rdkit_rings or apart else relevant_rings(len(atoms), covalent)
    edges, labels, pair_features = _pairs(bonds, ends, kinds, rings)
    features = np.hstack([_atom_features(atoms), rings.of_atoms, _contributions(molecule, atoms)])
    return Graph(len(atoms), edges, [atom.GetSymbol() for atom in atoms], features, labels, pair_features, positions)


def _label_stereo(molecule: Any, parts: list[Any]) -> None:
    """Assign R, S, E and Z. A centre in a racemic or relative stereo group is neither R nor S.

    A lower-case r or s is kept, since it is the same in both mirror images.
    """
    for part in parts:
        part.ClearProp("_CIPCode")
    rdkit("Chem.rdCIPLabeler").AssignCIPLabels(molecule, maxRecursiveIterations=_CIP_STEPS)
    for group in molecule.GetStereoGroups():
        if group.GetGroupType().name != "STEREO_ABSOLUTE":
            for atom in group.GetAtoms():
                if atom.HasProp("_CIPCode") and atom.GetProp("_CIPCode").isupper():
                    atom.ClearProp("_CIPCode")


def _cip(part: Any) -> str:
    """The lower-case r and s, which tell cis from trans on a ring, count as R and S."""
    return part.GetProp("_CIPCode").upper() if part.HasProp("_CIPCode") else ""


def _atom_features(atoms: list[Any]) -> list[np.ndarray]:
    return [
        _of_atom(
            a.GetFormalCharge(), a.GetIsAromatic(), a.GetAtomicNum(), _cip(a),
            a.GetTotalNumHs(True), a.GetDegree(), hybridisation(a),
        )
        for a in atoms
    ]  # fmt: skip


@lru_cache(4096)
def _of_atom(charge: int, aromatic: bool, number: int, cip: str, hydrogens: int, degree: int, sp: int) -> np.ndarray:
    weight = rdkit("Chem").GetPeriodicTable().GetAtomicWeight(number)
    one_hot = min(hydrogens, 3) == np.arange(4), min(degree, 4) == np.arange(1, 5), sp == np.arange(1, 4)
    return np.concatenate([[charge, aromatic, weight / 100, cip == "R", cip == "S"], *one_hot])


def _contributions(molecule: Any, atoms: list[Any]) -> np.ndarray:
    """Each atom's share, with its hydrogens', of Crippen's logP and refractivity and of the polar surface area; and
    its Gasteiger charge. All are scaled to about 1."""
    descriptors, n = rdkit("Chem.rdMolDescriptors"), molecule.GetNumAtoms()
    whole = rdkit("Chem").AddHs(molecule)  # They come last, in the order of their atoms.
    shares = descriptors._CalcCrippenContribs(whole, True)
    hydrogens, areas, rows = iter(shares[n:]), descriptors._CalcTPSAContribs(molecule, True), []
    rdkit("Chem.rdPartialCharges").ComputeGasteigerCharges(molecule)
    for atom, (log_p, refractivity), area in zip(atoms, shares, areas, strict=False):
        for more in islice(hydrogens, atom.GetTotalNumHs()):
            log_p, refractivity = log_p + more[0], refractivity + more[1]
        charge = atom.GetDoubleProp("_GasteigerCharge") + atom.GetDoubleProp("_GasteigerHCharge")
        known = min(max(charge, -1), 1) if math.isfinite(charge) else 0  # Gasteiger's method lacks most metals.
        rows.append((2 * log_p, refractivity / 5, area / 20, 4 * known))
    return np.array(rows).round(6)  # So that equivalent atoms are equal, whatever the order of the sums.


def _pairs(
    bonds: list[Any], ends: list[tuple[int, int]], kinds: list[str], rings: Rings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges, their labels, and whether each is in one ring, conjugated, E and Z."""
    rows = [
        (*own, _BONDS.get(kind, len(_BONDS)), bond.GetIsConjugated(), (cip := _cip(bond)) == "E", cip == "Z")
        for bond, own, kind in zip(bonds, ends, kinds, strict=True)
    ]
    table = np.array(rows, np.int64).reshape(-1, 6)
    paths = step = np.eye(len(rings.shared), dtype=np.float32)
    step[table[:, 0], table[:, 1]] = step[table[:, 1], table[:, 0]] = 1
    apart = 2 - step
    for _ in range(1, _REACH):
        apart += (paths := paths @ step) == 0
    i, j = np.nonzero((apart > 1) & (apart <= _REACH))
    i, j = i[(once := i < j)], j[once]
    edges = np.concatenate([table[:, :2], np.array([i, j]).T])
    labels = np.concatenate([table[:, 2], apart[i, j].astype(np.int64) + len(_BONDS) - 1])
    features = np.zeros((len(edges), 4))
    features[:, 0], features[: len(table), 1:] = rings.shared[edges[:, 0], edges[:, 1]], table[:, 3:]
    return edges, _LABELS[labels], features
