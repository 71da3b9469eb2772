"""Frozen dataclasses from JSON or TOML values, checked against their annotations."""

import dataclasses
import difflib
import functools
import math
import types
import typing
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from graphkiln.runtime.errors import InputError

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)
_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


def parse(kind: type[T], value: Any, path: str = "") -> T:
    """Build `kind` from plain values. Unknown keys and wrong types are refused by dotted name."""
    return typing.cast(T, _parse(kind, value, path))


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


def _parse(kind: Any, value: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        errors = []
        for option in arguments:
            try:
                return _parse(option, value, path)
            except InputError as error:
                errors.append(error)
        raise errors[0]
    if origin is Literal:
        if value not in arguments:
            raise unknown(path, value, arguments)
        return value
    if origin is tuple:
        if not isinstance(value, list | tuple):  # One value stands for a list of one.
            return (_parse(arguments[0], value, path),)
        return tuple(_parse(arguments[0], entry, f"{path}[{i}]") for i, entry in enumerate(value))
    if origin is dict:
        require(isinstance(value, dict), path, value, "a table")
        return {key: _parse(arguments[1], entry, f"{path}.{key}") for key, entry in value.items()}
    if dataclasses.is_dataclass(kind):
        return _parse_fields(kind, value, path)
    if kind is float and type(value) is int:
        value = float(value)
    fits = type(value) is kind and (kind is not float or math.isfinite(value))
    require(fits, path, value, _NAMES.get(kind, "empty"))
    require(kind is not int or abs(value) < 2**63, path, value, "smaller")
    return value


def _parse_fields(kind: Any, value: Any, path: str) -> Any:
    require(isinstance(value, dict), path or "the top level", value, "a table")
    prefix = f"{path}." if path else ""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key in value:
        if key not in fields:
            raise unknown("key", prefix + key, (prefix + name for name in fields))
    for name, field in fields.items():
        if name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"the key {prefix + name!r} is missing")
    return kind(**{key: _parse(_hints(kind)[key], entry, prefix + key) for key, entry in value.items()})
