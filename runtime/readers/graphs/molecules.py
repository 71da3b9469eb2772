"""Molecules: SMILES in a table or a .smi file, SDF, and QM9 as arrays.

A table's SMILES are in --smiles-column, or else in the column `smiles` or one whose name ends so. The id is in
--id-column, or else in the first of `_ID_COLUMNS` that has a value.

QM9's .npz file has the arrays below, and any others are ignored. Those for atoms and bonds are concatenated over all
molecules.

- For each molecule: mol_id, smiles (as bytes), num_atoms, num_bonds, and a row of targets. target_names names the
  columns of those rows.
- For each atom: z (the atomic number), pos_e4 (three coordinates, in 1e-4 angstrom), charge, aromatic, acceptor, donor,
  and hybridization (1 to 3 for sp to sp3, and otherwise 0).
- For each bond: bond_atoms (two atoms, from 0 within the molecule), and bond_type (1 to 4 for single, double, triple
  and aromatic).
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.chemistry.molecules import SMILES, Atoms, MoleculeStyle, scaffold
from graphkiln.runtime.chemistry.toolkit import rdkit
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.arrays import integers
from graphkiln.runtime.items.graph import Graph, select_nodes
from graphkiln.runtime.readers.graphs.gdb9 import without_spurious_charges
from graphkiln.runtime.readers.graphs.row_choice import Condition
from graphkiln.runtime.readers.graphs.sdf_text import properties, read_molfile, sdf_records
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.records import Record, attempt, field_name, find_field, normal
from graphkiln.runtime.readers.text.tables import read_columns

_ID_COLUMNS = ("id", "mol_id", "molecule_id", "compound_id", "name", "title")
_POLYMER_GROUPS = ("SRU", "MON", "MER", "COP", "CRO", "MOD", "GRA", "ANY")
_ATOM = r"Cl|Br|[BCNOPSFIbcnops*]|\[\d*[A-Za-z*][^][\s]*]"
_LIKE_SMILES = re.compile(rf"(?:{_ATOM})(?:{_ATOM}|[-=#$:/\\().%\d])*+")
_ELEMENTS = np.array(["*", "H", "He", "Li", "Be", "B", "C", "N", "O", "F"])
_BONDS = np.array(["", "single", "double", "triple", "aromatic"])


@dataclass(frozen=True)
class GraphOptions:
    """How to read graphs. The first four are the command-line flags of the same names."""

    label_map: dict[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    smiles_column: str = ""
    id_column: str = ""
    scaffolds: bool = False  # Work out each molecule's scaffold.
    where: tuple[Condition, ...] = ()  # The rows to read.
    usual_where: tuple[Condition, ...] = ()  # The rows that the model was trained with, if the table has those columns.


@dataclass(frozen=True)
class MoleculeRecord(Record):
    scaffold: str | None = None
    molecule: Any = None  # The SMILES or RDKit's molecule, as the file has it.


def read_smiles_table(file: File, style: MoleculeStyle, options: GraphOptions, usual: str) -> Iterator[Record]:
    def smiles_columns(names: Sequence[str]) -> list[str]:
        for choice in [options.smiles_column] if options.smiles_column else filter(None, [usual, "smiles"]):
            if found := field_name(names, choice):
                return [found]
        return [] if options.smiles_column else [name for name in names if normal(name).endswith("smiles")]

    wanted = (
        f"the column {options.smiles_column!r}" if options.smiles_column else "a SMILES column (see --smiles-column)"
    )
    for index, (row, fields) in enumerate(read_columns(file, smiles_columns, wanted, _LIKE_SMILES.fullmatch)):
        if isinstance(fields, InputError):
            yield Record(fields, None, index, row.place)
            continue
        column, *others = smiles_columns(list(fields))
        if others:
            raise InputError(f"{file} has the columns {column!r} and {others[0]!r}; choose with --smiles-column")
        with located(file):
            name = _id(fields, options, index)
        rest = {key: value for key, value in fields.items() if key != column}
        record = _record(style, fields[column], name, row.place, rest, options)
        yield replace(record, decimal_comma=row.decimal_comma, row=fields)


def read_smi(file: File, style: MoleculeStyle, options: GraphOptions) -> Iterator[Record]:
    """A line is a SMILES, perhaps an extension between bars, and perhaps a name."""
    rows = ((number, found) for number, line in file.lines() if (found := SMILES.match(line.strip())))
    kept = ((number, row) for number, row in rows if row[1][0] != "#" and not normal(row[1]).endswith("smiles"))
    for index, (number, found) in enumerate(kept):
        name = found.string[found.end() :].strip().partition("\t")[0].strip()
        smiles = found.string if name.startswith("|") else found[0]  # An extension that is not closed is no name.
        yield replace(
            _record(style, smiles, name or index, f"{file}, line {number}", {}, options), row={"smiles": smiles}
        )


def read_sdf(file: File, table: File | None, style: MoleculeStyle, options: GraphOptions) -> Iterator[Record]:
    """A molecule's fields are its properties, and its row of `table`, which is in the same order."""
    rows = (
        read_columns(table, lambda names: [n for n in names if normal(n) in _ID_COLUMNS], "an id column")
        if table
        else None
    )
    for index, (number, block) in enumerate(sdf_records(file)):
        title, place = block.partition("\n")[0].strip(), f"{file}, line {number} (molecule {index})"
        molecule = attempt(read_molfile, without_spurious_charges(file, block))
        sound = not isinstance(molecule, InputError)
        fields = properties(block)
        if rows:
            row, cells = next(rows, (None, {}))
            row_place = row.place if row else f"the end of {table}"
            if isinstance(cells, InputError):
                raise InputError(f"{row_place}: {cells}")
            if not cells or _id(cells, GraphOptions(), index) != title:
                raise InputError(f"{place} is {title!r}, and {row_place} is not; the two files must be in one order")
            fields |= cells
        with located(place):
            name = _id(fields, options, index) if (options.id_column or not title) and sound else title or index
        record = _record(style, molecule, name, place, fields, options)
        hidden = title and (field_name(fields, "id") or options.id_column)  # Otherwise it is shown as the id.
        yield replace(record, row={"title": title} | fields) if hidden else record


