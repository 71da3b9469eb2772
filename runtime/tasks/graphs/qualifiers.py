"""The columns that say what a measured value means: its relation, such as `>`, and its unit."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.graphs.row_choice import ANY, Condition, cells, listed, spelling
from graphkiln.runtime.readers.text.cells import number
from graphkiln.runtime.readers.text.records import Record, field_name, normal
from graphkiln.runtime.tasks.graphs.regression import named_values

_BOUND = re.compile(r"=?[<>]+ ?=?|[≤≥≦≧⩽⩾~≈]|[gl][te]|(greater|less)[ _]than", re.IGNORECASE)
_SIGN = re.compile(r"=?[<>≤≥≦≧⩽⩾]")
_RELATION_WORDS = {"relation", "qualifier", "operator", "modifier"}
_FEW_KINDS = 4
_EXACT = re.compile(r"=*|eq|equals?", re.IGNORECASE)
_UNIT = re.compile(r"[pnuμm]?(M|(mol|g) ?[/.] ?[uμmdk]?[Llg](-1)?)|%")  # Enough to know the column under any name.
_UNIT_WORDS = {"unit", "units", "uom"}
_ROLE_WORDS = _UNIT_WORDS | _RELATION_WORDS | {"value", "values", "of", "measure"}


def require_exact(
    records: Sequence[Record], targets: Sequence[str], where: Sequence[Condition], *, python: bool = False
) -> None:
    """Refuse values of `targets` that are only bounds, or in several units, unless `where` names that column.

    With `python`, the remedy is written as an argument of `read_graphs`.
    """
    decided = {normal(each.column) for each in where}
    faults = {each[0]: each[1:] for each in _faults(records, targets) if normal(each[0]) not in decided}
    if not faults:
        return
    choice = {each.column: list(each.values) for each in where} | {column: good for column, (_, good) in faults.items()}
    pairs = (
        (": " if python else "=").join(json.dumps(x, ensure_ascii=False) for x in (column, v[0] if len(v) == 1 else v))
        for column, v in choice.items()
    )
    setting = f"where={{{', '.join(pairs)}}}"
    how = f"read_graphs(path, {setting})" if python else f"data.where: give `train` or `evaluate` --set '{setting}'"
    raise InputError(
        f"{'; '.join(fault for fault, _ in faults.values())}. Choose the rows with {how}. "
        f'For a column that is about something else, choose "{ANY}"'
    )


def _faults(records: Sequence[Record], targets: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each column at fault, what is wrong, and the cells that would be right. Only rows with a value count."""
    names = list({key: None for record in records for key in record.fields})
    others = [name for name in names if not field_name(targets, name) and not _numeric(records, name)]
    columns = {name: cells(records, name) for name in others}
    relations = [name for name in others if _holds_relations(name, columns[name])]
    units = [n for n in others if n not in relations and (_names_units(n) or _mostly(columns[n], _UNIT.fullmatch))]
    measured = [*targets, *(name for name in names if name not in others)]
    for target in targets if relations or units else ():
        values = (named_values(record) for record in records)
        rows = [k for k, own in enumerate(values) if spelling(own.get(field_name(own, target) or ""))]
        # A value worked out from a bound is still a bound, as pIC50 is from IC50. Units do not carry over so.
        for name in _of_target(target, relations, targets):
            counts = Counter(columns[name][k] for k in rows)
            if any(map(_is_bound, counts)):
                fault = f"the column {name!r} holds {listed(counts)}, so not every {target} is an exact value"
                yield name, fault, [cell for cell in dict.fromkeys(columns[name]) if not _is_bound(cell)] or ["="]
        for name in _of_target(target, units, measured):
            if len(counts := Counter(columns[name][k] for k in rows)) > 1:
                fault = f"the column {name!r} holds {listed(counts)}, so {target} is in several units"
                yield name, fault, [max(filter(None, counts), key=counts.__getitem__)]


def _of_target(target: str, columns: list[str], rivals: Sequence[str]) -> list[str]:
    """The columns that qualify the target.

    Those are the ones named after it, as `IC50 unit` is after `IC50 value`. Failing that, they are all that are not
    named after one of the `rivals`.
    """
    own = [name for name in columns if _stem(name) == _stem(target)]
    taken = {_stem(rival) for rival in rivals} - {""}
    return own or [name for name in columns if _stem(name) not in taken or _stem(name) in _stem(target)]


def _numeric(records: Sequence[Record], name: str) -> bool:
    """Whether the column holds numbers. Only its first cell is read, which keeps a large table fast."""
    found = (record.fields.get(name) for record in records)
    first: object = next((cell for cell in found if isinstance(cell, list) or spelling(cell)), [])
    return isinstance(first, list) or (
        number(str(first)) is not None and (_UNIT_WORDS | _RELATION_WORDS).isdisjoint(_words(name))
    )


def _mostly(column: list[str], test: Callable[[str], object]) -> bool:
    counts = Counter(filter(None, column))
    return 2 * sum(count for cell, count in counts.items() if test(cell)) >= counts.total() > 0


def _holds_relations(name: str, column: list[str]) -> bool:
    """Whether the column holds relations, by its name or by signs such as `>` among few other words."""
    kinds = set(column)
    signs = len(kinds) <= _FEW_KINDS and any(_SIGN.match(cell) and _BOUND.fullmatch(cell) for cell in kinds)
    named = not _RELATION_WORDS.isdisjoint(_words(name))
    return named or signs or _mostly(column, lambda cell: _BOUND.fullmatch(cell) or _EXACT.fullmatch(cell))


def _is_bound(cell: str) -> bool:
    return bool(_BOUND.fullmatch(cell) or _SIGN.match(cell))


def _names_units(name: str) -> bool:
    return not _UNIT_WORDS.isdisjoint(_words(name))


def _stem(name: str) -> str:
    return "".join(word for word in _words(name) if word not in _ROLE_WORDS)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z\d])(?=[A-Z][a-z])", " ", name).casefold())
