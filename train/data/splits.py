"""Which items of a data set are held out."""

import dataclasses
import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.schema import require
from graphkiln.runtime.text.records import Record


@dataclass(frozen=True)
class Splits:
    """Positions in the data set that has this fingerprint."""

    fingerprint: str
    train: tuple[int, ...]
    validation: tuple[int, ...]
    test: tuple[int, ...]


def fingerprint(records: Sequence[Record]) -> str:
    """A hash of the items in order, the same from a zip, a folder or a file."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                add(getattr(value, field.name))
        elif isinstance(value, tuple | dict):
            for entry in value.items() if isinstance(value, dict) else value:
                add(entry)
        elif value is not None:
            digest.update(np.asarray(value).tobytes())

    for record in records:
        add(record.item)
    return digest.hexdigest()


def random_split(strata: Sequence[Any], validation: float, test: float, seed: int) -> list[tuple[int, ...]]:
    """Train, validation and test positions. Each part has each stratum in about its true share."""
    require(validation > 0, "data.validation", validation, "a share above 0")
    require(0 <= test < 1 - validation, "data.test", test, "a share from 0 that leaves some training data")
    count = len(strata)
    sizes = max(1, round(validation * count)), max(test > 0, round(test * count))
    if sum(sizes) >= count:
        raise InputError(f"{count} items are too few to hold out {sum(sizes)} and still train; add more")
    rng = np.random.default_rng(seed)
    _, stratum = np.unique(np.asarray(strata), return_inverse=True)
    depth = np.empty(count)  # Each item's place within its shuffled stratum, from 0 to 1.
    for value in range(stratum.max() + 1):
        members = rng.permutation(np.flatnonzero(stratum == value))
        depth[members] = (np.arange(len(members)) + 0.5) / len(members)
    held, tested, trained = np.split(np.argsort(depth, kind="stable"), np.cumsum(sizes))
    return [tuple(sorted(part.tolist())) for part in (trained, held, tested)]


def choose_split(records: list[Record], splits: Splits | None, name: str) -> tuple[str, list[Record]]:
    """The items to score. For "auto": the held-out ones if this is the training data, and otherwise all."""
    known = splits is not None and splits.fingerprint == fingerprint(records)
    if name == "auto":
        name = ("test" if splits.test else "validation") if splits and known else "all"
    if name == "all":
        return name, records
    if not known or not getattr(splits, name):
        raise InputError(f"the model has no {name} split of this data; use --set split=all")
    return name, [records[k] for k in getattr(splits, name)]


@dataclass(frozen=True)
class SplitChoice:
    split: Literal["auto", "all", "train", "validation", "test"] = "auto"


def with_targets(records: Iterable[Record], label: Callable[[Record], Any]) -> list[Record]:
    found = []
    for record in records:
        with located(record.place):
            found.append(dataclasses.replace(record, target=label(record)))
    return found


def labelled(records: list[Record], path: Path | None) -> list[Record]:
    """Those that have a target. It is an error if none has, and worth a warning if only some do."""
    kept = [record for record in records if record.target is not None]
    if not kept:
        columns = f"; its columns are {', '.join(records[0].fields)}: choose with --target" if records[0].fields else ""
        raise InputError(f"{path} has no labels for this task{columns or '; give a data set that has them'}")
    if len(kept) < len(records):
        note = f"{path}: leaving out {len(records) - len(kept)} of {len(records)} items, which have no label"
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    return kept
