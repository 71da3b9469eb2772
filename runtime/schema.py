"""Frozen dataclasses from JSON or TOML values, checked against their annotations."""

import dataclasses
import difflib
import math
import re
from collections.abc import Iterable
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from graphkiln.runtime.errors import InputError

T = TypeVar("T")

_WORDS = {
    "int": "a whole number",
    "float": "a finite number",
    "bool": "true or false",
    "str": "text",
    "array": "a list",
    "object": "a table",
    "null": "empty",
}


def parse(kind: type[T], value: Any, path: str = "") -> T:
    """Build `kind` from plain values. Unknown keys and wrong types are refused by dotted name."""
    import msgspec  # Only reading needs it, so the networks and the encoder work without it.

    hints = get_type_hints(kind) if dataclasses.is_dataclass(kind) and isinstance(value, dict) else {}
    for key, hint in hints.items():
        if get_origin(hint) is tuple and not isinstance(value.get(key, ()), list | tuple):
            value = value | {key: [value[key]]}  # A single value stands for a list of one.
    try:
        built = msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        own = error.__cause__  # Set if the dataclass's __post_init__ raised.
        raise (own if isinstance(own, InputError) else _reworded(str(error), hints, value, path)) from None
    _refuse_what_msgspec_takes(built, value, path)
    return built


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among `known`, with the closest match."""
    choices = [str(choice) for choice in known]
    short = {choice.rpartition(".")[2]: choice for choice in choices} | {choice: choice for choice in choices}
    close = difflib.get_close_matches(str(name), short, n=1)
    hint = f"did you mean {short[close[0]]!r}? Choose" if close else "choose"
    return InputError(f"unknown {what} {name!r}; {hint} from {', '.join(choices)}")


def require(condition: object, name: str, value: object, rule: str) -> None:
    """Refuse a setting that breaks its rule."""
    if not condition:
        raise InputError(f"{name} is {value!r}, but must be {rule}")


def _reworded(message: str, hints: dict[str, Any], value: Any, path: str) -> InputError:
    """msgspec's "Expected `int`, got `str` - at `$.epochs`" as "train.epochs is 'x', but must be a whole number"."""
    problem, _, where = message.removesuffix("`").partition(" - at `$")
    steps = [key or int(index) for key, index in re.findall(r"\.(\w+)|\[(\d+)]", where.partition("[...]")[0])]
    for step in steps:
        value = value[step]
    name, hint = (path + where).lstrip(".") or "the top level", hints.get(str(steps[0])) if steps else None
    for option in (hint, *get_args(hint)):
        if get_origin(option) is Literal:
            return unknown(name, value, get_args(option))
    if (expected := re.match("Expected `(.*?)`", problem)) and "[...]" not in where:
        rule = " or ".join(_WORDS.get(each, each) for each in expected[1].split(" | "))
        return InputError(f"{name} is {value!r}, but must be {rule}")
    return InputError(f"{name}: {problem}")


def _refuse_what_msgspec_takes(built: Any, value: Any, path: str) -> None:
    """Refuse unknown keys, which msgspec would drop, and numbers that no array can hold."""
    prefix = f"{path}." if path else ""
    if dataclasses.is_dataclass(built):
        known = [prefix + field.name for field in dataclasses.fields(built)]
        for key, entry in value.items():
            if prefix + key not in known:
                raise unknown("key", prefix + key, known)
            _refuse_what_msgspec_takes(getattr(built, key), entry, prefix + key)
    elif isinstance(built, tuple):
        for index, (own, entry) in enumerate(zip(built, value, strict=False)):
            _refuse_what_msgspec_takes(own, entry, f"{path}[{index}]")
    elif isinstance(built, float):
        require(math.isfinite(built), path, value, "a finite number")
    elif isinstance(built, int):
        require(abs(built) < 2**63, path, value, "smaller")
