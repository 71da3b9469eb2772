"""The text of an SDF file: its records, each one's molecule, and its properties."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from graphkiln.runtime import limits
from graphkiln.runtime.chemistry.molecules import check_atoms
from graphkiln.runtime.chemistry.toolkit import quietly, rdkit
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.files import File

_END = "\nM  END"
_MOST_RECORD_LINES = 200_000
_PROPERTY = re.compile(r"^(?:(?<=\n\n)|(?<!.\n)|(?=> *<))>[^<\n]*<([^>\n]*)>.*", re.MULTILINE)
_V3000_ATOM = re.compile(r"^M  V30 +\d+ +(\S+)", re.MULTILINE)


def sdf_records(file: File) -> Iterator[tuple[int, str]]:
    """Each record's first line number and text. Split here, so that a broken one cannot swallow the next."""
    lines, size, ended = list[str](), 0, False
    for number, line in file.lines():
        lines.append(line)
        if (size := size + len(line)) > limits.LINE_CHARACTERS or len(lines) > _MOST_RECORD_LINES:
            raise InputError(f"{file}, line {number}: the record is over the limit for a molecule; is it an SDF file?")
        if line.startswith("M  END"):
            if ended:
                raise InputError(f"{file}, line {number}: a second molecule in one record; put $$$$ between them")
            ended = True
        if line.startswith("$$$$"):
            yield number - len(lines) + 1, _tidied(lines[:-1])
            lines, size, ended = [], 0, False
    if "".join(lines).strip():
        yield number - len(lines) + 1, _tidied(lines)


def read_molfile(record: str) -> Any:
    molfile = "".join(record.partition(_END)[:2]) + "\n"
    symbols = _V3000_ATOM.findall(molfile.partition("END ATOM")[0])  # V2000 has room for 999 only.
    check_atoms(sum(symbol not in ("H", "D", "T") for symbol in symbols), len(symbols))
    chem = rdkit("Chem")
    with quietly():
        molecule = chem.MolFromMolBlock(molfile, removeHs=False)
        if molecule is None and (drawn := chem.MolFromMolBlock(molfile, sanitize=False, removeHs=False)):
            chem.SanitizeMol(drawn)  # It raises, with the atom at fault.
    if molecule is None:
        raise InputError(
            "RDKit cannot read the molecule; it needs three lines of heading, the counts, as many atoms and bonds as "
            "those announce, each in its columns, and `M  END`"
        )
    if not molecule.GetNumAtoms():
        raise InputError("the molecule has no atoms; draw it, or remove the record")
    return molecule


def properties(record: str) -> dict[str, str]:
    """The record's properties. A value runs to the next name. A name that stands twice gets both values."""
    parts, found = _PROPERTY.split(record.partition(_END)[2].lstrip()), dict[str, list[str]]()
    for name, value in zip(parts[1::2], parts[2::2], strict=True):
        found.setdefault(name, []).append(value.strip())
    return {name: "\n".join(dict.fromkeys(filter(None, values))) for name, values in found.items()}


def _tidied(lines: list[str]) -> str:
    """Mend a record's blank lines, which joining files adds and trimming takes away.

    The counts must be on the fourth line. From there to M  END, only an atom's empty alias may be blank.
    """
    counts = next((k for k, line in enumerate(lines[:10]) if line.rstrip().endswith(("V2000", "V3000"))), 3)
    end = next((k for k, line in enumerate(lines) if k > counts and line.startswith("M  END")), len(lines))
    head = lines[:counts]
    while len(head) > 3 and (blank := [k for k, line in enumerate(head) if not line.strip()]):
        del head[blank[0]]
    table = [line for above, line in pairwise(["", *lines[counts:end]]) if line.strip() or above.startswith("A  ")]
    return "".join(["\n" * (3 - counts), *head, *table, *(line if line.strip() else "\n" for line in lines[end:])])
