"""JSON Lines: one item a line. Its keys are the input type's fields, `id`, `target`, and any other columns."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from graphkiln.runtime import limits
from graphkiln.runtime.errors import UNDECODED, InputError
from graphkiln.runtime.readers.text.cells import require_decoded
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.records import Record, attempt, find_field, normal, repeated
from graphkiln.runtime.schema import unknown

SUFFIXES = (".jsonl", ".json", ".ndjson")


def read_json_lines(file: File, kind: Any, id_column: str = "") -> Iterator[Record]:
    """`kind` is the input type: a dataclass that checks its own fields."""
    lines = ((number, line) for number, line in file.lines() if line.strip())
    for index, (number, line) in enumerate(lines):
        place = f"{file}, line {number}"
        found = attempt(_read_line, line, kind, id_column)
        if isinstance(found, InputError):
            yield Record(found, None, index, place)
            continue
        values, fields, name = found
        yield Record(attempt(lambda v: kind(**v), values), None, index if name is None else name, place, fields)


def read_item(text: str, kind: Any) -> Any:
    return kind(**_read_line(text, kind, "")[0])


def read_object(line: str) -> dict[str, Any]:
    limits.check_limit("the item's length", len(line), limits.LINE_CHARACTERS)
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error}); write one whole object on each line") from None
    if not isinstance(value, dict):
        raise InputError(f"found a {type(value).__name__}; write one JSON object on each line")
    return value


def _read_line(line: str, kind: Any, id_column: str) -> tuple[dict[str, Any], dict[str, Any], Any]:
    value = read_object(line)
    own = {field.name: field for field in dataclasses.fields(kind)}
    values = {normal(key): entry for key, entry in value.items() if normal(key) in own}
    fields = {key: entry for key, entry in value.items() if normal(key) not in own}
    if UNDECODED in line:
        require_decoded("the item's text", json.dumps(values, ensure_ascii=False))
    for key, entry in fields.items():
        if isinstance(entry, list | dict) and normal(key) != "target":  # Perhaps a misspelt part of the item.
            raise unknown("key", key, [*own, "id", "target"])
    for name, field in own.items():
        if name not in values and field.default is dataclasses.MISSING:
            raise InputError(f"the key {name!r} is missing; add it, or give the items in another format")
    has_id = id_column or any(normal(key) == "id" for key in fields)
    return values, fields, fields[find_field(fields, id_column or "id")] if has_id else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if (twice := repeated(normal(key) for key, _ in pairs)) is not None:
        raise InputError(f"the key {twice!r} appears twice; remove one")
    return dict(pairs)