def read_qm9_arrays(file: File, style: MoleculeStyle, options: GraphOptions) -> Iterator[Record]:
    """Read QM9 from the arrays that the top of this file lists. It needs no RDKit."""
    try:
        with file.open() as stream, np.load(stream) as archive:
            unpacked = sum(member.file_size for member in archive.zip.infolist())
            limits.check_limit("the unpacked size", unpacked, limits.UNPACKED_BYTES)
            arrays = {name: archive[name] for name in _QM9_ARRAYS}
        yield from _qm9_records(file, arrays, style, options)
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError, MemoryError) as error:
        raise InputError(f"{file} is not QM9 as arrays ({error}); give SMILES, SDF or JSON Lines") from None


def _qm9_records(file: File, a: dict[str, np.ndarray], style: MoleculeStyle, options: GraphOptions) -> Iterator[Record]:
    atom_ends, bond_ends = (np.cumsum([0, *a[name].tolist()]) for name in ("num_atoms", "num_bonds"))
    _check_qm9_arrays(a, atom_ends[-1], bond_ends[-1])
    names = a["target_names"].astype(str).tolist()
    for k in range(len(a["mol_id"])):
        own, bonds = slice(*atom_ends[k : k + 2]), slice(*bond_ends[k : k + 2])
        z, ends = a["z"][own], a["bond_atoms"][bonds].astype(np.int64)
        hydrogens = np.bincount(ends.ravel(), z[ends[:, ::-1].ravel()] == 1, len(z))
        columns = (a[name][own] for name in ("hybridization", "acceptor", "donor"))
        atoms = Atoms(_ELEMENTS[z].tolist(), z, a["charge"][own], a["aromatic"][own], hydrogens, *columns)
        graph = style.graph(atoms, ends, _BONDS[a["bond_type"][bonds]].tolist(), a["pos_e4"][own] / 1e4)
        graph = graph if style.hydrogens else select_nodes(graph, np.flatnonzero(z > 1))
        fields = dict(zip(names, a["targets"][k].tolist(), strict=True))
        group = scaffold(a["smiles"][k].decode(), style) if options.scaffolds else None
        yield MoleculeRecord(graph, None, f"gdb_{a['mol_id'][k]}", f"{file}, molecule {k}", fields, group)


def _check_qm9_arrays(a: dict[str, np.ndarray], atoms: int, bonds: int) -> None:
    """Check shapes and signs. Otherwise a slice could take another molecule's rows, or an index another element."""
    molecules, targets = len(a["mol_id"]), len(a["target_names"])
    shapes: dict[str, tuple[int, ...]] = {"targets": (molecules, targets), "target_names": (targets,)}
    shapes |= dict.fromkeys(["mol_id", "smiles", "num_atoms", "num_bonds"], (molecules,))
    shapes |= {"bond_atoms": (bonds, 2), "bond_type": (bonds,), "pos_e4": (atoms, 3)}
    for name, array in a.items():
        if array.shape != (shape := shapes.get(name, (atoms,))):
            raise InputError(f"{name} has shape {array.shape}, and the counts make it {tuple(map(int, shape))}")
    for name in ("num_atoms", "num_bonds", "z", "bond_atoms", "bond_type"):
        integers(name, a[name])
        if a[name].min(initial=0) < 0:
            raise InputError(f"{name} holds {a[name].min()}")


_QM9_ARRAYS = (
    *("mol_id", "smiles", "num_atoms", "num_bonds", "targets", "target_names", "bond_atoms", "bond_type"),
    *("z", "pos_e4", "charge", "aromatic", "hybridization", "acceptor", "donor"),
)


def _record(
    style: MoleculeStyle,
    molecule: Any,
    name: str | int,
    place: str,
    fields: dict[str, str],
    options: GraphOptions,
) -> Record:
    convert = style.from_smiles if isinstance(molecule, str) else style.from_rdkit
    graph = molecule if isinstance(molecule, InputError) else attempt(convert, molecule)
    if isinstance(graph, Graph) and _is_polymer(molecule):
        graph = InputError("it is a polymer, and its brackets would be lost; remove it, or draw it without them")
    group = scaffold(molecule, style) if options.scaffolds and isinstance(graph, Graph) else None
    return MoleculeRecord(graph, None, name, place, fields, group, molecule)


def _id(fields: dict[str, str], options: GraphOptions, index: int) -> str | int:
    if options.id_column:
        return fields[find_field(fields, options.id_column)]
    by_name = {normal(name): value for name, value in fields.items()}
    return next((by_name[name] for name in _ID_COLUMNS if by_name.get(name)), index)


def _is_polymer(molecule: Any) -> bool:
    """Whether it has brackets around a part that repeats. Its atoms alone are another compound."""
    if isinstance(molecule, str):
        return bool(re.search(r"\s\|(.*,)?Sg:", molecule))
    groups = rdkit("Chem").GetMolSubstanceGroups(molecule)
    return any(groups[k].GetProp("TYPE") in _POLYMER_GROUPS for k in range(len(groups)))
