"""Molecules: SMILES in a table or a .smi file, SDF, and QM9 as arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.tasks.graphs.graph import Graph, select_nodes
from graphkiln.runtime.tasks.graphs.molecules import Atoms, MoleculeStyle, rdkit, scaffold
from graphkiln.runtime.tasks.graphs.readers.gdb9 import without_spurious_charges
from graphkiln.runtime.text.files import File
from graphkiln.runtime.text.records import Record, attempt, field_name, find_field, normal
from graphkiln.runtime.text.tables import read_columns

_ID_COLUMNS = ("id", "mol_id", "molecule_id", "compound_id", "name", "title")
_ELEMENTS = np.array(["*", "H", "He", "Li", "Be", "B", "C", "N", "O", "F"])
_BONDS = np.array(["", "single", "double", "triple", "aromatic"])


@dataclass(frozen=True)
class GraphOptions:
    """How to read graphs. All but the last are the command-line flags of the same names."""

    label_map: dict[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    smiles_column: str = ""
    id_column: str = ""
    scaffolds: bool = False  # Work out each molecule's scaffold.


@dataclass(frozen=True)
class MoleculeRecord(Record):
    scaffold: str | None = None


def read_smiles_table(file: File, style: MoleculeStyle, options: GraphOptions, usual: str) -> Iterator[Record]:
    def smiles_columns(names: Sequence[str]) -> list[str]:
        for choice in [options.smiles_column] if options.smiles_column else filter(None, [usual, "smiles"]):
            if found := field_name(names, choice):
                return [found]
        return [] if options.smiles_column else [name for name in names if normal(name).endswith("smiles")]

    wanted = (
        f"the column {options.smiles_column!r}" if options.smiles_column else "a SMILES column (see --smiles-column)"
    )
    for index, (place, fields) in enumerate(read_columns(file, lambda names: bool(smiles_columns(names)), wanted)):
        if isinstance(fields, InputError):
            yield Record(fields, None, index, place)
            continue
        column, *others = smiles_columns(list(fields))
        if others:
            raise InputError(f"{file} has the columns {column!r} and {others[0]!r}; choose with --smiles-column")
        with located(file):
            name = _id(fields, options, index)
        yield _record(style.from_smiles, fields.pop(column), name, place, fields, options)


def read_smi(file: File, style: MoleculeStyle, options: GraphOptions) -> Iterator[Record]:
    """A line is a SMILES, and perhaps a name."""
    rows = ((number, line.split(maxsplit=1)) for number, line in file.lines())
    kept = ((number, row) for number, row in rows if row and row[0][0] != "#" and not normal(row[0]).endswith("smiles"))
    for index, (number, (smiles, *name)) in enumerate(kept):
        yield _record(
            style.from_smiles,
            smiles,
            name[0].strip().partition("\t")[0] if name else index,
            f"{file}, line {number}",
            {},
            options,
        )


def read_sdf(file: File, table: File | None, style: MoleculeStyle, options: GraphOptions) -> Iterator[Record]:
    """A molecule's fields are its properties, and its row of `table`, which is in the same order."""
    rows = (
        read_columns(table, lambda names: any(normal(n) in _ID_COLUMNS for n in names), "an id column")
        if table
        else None
    )
    supplier = rdkit("Chem").SDMolSupplier()
    for index, (number, block) in enumerate(_sdf_blocks(file)):
        title, place = block.partition("\n")[0].strip(), f"{file}, line {number} (molecule {index})"
        with rdkit("rdBase").BlockLogs():
            supplier.SetData(without_spurious_charges(file, block), removeHs=False)
            molecule = next(iter(supplier), None)
        fields = {name: molecule.GetProp(name) for name in molecule.GetPropNames()} if molecule else {}
        if rows:
            row_place, row = next(rows, (f"the end of {table}", {}))
            if isinstance(row, InputError):
                raise InputError(f"{row_place}: {row}")
            if not row or _id(row, GraphOptions(), index) != title:
                raise InputError(f"{place} is {title!r}, and {row_place} is not; the two files must be in one order")
            fields |= row
        with located(place):
            name = _id(fields, options, index) if (options.id_column or not title) and molecule else title or index
        yield _record(lambda m: style.from_rdkit(_parsed(m)), molecule, name, place, fields, options)


def read_qm9_arrays(file: File, style: MoleculeStyle, options: GraphOptions) -> Iterator[Record]:
    """QM9 as concatenated per-atom and per-bond arrays; docs/inputs.md lists them. It needs no RDKit."""
    try:
        with file.open() as stream, np.load(stream) as archive:
            unpacked = sum(member.file_size for member in archive.zip.infolist())
            limits.check_limit("the unpacked size", unpacked, limits.UNPACKED_BYTES)
            a = {name: archive[name] for name in _QM9_ARRAYS}
    except (KeyError, ValueError, TypeError, MemoryError) as error:  # A header can claim any shape.
        raise InputError(f"{file} is not QM9 as arrays ({error}); give SMILES, SDF or JSON Lines") from None
    atom_ends, bond_ends = (np.cumsum([0, *a[name].tolist()]) for name in ("num_atoms", "num_bonds"))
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
        group = scaffold(a["smiles"][k].decode()) if options.scaffolds else None
        yield MoleculeRecord(graph, None, f"gdb_{a['mol_id'][k]}", f"{file}, molecule {k}", fields, group)


_QM9_ARRAYS = (
    *("mol_id", "smiles", "num_atoms", "num_bonds", "targets", "target_names", "bond_atoms", "bond_type"),
    *("z", "pos_e4", "charge", "aromatic", "hybridization", "acceptor", "donor"),
)


def _record(
    convert: Callable[[Any], Graph],
    molecule: Any,
    name: str | int,
    place: str,
    fields: dict[str, str],
    options: GraphOptions,
) -> Record:
    graph = attempt(convert, molecule)
    group = scaffold(molecule) if options.scaffolds and isinstance(graph, Graph) else None
    return MoleculeRecord(graph, None, name, place, fields, group)


def _id(fields: dict[str, str], options: GraphOptions, index: int) -> str | int:
    if options.id_column:
        return fields[find_field(fields, options.id_column)]
    by_name = {normal(name): value for name, value in fields.items()}
    return next((by_name[name] for name in _ID_COLUMNS if by_name.get(name)), index)


def _parsed(molecule: Any) -> Any:
    if molecule is None or not molecule.GetNumAtoms():
        raise InputError("RDKit cannot read the molecule, or finds an impossible valence; correct or remove it")
    return molecule


def _sdf_blocks(file: File) -> Iterator[tuple[int, str]]:
    """Each record's first line number and text. Split here, so that a broken one cannot swallow the next."""
    lines: list[str] = []
    for number, line in file.lines():
        lines.append(line)
        if line.startswith("M  END") and any(earlier.startswith("M  END") for earlier in lines[:-1]):
            raise InputError(f"{file}, line {number}: a second molecule in one record; put a line $$$$ between them")
        if line.startswith("$$$$"):
            yield number - len(lines) + 1, "".join(lines)
            lines = []
    if "".join(lines).strip():
        yield number - len(lines) + 1, "".join(lines)
