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

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle: the folder that `export` wrote.")]
StoredPath = Annotated[
    Path, Argument(metavar="PATH", help="A checkpoint folder from `train`, or a bundle folder from `export`.")
]
CheckpointOut = Annotated[
    Path, Option(metavar="CKPT", help="The folder to write. It becomes a checkpoint: the weights and their settings.")
]
Data = Annotated[
    Path | None,
    Option(
        help="The data set: a file, a folder, a zip, or tu:NAME or qm9 to download. For a decoder, give the code's "
        ".alist or .qc file."
    ),
]
Backend = Annotated[
    str,
    Option(
        help="What runs the model, such as native-cpu. `graphkiln doctor` lists the backends, and auto chooses "
        "one. A backend that you name is never replaced by another."
    ),
]
Backends = Annotated[
    str,
    Option(
        help="The backend to run, such as native-cpu. `graphkiln doctor` lists them. The value all runs every "
        "backend that works here, in each precision."
    ),
]
Precision = Annotated[
    str | None,
    Option(
        help="The precision to use, such as fp32. The bundle must hold it. The default is the bundle's first. "
        "With --backend all, every precision is run."
    ),
]
EngineDir = Annotated[
    Path | None,
    Option(
        help="The folder for engines, which are what `build` compiles. By default they are kept inside the bundle. "
        "Use this if the bundle is read-only."
    ),
]
Threads = Annotated[
    int | None, Option(min=1, max=limits.THREADS, help="The number of CPU threads. The default is one for each core.")
]
Module = Annotated[
    str,
    Option(
        metavar="PACKAGE:FACTORY",
        help="A function that returns your trained module, such as models.gin:load_trained. Use it for a bundle of "
        "your own module, since a bundle holds none of your code.",
    ),
]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting. Repeat the flag for more.")
]
LabelMap = Annotated[
    list[str] | None,
    Option(
        metavar="FILE=MODEL,...",
        help="Translate the file's node labels to the model's. For example, 1=0 reads the label 1 as 0.",
    ),
]
Ignore = Annotated[
    list[str] | None,
    Option(
        metavar="PART,...",
        help="Ignore these parts of each graph: node-labels, node-features, edge-labels, edge-features or positions.",
    ),
]
SmilesColumn = Annotated[str, Option(help="The column of a table that holds the SMILES.", show_default=False)]
IdColumn = Annotated[
    str, Option(help="The column, SDF property or JSON key that holds each item's id.", show_default=False)
]
Plot = Annotated[Path | None, Option(metavar="PICTURE", help="Draw the result into this .png, .svg or .pdf file.")]
Encoding = Annotated[str, Option(help="The text encoding of the data files, such as cp1252 or utf-16.")]
AlistOrder = Annotated[
    str,
    Option(
        metavar="columns|rows",
        help="Whether the code's .alist file lists the matrix's columns or its rows first. Give this if the file "
        "leaves it in doubt.",
        show_default=False,
    ),
]


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add --encoding to a command that reads a data file, and --alist-order to one that takes --data."""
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
    """Parse --set. Values are read as TOML, except that a list needs no brackets and text needs no quotes."""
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
    """The module that `--module` names, or None. As with `python -m`, the working folder is searched too."""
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
    """The flags that the user has set. A float counts as set even if it is 0."""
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
