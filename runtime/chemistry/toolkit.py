"""RDKit, which is imported when the first molecule arrives, and the calls to it that several files make."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from graphkiln.runtime.errors import InputError

# The hydrogens that RDKit keeps as atoms unless it is told otherwise. H2, a lone proton and a hydride stay.
_DRAWN = ("Isotopes", "DefiningBondStereo", "DummyNeighbors", "Mapped", "WithQuery", "NontetrahedralNeighbors")


@cache
def rdkit(module: str) -> Any:
    return importlib.import_module(f"rdkit.{module}")


@cache
def pattern(smarts: str) -> Any:
    return rdkit("Chem").MolFromSmarts(smarts)


def atoms_of(molecule: Any) -> list[Any]:
    return list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))  # Several times as fast as GetAtoms.


def without_hydrogens(molecule: Any) -> Any:
    molecule, rules = rdkit("Chem").Mol(molecule), rdkit("Chem").RemoveHsParameters()
    rdkit("Chem").ClearMolSubstanceGroups(molecule)  # RDKit keeps a hydrogen that a note is attached to.
    for kind in _DRAWN:
        setattr(rules, f"remove{kind}", True)
    return rdkit("Chem").RemoveHs(molecule, rules)


@contextmanager
def quietly() -> Iterator[None]:
    """RDKit's complaints become our error, and stay off the terminal."""
    try:
        with rdkit("rdBase").BlockLogs():
            yield
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"RDKit cannot use the molecule ({error}); correct or remove it") from None
