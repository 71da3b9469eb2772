"""What the molecule recipes see of a molecule. Checkpoints depend on every column, so none may change.

Nothing here depends on the order in which the atoms were written.
"""

from typing import Any

import numpy as np

from graphkiln.runtime.tasks.graphs.graph import Graph
from graphkiln.runtime.tasks.graphs.toolkit import rdkit

# Two atoms have an edge if a path of at most this many bonds joins them.
_REACH = 4
_BONDS = {"SINGLE": 0, "DOUBLE": 1, "TRIPLE": 2, "AROMATIC": 3}
PAIR_LABELS = (*map(str.lower, _BONDS), "other bond", *(f"{k} bonds apart" for k in range(2, _REACH + 1)))
_LABELS = np.array(PAIR_LABELS)
_HYBRIDISATIONS = {"SP": 1, "SP2": 2, "SP3": 3}
_CIP_STEPS = 1_250_000  # About a second. A symmetric cage can take for ever.


def hybridisation(atom: Any) -> int:
    """1 to 3 for sp to sp3, and otherwise 0."""
    return _HYBRIDISATIONS.get(atom.GetHybridization().name, 0)


def parent(molecule: Any) -> tuple[Any, list[Any]]:
    """The largest fragment, among those with carbon if there are any, made neutral where a proton can; and the rest."""
    chem, rest = rdkit("Chem"), list[Any]()
    if len(chem.GetMolFrags(molecule)) > 1:
        molecule, *rest = sorted(chem.GetMolFrags(molecule, asMols=True), key=_precedence, reverse=True)
    if any(atom.GetFormalCharge() for atom in _atoms(molecule)):
        neutral = rdkit("Chem.MolStandardize.rdMolStandardize").Uncharger().uncharge(molecule)
        for old, new in zip(_atoms(molecule), _atoms(neutral), strict=True):
            if new.GetFormalCharge() < old.GetFormalCharge():  # An amine inverts once it has lost its proton.
                new.SetChiralTag(chem.ChiralType.CHI_UNSPECIFIED)
        molecule = molecule if chem.SanitizeMol(neutral, catchErrors=True) else neutral  # It can break a metal complex.
    return molecule, rest


def _precedence(fragment: Any) -> tuple[bool, int, str]:
    organic = any(atom.GetAtomicNum() == 6 for atom in _atoms(fragment))
    return organic, fragment.GetNumHeavyAtoms(), rdkit("Chem").MolToSmiles(fragment)


def rich_graph(molecule: Any, positions: np.ndarray | None) -> Graph:
    """Of a sanitised molecule that is ours to change."""
    atoms = _atoms(molecule)
    bonds = [molecule.GetBondWithIdx(k) for k in range(molecule.GetNumBonds())]
    for part in (*atoms, *bonds):
        part.ClearProp("_CIPCode")
    rdkit("Chem.rdCIPLabeler").AssignCIPLabels(molecule, maxRecursiveIterations=_CIP_STEPS)
    rings = np.zeros((molecule.GetRingInfo().NumRings(), len(atoms)), np.float32)
    for row, members in zip(rings, molecule.GetRingInfo().AtomRings(), strict=True):
        row[list(members)] = 1
    edges, labels, pair_features = _pairs(bonds, rings)
    features = np.column_stack([_atom_features(atoms, rings), _contributions(molecule)])
    return Graph(len(atoms), edges, [atom.GetSymbol() for atom in atoms], features, labels, pair_features, positions)


def _atoms(molecule: Any) -> list[Any]:
    return [molecule.GetAtomWithIdx(k) for k in range(molecule.GetNumAtoms())]  # Several times as fast as GetAtoms.


def _cip(part: Any, *codes: str) -> list[bool]:
    """The lower-case r and s, which tell cis from trans on a ring, count as R and S."""
    own = part.GetProp("_CIPCode").upper() if part.HasProp("_CIPCode") else ""
    return [own == code for code in codes]


def _atom_features(atoms: list[Any], rings: np.ndarray) -> np.ndarray:
    weight = rdkit("Chem").GetPeriodicTable().GetAtomicWeight
    counts = [(min(a.GetTotalNumHs(True), 3), min(a.GetDegree(), 4), hybridisation(a)) for a in atoms]
    hydrogens, degree, hybrid = np.array(counts).T[..., None]
    own = [(a.GetFormalCharge(), a.GetIsAromatic(), weight(a.GetAtomicNum()) / 100, *_cip(a, "R", "S")) for a in atoms]
    one_hot = hydrogens == np.arange(4), degree == np.arange(1, 5), hybrid == np.arange(1, 4)
    ring_sizes = rings.T @ (rings.sum(axis=1)[:, None] == np.arange(3, 8)) > 0
    return np.column_stack([own, *one_hot, rings.sum(axis=0)[:, None] > np.arange(2), ring_sizes])


def _contributions(molecule: Any) -> np.ndarray:
    """Each atom's share, with its hydrogens', of Crippen's logP and refractivity and of the polar surface area; and
    its Gasteiger charge. All are scaled to about 1."""
    descriptors, n = rdkit("Chem.rdMolDescriptors"), molecule.GetNumAtoms()
    whole = rdkit("Chem").AddHs(molecule)  # They come last, in the order of their atoms.
    owners = np.concatenate([np.arange(n), np.repeat(np.arange(n), [a.GetTotalNumHs() for a in _atoms(molecule)])])
    log_p, refractivity = (np.bincount(owners, x) for x in np.transpose(descriptors._CalcCrippenContribs(whole, True)))
    area = np.array(descriptors._CalcTPSAContribs(molecule, True))
    rdkit("Chem.rdPartialCharges").ComputeGasteigerCharges(molecule)
    charge = [a.GetDoubleProp("_GasteigerCharge") + a.GetDoubleProp("_GasteigerHCharge") for a in _atoms(molecule)]
    known = np.nan_to_num(charge, posinf=0, neginf=0).clip(-1, 1)  # It has no parameters for most metals.
    # Rounded, so that equivalent atoms are equal whatever the order of the sums.
    return np.column_stack([2 * log_p, refractivity / 5, area / 20, 4 * known]).round(6)


def _pairs(bonds: list[Any], rings: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges, their labels, and whether each is in one ring, conjugated, E and Z."""
    n = rings.shape[1]
    rows = [
        (
            *sorted((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx())),
            _BONDS.get(bond.GetBondType().name, len(_BONDS)),
            bond.GetIsConjugated(),
            *_cip(bond, "E", "Z"),
        )
        for bond in bonds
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
    features[:, 0], features[: len(table), 1:] = (rings.T @ rings)[edges[:, 0], edges[:, 1]] > 0, table[:, 3:]
    return edges, _LABELS[np.concatenate(labels)], features
