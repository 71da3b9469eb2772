"""The setting `where`, which chooses a table's rows by what their columns hold."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.runtime.errors import InputError, first_few
from graphkiln.runtime.readers.text.cells import is_missing
from graphkiln.runtime.readers.text.records import Record, field_name, find_field, normal
from graphkiln.runtime.schema import require

ANY = "*"
_MOST_SHOWN = 8


@dataclass(frozen=True)
class Condition:
    """A row is chosen if its cell in `column` is one of `values`."""

    column: str
    values: tuple[str, ...]


def conditions(where: Mapping[str, Any]) -> tuple[Condition, ...]:
    """From the setting, which has a value or a list of them for each column."""
    require(isinstance(where, Mapping), "where", where, "a table with a value, or a list of them, for each column")
    found = []
    for column, wanted in where.items():
        values = wanted if isinstance(wanted, list | tuple | set) else [wanted]
        plain = values and not any(isinstance(value, list | dict) for value in values)
        require(plain, f"where for {column!r}", wanted, "a value, or a list of one or more")
        found.append(Condition(str(column), tuple(map(spelling, values))))
    return tuple(found)


def chosen_rows(records: Sequence[Record], where: Sequence[Condition], usual: Sequence[Condition]) -> list[Record]:
    """The records that meet the conditions.

    A condition in `usual` applies only if the table has its column, and `where` does not name that column.
    """
    columns = {key: None for record in records for key in record.fields}
    applied = {normal(each.column): each for each in usual if field_name(columns, each.column)}
    applied |= {normal(find_field(columns, each.column)): each for each in where}
    # A row that did not come apart into cells stays, and is reported.
    broken = [isinstance(record.item, InputError) and not record.fields for record in records]
    kept = [k for k in range(len(records)) if not broken[k]]
    for each in (each for each in applied.values() if ANY not in each.values):
        found = cells((records[k] for k in kept), each.column)
        kept = [k for k, cell in zip(kept, found, strict=True) if cell in each.values]
        if not kept:
            raise InputError(
                f"the setting `where` leaves no row: it asks for {' or '.join(map(repr, each.values))} in the column "
                f"{each.column!r}, which holds {listed(Counter(found))}; choose among those"
            )
    return [records[k] for k in sorted(kept + [k for k, bad in enumerate(broken) if bad])]


def cells(records: Iterable[Record], column: str) -> list[str]:
    return [spelling(record.fields.get(field_name(record.fields, column) or "")) for record in records]


def spelling(cell: object) -> str:
    """A cell as conditions compare it, or empty if it is missing.

    Letter case counts, as in mM and Mm. The quotes of ChEMBL's '=' do not.
    """
    if is_missing(cell):
        return ""
    text = str(cell).lower() if isinstance(cell, bool) else str(cell)
    return unicodedata.normalize("NFKC", text).strip().strip("'")


def listed(counts: Counter[str]) -> str:
    cells = [f"{repr(cell[:40]) if cell else 'nothing'} ({count})" for cell, count in counts.most_common()]
    return first_few(cells, _MOST_SHOWN)
