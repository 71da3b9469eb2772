"""Invents molecules like QM9's. On graphs unlike its data, a trained network would nearly fail parity in bf16."""

import numpy as np

from graphkiln.runtime.chemistry.molecules import Atoms, MoleculeStyle
from graphkiln.runtime.items.graph import Graph

ATOMS = 18  # QM9's mean and median.
_VALENCES = {"C": 4, "N": 3, "O": 2}


def molecules(count: int) -> list[Graph]:
    """The first, which is the one that is timed, has 18 atoms."""
    rng = np.random.default_rng(0)
    drawn = (_molecule(int(rng.integers(5, 10)), rng) for _ in iter(int, 1))
    return [next(graph for graph in drawn if graph.num_nodes == ATOMS), *(next(drawn) for _ in range(count - 1))]


def _molecule(heavy: int, rng: np.random.Generator) -> Graph:
    """A tree of heavy atoms, with a hydrogen on each free valence. Each atom lies clear of the earlier ones."""
    symbols, free, positions, bonds, kinds = ["C"], [4], np.zeros((1, 3)), [], []
    while any(free):
        parent = int(rng.choice(np.flatnonzero(free)))
        symbol = str(rng.choice(list(_VALENCES), p=[0.72, 0.12, 0.16])) if len(symbols) < heavy else "H"
        order = 2 if symbol != "H" and free[parent] > 2 and rng.random() < 0.35 else 1
        steps = rng.normal(size=(24, 3))
        places = positions[parent] + (1.09 if symbol == "H" else 1.45) * steps / np.linalg.norm(steps, axis=1)[:, None]
        crowding = (np.linalg.norm(places[:, None] - positions, axis=2) ** -6).sum(axis=1)
        positions = np.vstack([positions, places[crowding.argmin()]])
        bonds.append((parent, len(symbols)))
        kinds.append("double" if order == 2 else "single")
        symbols.append(symbol)
        free[parent] -= order
        free.append(_VALENCES.get(symbol, 1) - order)
    hydrogens = np.bincount([parent for parent, atom in bonds if symbols[atom] == "H"], minlength=len(symbols))
    zeros = np.zeros(len(symbols))
    atoms = Atoms(symbols, number=(), charge=zeros, aromatic=zeros, hydrogens=hydrogens)
    return MoleculeStyle(hydrogens=True, coordinates=True).graph(atoms, bonds, kinds, positions)
