"""Items that are several named arrays, from a .npz file or from JSON Lines."""

import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.text.files import only_file
from graphkiln.runtime.readers.text.json_lines import SUFFIXES, read_object
from graphkiln.runtime.readers.text.records import ReadOptions, Record, attempt, checked, field_name

_DAMAGE = ValueError, OSError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error


def read_named_arrays(
    path: Path, options: ReadOptions, ranks: Mapping[str, int], make: Callable[[Sequence[Any]], Any]
) -> Iterator[Record]:
    """Yield `make(arrays)` for each item. `ranks` names the arrays in order, with the number of dimensions of each."""

    def made(found: Any) -> Any:
        return found if isinstance(found, InputError) else make(named_arrays(found, ranks))

    options.allow("a module's own tensors")
    records = _in_npz(path, ranks) if path.suffix.lower() == ".npz" else _in_lines(path, ranks)
    return checked((replace(record, item=attempt(made, record.item)) for record in records), path, options)


def named_arrays(found: Mapping[str, Any], names: Collection[str]) -> list[Any]:
    """The arrays, found by name or else as arr_0, arr_1 and so on. In JSON, an empty one is {"shape": ...}."""
    keys = [field_name(found, name) or field_name(found, f"arr_{k}") for k, name in enumerate(names)]
    if None in keys:
        has = ", ".join(list(found)[:20]) or "none"
        raise InputError(
            f"the array {list(names)[keys.index(None)]!r} is missing: it has {has}, and needs {', '.join(names)}"
        )
    return [_empty(x) if isinstance(x := found[str(key)], dict) else x for key in keys]


def _empty(value: dict[str, Any]) -> np.ndarray:
    shape: Any = value.get("shape")
    small = isinstance(shape, list) and len(shape) <= 8 and all(type(n) is int and n >= 0 for n in shape)
    if not (small and 0 in shape and math.prod(filter(None, shape)) < 2**31):
        raise InputError('an array is nested lists of numbers; or if it is empty, such as {"shape": [2, 0]}')
    return np.zeros(shape)


def _in_lines(path: Path, names: Collection[str]) -> Iterator[Record]:
    if path.is_file() and path.suffix.lower() in (".npy", ".csv", ".pt", ".pth", ".pkl"):
        raise InputError(f"{path}: a module's tensors are read from .npz or .jsonl; save them with np.savez")
    file = only_file(path, SUFFIXES)
    for index, (number, line) in enumerate((number, line) for number, line in file.lines() if line.strip()):
        found = attempt(read_object, line)
        fields = {} if isinstance(found, InputError) else {k: v for k, v in found.items() if not field_name(names, k)}
        yield Record(found, None, fields.get(field_name(fields, "id") or "", index), f"{file}, line {number}", fields)


def _in_npz(path: Path, ranks: Mapping[str, int]) -> Iterator[Record]:
    """The array "ID/NAME" is of the item ID. With no ids the file is one item, or a stack of items."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    try:
        with zipfile.ZipFile(path) as packed, np.load(path) as file:
            with located(path):
                limits.check_limit(
                    "its unpacked size", sum(x.file_size for x in packed.infolist()), limits.UNPACKED_BYTES
                )
            items = defaultdict[str, dict[str, str]](dict)
            for key in file:
                name, _, own = ("", "", key) if key in ranks else key.rpartition("/")
                items[name][own] = key
            for name, keys in items.items():
                arrays = {own: file[key] for own, key in keys.items()}
                if name:
                    yield Record(
                        arrays,
                        None,
                        int(name) if re.fullmatch(r"0|[1-9][0-9]{0,14}", name) else name,
                        f"{path}, item {name}",
                    )
                elif len(items) == 1:
                    yield from _unstacked(path, arrays, ranks)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is not an .npz file of plain arrays ({error}); save it again with np.savez") from None


def _unstacked(path: Path, arrays: dict[str, Any], ranks: Mapping[str, int]) -> Iterator[Record]:
    with located(path):
        own = named_arrays(arrays, ranks)
    if any(np.ndim(x) != rank + 1 for x, rank in zip(own, ranks.values(), strict=True)) or len(set(map(len, own))) > 1:
        yield Record(arrays, None, 0, str(path))
        return
    for k, item in enumerate(zip(*own, strict=True)):
        yield Record(dict(zip(ranks, item, strict=True)), None, k, f"{path}, item {k}")
