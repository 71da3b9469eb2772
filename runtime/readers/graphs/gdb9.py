"""MoleculeNet's copy of QM9, gdb9.sdf, has formal charges on atoms that have none (DeepChem's issue 4413).

Every molecule of QM9 is neutral, and has coordinates for all its atoms. Those decide its bonds and charges.
"""

import re
from typing import Any

from graphkiln.runtime.chemistry.toolkit import rdkit
from graphkiln.runtime.readers.text.files import File

_END = "M  END"
_REACH = 1.2  # Times the covalent radii's sum. RDKit's own 1.3 joins atoms across strained rings.


def without_spurious_charges(file: File, block: str) -> str:
    """Mend one SDF record, if it is from gdb9.sdf.

    A molecule with charges is rebuilt from its geometry. The file's charges stay only if they cancel and no form with
    fewer is found, as in a nitro group. If they do not cancel and rebuilding fails, the record is made unreadable.
    """
    if file.key.name != "gdb9.sdf" or not (title := re.match(r"gdb[_ ]\d+.*\n", block)):
        return block
    chem = rdkit("Chem")
    with rdkit("rdBase").BlockLogs():
        stated = chem.MolFromMolBlock(block, sanitize=False, removeHs=False)
        if stated is None or not _charged_atoms(stated):
            return block
        neutral = not chem.GetFormalCharge(stated)
        try:
            rebuilt = chem.MolFromXYZBlock(chem.MolToXYZBlock(stated))
            rdkit("Chem.rdDetermineBonds").DetermineBonds(rebuilt, charge=0, useVdw=True, covFactor=_REACH)
            chem.SanitizeMol(rebuilt)
        except (ValueError, TypeError, RuntimeError):
            return block if neutral else title[0]
    if neutral and _charged_atoms(rebuilt) >= _charged_atoms(stated):
        return block
    atoms_and_bonds = chem.MolToMolBlock(rebuilt).partition("\n")[2].partition(_END)[0]
    return f"{title[0]}{atoms_and_bonds}{_END}{block.partition(_END)[2]}"


def _charged_atoms(molecule: Any) -> int:
    return sum(atom.GetFormalCharge() != 0 for atom in molecule.GetAtoms())
