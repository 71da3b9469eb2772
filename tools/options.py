"""Flags that several commands share, and their parsing."""

import functools
import inspect
import pkgutil
import re
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.settings import reading
from graphkiln.runtime.readers.text.records import ReadOptions

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that `export` wrote.")]
StoredPath = Annotated[Path, Argument(metavar="PATH", help="A checkpoint or a bundle.")]
CheckpointOut = Annotated[Path, Option(metavar="CKPT", help="The checkpoint folder to write.")]
Data = Annotated[
    Path | None, Option(help="A data set (zip, folder or file); for a decoder, the code's .alist or .qc file.")
]
Backend = Annotated[str, Option(help="Where to run. A named backend never falls back to another.")]
Backends = Annotated[str, Option(help="One backend; or all that can run here, in each precision.")]
Precision = Annotated[
    str | None, Option(help="One that the bundle holds; by default its first, or with --backend all, each.")
]
EngineDir = Annotated[Path | None, Option(help="Keep engines here, not in the bundle, which may then be read-only.")]
Threads = Annotated[int | None, Option(min=1, max=limits.THREADS, help="CPU threads; by default all cores.")]
Module = Annotated[
    str, Option(metavar="PACKAGE:FACTORY", help="For a bundle of your own module: a function that returns it, trained.")
]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
LabelMap = Annotated[
    list[str] | None,
    Option(metavar="FILE=MODEL,...", help="Translate the file's node labels to the model's."),
]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="PART,...", help="Leave out node-labels, node-features, edge-labels, edge-features or positions."),
]
SmilesColumn = Annotated[str, Option(help="The column of a table that holds the SMILES.", show_default=False)]
IdColumn = Annotated[str, Option(help="The column, SDF property or JSON key that names each item.", show_default=False)]
Plot = Annotated[Path | None, Option(metavar="PICTURE", help="Draw the result: a .png, .svg or .pdf file.")]
Encoding = Annotated[str, Option(help="That of the data's text files, such as cp1252 or utf-16.")]
AlistOrder = Annotated[
    str, Option(metavar="columns|rows", help="Which an alist file lists first, if it is in doubt.", show_default=False)
]


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A command that takes a data file gains --encoding, and one that takes --data gains --alist-order too."""
    own = inspect.signature(command)
    added = {"encoding": (Encoding, "utf-8")} if {"data", "file", "evidence"} & set(own.parameters) else {}
    added |= {"alist_order": (AlistOrder, "")} if "data" in own.parameters else {}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with reading(**{name: arguments.pop(name) for name in added}):
            command(**arguments)

    new = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, annotation=a, default=d) for n, (a, d) in added.items()]
    vars(run)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *new])
    run.__annotations__ = command.__annotations__ | {name: annotation for name, (annotation, _) in added.items()}
    return run


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    """A value is read as in TOML; a list needs no brackets, and text no quotes."""
    return {key: _value(text) for key, text in text_pairs("--set", pairs or ())}


def read_options(
    label_map: list[str] | None, ignore: list[str] | None, *, keep_bad: bool = False, **others: Any
) -> ReadOptions:
    mapping: dict[str, str] = {}
    for theirs, ours in text_pairs("--label-map", split(label_map)):
        if mapping.setdefault(theirs, ours) != ours:
            raise InputError(f"--label-map sends {theirs} to both {mapping[theirs]} and {ours}; choose one")
    parts = tuple(part.lower().replace("_", "-") for part in split(ignore))
    return ReadOptions(given(label_map=mapping, ignore=parts, **others), keep_bad)


def own_module(name: str) -> object:
    """What `--module` names, if it is given. The working folder is searched too, as `python -m` does."""
    if not name:
        return None
    from torch import nn

    from graphkiln.train.networks.own_module import explained

    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise InputError(f"--module is {name!r}, but must be package:factory, such as models.ppgn:load_trained")
    sys.path.insert(0, "")
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f"--module {name} cannot be imported: {type(error).__name__}: {error}") from error
    with explained(f"--module {name}"):
        found = found if isinstance(found, nn.Module) else found()
    if not isinstance(found, nn.Module):
        raise InputError(f"--module {name} gives the type {type(found).__name__}; let it return the module")
    return found


def given(**flags: Any) -> dict[str, Any]:
    """Those that are set. A number is, even if it is 0."""
    return {name: value for name, value in flags.items() if value or isinstance(value, float)}


def split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(part) for part in split([text])]
    except ValueError:
        raise InputError(f"{flag} got {text!r}; write numbers with commas between them") from None


def text_pairs(flag: str, pairs: Iterable[str]) -> Iterable[tuple[str, str]]:
    for pair in pairs:
        key, _, value = map(str.strip, pair.partition("="))
        if not key or not value:
            raise InputError(f"{flag} got {pair!r}; write it as KEY=VALUE")
        yield key, value


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except (ValueError, RecursionError):
        parts = split([text[1:].removesuffix("]") if text.startswith("[") else text])
        return [_value(part) for part in parts] if parts != [text] else text
