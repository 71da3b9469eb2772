"""One drawing for the groups that chemists and databases draw in two ways."""

from itertools import pairwise
from typing import Any

from graphkiln.runtime.chemistry.toolkit import pattern, rdkit

# A chain of atoms, what is added to each one's charge, and the new order of each bond along it. 0 is no bond.
_RULES = (
    ("[Li,Na,K,Mg,Ca;D1,D2;!R;!+2;!$(*[#6])]-[O,N,S,F,Cl,Br,I;+0]", (1, -1), (0,)),  # A salt with a covalent bond.
    ("[P,S,As,Se;+,+2]-[O,S;-;D1]", (-1, 1), (2,)),  # A sulfoxide, a sulfone or a phosphine oxide with charges.
    ("[C,N;-]-[N+]#[N+0]", (1, 0, -1), (2, 2)),  # An azide or a diazo group.
)


def redrawn(molecule: Any) -> Any:
    """A sanitised molecule with those groups redrawn. The argument is not changed."""
    chem, found = rdkit("Chem"), molecule
    for smarts, charges, orders in _RULES:
        while chain := found.GetSubstructMatch(pattern(smarts)):
            found = chem.RWMol(found)
            for atom, charge in zip(map(found.GetAtomWithIdx, chain), charges, strict=True):
                atom.SetNumExplicitHs(atom.GetTotalNumHs())
                atom.SetNoImplicit(True)
                atom.SetFormalCharge(atom.GetFormalCharge() + charge)
            for ends, order in zip(pairwise(chain), orders, strict=True):
                if order:
                    found.GetBondBetweenAtoms(*ends).SetBondType(chem.BondType.values[order])
                else:
                    found.RemoveBond(*ends)
            found.UpdatePropertyCache(strict=False)
            chem.FastFindRings(found)
    return molecule if found is molecule or chem.SanitizeMol(found, catchErrors=True) else found.GetMol()
