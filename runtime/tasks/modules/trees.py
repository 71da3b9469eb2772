"""Nested lists, tuples and dicts of tensors, described in JSON values.

A tree is {"leaf": its number}, {"value": a constant}, {"size": an axis}, or {"kind": ..., "keys": ..., "parts": ...}.
"""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

from graphkiln.runtime.errors import InputError

Tree: TypeAlias = dict[str, Any]


def branches(value: Any) -> tuple[str, list[Any], list[Any]] | None:
    """A container's kind, keys and parts; None for any other value."""
    if isinstance(value, Mapping):
        return "dict", list(value), list(value.values())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "named tuple", list(value._fields), list(value)
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", list(range(len(value))), list(value)
    return None


def described(value: Any, name: str, end: Callable[[Any, str], Tree]) -> Tree:
    """The value's tree. `end` describes each part that is not a container, given its dotted name."""
    if (found := branches(value)) is None:
        return end(value, name)
    kind, keys, parts = found
    if not all(isinstance(key, str | int) for key in keys):
        raise InputError(f"the keys of {name} must be text or whole numbers")
    own = [described(part, joined(name, key), end) for key, part in zip(keys, parts, strict=True)]
    return {"kind": kind, "keys": keys, "parts": own}


def joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def ends(tree: Tree, value: Any, name: str = "") -> Iterator[tuple[Tree, Any, str]]:
    """Each end of the tree, with what the value has there, and its dotted name."""
    if "kind" not in tree:
        yield tree, value, name
        return
    keys = tree["keys"]
    if tree["kind"] != "dict" and isinstance(value, list | tuple) and len(value) == len(keys):
        parts = value
    elif isinstance(value, Mapping) and value.keys() == set(keys):
        parts = [value[key] for key in keys]
    else:
        found = branches(value)
        has = f"has {_listed(*found[:2])}" if found else f"is a {type(value).__name__}"
        raise InputError(f"{name or 'the item'} {has}, and must have {_listed(tree['kind'], keys)}")
    for key, own, part in zip(keys, tree["parts"], parts, strict=True):
        if "kind" in own:
            yield from ends(own, part, joined(name, key))
        else:
            yield own, part, joined(name, key)


def leaves_of(tree: Tree, value: Any, name: str = "") -> list[Any]:
    """What the value has at the tree's leaves, in order."""
    return [own for end, own, _ in ends(tree, value, name) if "leaf" in end]


def built(tree: Tree, leaves: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    if "kind" not in tree:
        return leaves[tree["leaf"]] if "leaf" in tree else sizes[tree["size"]] if "size" in tree else tree["value"]
    parts = [built(part, leaves, sizes) for part in tree["parts"]]
    if tree["kind"] == "dict":
        return dict(zip(tree["keys"], parts, strict=True))
    return (
        parts if tree["kind"] == "list" else tuple(parts) if tree["kind"] == "tuple" else _named(*tree["keys"])(*parts)
    )


@cache
def _named(*fields: str) -> Any:
    return namedtuple("Fields", fields)


def _listed(kind: str, keys: Sequence[Any]) -> str:
    return f"the keys {', '.join(map(str, keys))}" if kind == "dict" else f"{len(keys)} entries"
