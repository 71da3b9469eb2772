"""A molecule's rings. A ring is a cycle that is no sum of shorter cycles, which leaves nothing to choose.

These are the relevant cycles of Vismara (1997), "Union of all the minimum cycle bases of a graph". There can be
exponentially many, so they are handled in his families and never listed. Sets of atoms and of bonds are bits of an int.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

_SIZES = np.arange(3, 8)
# The shortest paths from a root to an atom: the bonds of one of them, and the atoms of all.
_Paths = dict[int, tuple[int, int]]
# The rings that leave a root by two shortest paths: the bonds of one, the two sides' atoms, and the atom between them.
_Family = tuple[int, int, int, int]


@dataclass(frozen=True)
class Rings:
    of_atoms: np.ndarray  # (atoms, 7): whether it is in a ring, in several, and in one of each size from 3 to 7.
    shared: np.ndarray  # (atoms, atoms): whether one ring holds both.


def listed_rings(atoms: int, rings: Sequence[Sequence[int]]) -> Rings:
    """The ring features, from a list of each ring's atoms."""
    member = np.zeros((len(rings), atoms), np.float32)
    for row, own in zip(member, rings, strict=True):
        row[list(own)] = 1
    sizes = member.T @ (member.sum(axis=1)[:, None] == _SIZES) > 0
    return Rings(np.column_stack([member.sum(axis=0)[:, None] > np.arange(2), sizes]), member.T @ member > 0)


def relevant_rings(atoms: int, bonds: Sequence[Sequence[int]]) -> Rings:
    """The ring features of the relevant cycles, from each bond's two atoms."""
    mates, smallest = [0] * atoms, [0] * atoms
    of_atoms = np.zeros((atoms, 2 + len(_SIZES)), bool)
    for size, paths, (_, left, right, apex) in _relevant_families(atoms, bonds):
        for side, opposite in ((left, right | apex), (right, left | apex), (apex, 0)):
            for atom in _members(side):
                # Two atoms of one side are in one ring only if one is on the way to the other.
                mates[atom] |= paths[atom][1] | opposite if opposite else apex
                smallest[atom] = smallest[atom] or size
                if size <= _SIZES[-1]:
                    of_atoms[atom, size - 1] = True
    packed = np.frombuffer(b"".join([own.to_bytes(-(-atoms // 8), "little") for own in mates]), np.uint8)
    shared = np.unpackbits(packed.reshape(atoms, -1), axis=1, count=atoms, bitorder="little").view(bool)
    shared = shared | shared.T
    # A ring has no chord, so a second ring brings an atom that the smallest lacks.
    of_atoms[:, 0], of_atoms[:, 1] = smallest, shared.sum(axis=1) > smallest
    return Rings(of_atoms, shared)


def _relevant_families(atoms: int, bonds: Sequence[Sequence[int]]) -> Iterator[tuple[int, _Paths, _Family]]:
    """The relevant families, smallest first, until their rings span all cycles.

    Either all rings of a family are relevant or none is, so one stands for all.
    """
    neighbours = [list[tuple[int, int]]() for _ in range(atoms)]
    for k, (a, b) in enumerate(bonds):
        neighbours[a].append((b, 1 << k))
        neighbours[b].append((a, 1 << k))
    closures, searches, earlier = _closures(atoms, bonds), [], 0
    for root in set(closures):  # Each ring is found from the first of its roots.
        paths = {root: (0, 1 << root)}
        searches.append((paths, _families(neighbours, paths, earlier)))
        earlier |= 1 << root
    basis: dict[int, int] = {}
    for size in count(3):
        if len(basis) == len(closures):
            return
        found = [(paths, own) for paths, search in searches for own in next(search, ()) if _remainder(own[0], basis)]
        for paths, family in found:
            if rest := _remainder(family[0], basis):
                basis[rest.bit_length()] = rest
            yield size, paths, family


def _closures(atoms: int, bonds: Iterable[Sequence[int]]) -> list[int]:
    """An atom of each bond that a spanning forest lacks. Every cycle has one, and a cycle basis has as many cycles."""
    above, found = list(range(atoms)), []
    for first, second in bonds:
        a, b = first, second
        while above[a] != a:
            above[a] = a = above[above[a]]
        while above[b] != b:
            above[b] = b = above[above[b]]
        if a == b:
            found.append(first)
        above[b] = a
    return found


def _families(neighbours: list[list[tuple[int, int]]], paths: _Paths, barred: int) -> Iterator[list[_Family]]:
    """Yield the families of size 3, 4 and so on, by a breadth-first search that fills `paths` from its one atom."""
    level = dict(paths)
    (root,) = (own for _, own in paths.values())
    while level:
        odd, even, arrivals = [], [], dict[int, list[tuple[int, int]]]()
        for atom, (way, side) in level.items():
            for other, bond in neighbours[atom]:
                if other in level:
                    if other < atom and side & level[other][1] == root:
                        odd.append((way | bond | level[other][0], side, level[other][1], 0))
                elif other not in paths and not barred >> other & 1:
                    arrivals.setdefault(other, []).append((way | bond, side))
        first, level = len(paths) == 1, {}
        for atom, own in arrivals.items():
            between = 1 << atom
            for k, (way, side) in enumerate(own):
                between |= side
                for other_way, other_side in own[:k]:
                    if side & other_side == root:
                        even.append((way | other_way, side, other_side, 1 << atom))
            level[atom] = own[0][0], between
        paths |= level
        if not first:
            yield odd
            yield even


def _remainder(cycle: int, basis: dict[int, int]) -> int:
    """0 if the cycle is a sum of those in the basis, which are keyed by their last bond."""
    while (last := cycle.bit_length()) in basis:
        cycle ^= basis[last]
    return cycle


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (last := bits.bit_length() - 1)
        bits ^= 1 << last
