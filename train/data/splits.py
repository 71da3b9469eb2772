"""Which items of a data set are held out."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.schema import parse, require
from graphkiln.runtime.store.bundle import CHECKPOINT
from graphkiln.runtime.store.manifest import CheckpointManifest, kind_of, read_manifest
from graphkiln.train.data.digests import content_hash
from graphkiln.train.data.seen import Seen

SPLITS = "splits.json"


@dataclass(frozen=True)
class Splits:
    """The positions of each part's items, in the data set with this fingerprint.

    In any other data set, `seen` recognises the training items.
    """

    fingerprint: str = ""
    train: tuple[int, ...] = ()
    validation: tuple[int, ...] = ()
    test: tuple[int, ...] = ()
    seen: Seen | None = dataclasses.field(default=None, kw_only=True)  # Since format 3.

    def for_a_bundle(self) -> "Splits":
        return dataclasses.replace(self, seen=self.seen and self.seen.sketched())


def read_splits(folder: Path) -> Splits | None:
    """Read the splits of a checkpoint, or of the checkpoint inside a bundle."""
    folder = folder / CHECKPOINT if kind_of(folder) == "bundle" else folder
    return listed_splits(folder, read_manifest(folder, "checkpoint", CheckpointManifest)[1])


def listed_splits(folder: Path, files: Container[str]) -> Splits | None:
    """Read the splits of a checkpoint whose manifest lists these `files`."""
    return parse(Splits, json.loads((folder / SPLITS).read_bytes())) if SPLITS in files else None


def fingerprint(records: Sequence[Record]) -> str:
    """A hash of the items in order, the same from a zip, a folder or a file."""
    return content_hash(record.item for record in records).hex()


def random_split(strata: Sequence[Any], validation: float, test: float, seed: int) -> list[tuple[int, ...]]:
    """Train, validation and test positions. Each part has each stratum in about its true share."""
    require(0 < validation < 1, "data.validation", validation, "a share between 0 and 1, such as 0.1")
    require(0 <= test < 1 - validation, "data.test", test, f"at least 0, and less than {1 - validation:g}")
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


def choose_split(records: list[Record], splits: Splits | None, name: str) -> tuple[dict[str, Any], list[Record]]:
    """The condition that labels a score, and the items to score.

    "auto" takes the held-out items of the training data. From any other data it takes the items that training never
    saw.
    """
    known = splits is not None and splits.fingerprint == fingerprint(records)
    if name == "auto" and not (splits and known):
        condition, kept = leave_out_seen(records, splits)
        return {"split": "unseen" if condition else "all"} | condition, [records[k] for k in kept]
    if name == "auto":
        name = "test" if splits and splits.test else "validation"
    if name == "all":
        return {"split": name}, records
    if not known or not getattr(splits, name):
        raise InputError(f"the model has no {name} split of this data; leave out --set split, or use split=all")
    return {"split": name}, [records[k] for k in getattr(splits, name)]


def leave_out_seen(records: Sequence[Record], splits: Splits | None) -> tuple[dict[str, int], list[int]]:
    """The number of records that training has seen, as a score's condition; and the positions of the other records."""
    if not (seen := splits and splits.seen):
        return {}, list(range(len(records)))
    remedy = "to score them anyway, pass --set split=all"
    if not (kept := seen.unseen(records)):
        raise InputError(f"the model was trained on all {len(records)} of these items; {remedy}")
    if seen.may_overlap([records[k] for k in kept]):
        raise InputError(
            "the model was trained on many of these items, and a bundle cannot tell which. To leave them out, give "
            f"the checkpoint that it was exported from, with --checkpoint; {remedy}"
        )
    return {"left_out": len(records) - len(kept)} if len(kept) < len(records) else {}, kept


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
    """The records that have a target. Raises an error if none has, and warns if only some do."""
    kept = [record for record in records if record.target is not None]
    if not kept:
        columns = f"; its columns are {', '.join(records[0].fields)}: choose with --target" if records[0].fields else ""
        raise InputError(f"{path} has no labels for this task{columns or '; give a data set that has them'}")
    if len(kept) < len(records):
        note = f"{path}: leaving out {len(records) - len(kept)} of {len(records)} items, which have no label"
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    return kept
