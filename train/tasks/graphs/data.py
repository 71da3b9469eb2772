"""A recipe's [data] table for graphs: reading a data set, and splitting it."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.readers.graphs.downloads import locate
from graphkiln.runtime.readers.graphs.graphs import new_style, read_graphs
from graphkiln.runtime.readers.graphs.molecules import MoleculeRecord
from graphkiln.runtime.readers.graphs.row_choice import Condition
from graphkiln.runtime.readers.text.files import files_in
from graphkiln.runtime.readers.text.matrices import read_table
from graphkiln.runtime.readers.text.records import ReadOptions, Record, find_field
from graphkiln.runtime.schema import require, unknown
from graphkiln.runtime.tasks.graphs.codec import Source
from graphkiln.runtime.tasks.graphs.encoding import Style
from graphkiln.train.data.digests import digests
from graphkiln.train.data.memo import once
from graphkiln.train.data.splits import Splits, fingerprint, random_split

FOLDS = 10
_PARTS = {"train": 0, "training": 0, "validation": 1, "valid": 1, "val": 1, "dev": 1, "test": 2, "testing": 2}


@dataclass(frozen=True)
class GraphData:
    encoding: Style = "paper"
    degrees: int = 0  # The most one-hot channels for the node degree, which a narrow network is slow to learn.
    ignore: tuple[str, ...] = ()  # Parts of the file to leave out, as for --ignore.
    form: Literal["auto", "dense", "colour"] = "auto"  # The form to train in. All give the same gradients.
    # Columns.
    targets: tuple[str, ...] = ()
    smiles_column: str = ""
    id_column: str = ""
    skip_invalid: bool = False  # Leave out, with a warning, items that cannot be read.
    # Molecules.
    hydrogens: bool = False
    coordinates: bool = False
    # Splits.
    split: Literal["random", "scaffold", "ordered"] = "random"
    split_column: str = ""
    split_seed: int = 0
    fold: int = 0  # 1 to 10: that fold is the test set.
    validation: float = 0.1
    test: float = 0.1
    limit: int = 0  # For a brief run: at most this many training items, and a fifth as many held out.

    def __post_init__(self) -> None:
        require(0 <= self.fold <= FOLDS, "data.fold", self.fold, f"from 1 to {FOLDS}, or 0 for none")
        require(0 <= self.degrees <= 1000, "data.degrees", self.degrees, "from 0 to 1000")
        require(self.limit >= 0, "data.limit", self.limit, "at least 0")
        require(self.split_seed >= 0, "data.split_seed", self.split_seed, "at least 0")
        ways = bool(self.split_column) + (self.split != "random" or bool(self.fold))
        ways += self.split == "ordered" and bool(self.fold)
        require(ways <= 1, "the number of splits chosen", ways, "one: data.split, data.split_column or data.fold")

    @property
    def rows(self) -> tuple[Condition, ...]:
        """Which of a table's rows to read."""
        return ()

    def check(self, records: Sequence[Record]) -> None:
        """Refuse items that cannot be learnt from together."""


def data_path(path: Path | None) -> Path:
    if path is None:
        raise InputError("this task needs a data set of graphs; pass --data")
    return path


def load_records(path: Path | None, data: GraphData, **of_molecules: Any) -> tuple[list[Record], Source]:
    path = data_path(path)
    style = new_style(path, data.hydrogens, data.coordinates)
    style = style and replace(style, **of_molecules)
    flags = {"ignore": data.ignore, "smiles_column": data.smiles_column, "id_column": data.id_column}
    options = ReadOptions(flags | {"scaffolds": data.split == "scaffold", "where": data.rows}, data.skip_invalid)
    records = once(read_graphs, "records", lambda: without_bad(list(read_graphs(path, options, style))), path)
    with located(path):
        data.check(records)
    return records, Source(style, data.smiles_column, data.skip_invalid, data.rows)


def without_bad(records: list[Record]) -> list[Record]:
    bad = [record for record in records if isinstance(record.item, InputError)]
    if bad:
        note = f"{len(bad)} of {len(records)} items cannot be read. The first is {bad[0].explain(bad[0].item)}"
        if len(bad) == len(records):
            raise InputError(note)
        warnings.warn(f"leaving out what is invalid: {note}", GraphkilnWarning, stacklevel=2)
    return [record for record in records if not isinstance(record.item, InputError)]


def make_splits(
    records: list[Record], strata: Sequence[Any], data: GraphData, path: Path, compounds: Sequence[str] = ()
) -> Splits:
    """Split the records as `data` says. If that gives no validation part, one is taken from the training items.

    Random splits and folds keep the rows of one molecule together. `compounds` names each record's parent molecule, so
    that its salts stay together too. If another split puts a molecule on both sides, it leaves the test set.

    Only `data.split_seed` seeds the draw, so `train.seed` never changes a split.
    """
    seed, keys = data.split_seed, compounds or range(len(records))
    if not compounds and isinstance(records[0], MoleculeRecord):
        keys = digests(record.item for record in records).tolist()

    def drawn(positions: Iterable[int], test: float) -> list[list[int]]:
        groups = _groups(keys, positions)
        chosen = random_split([strata[group[0]] for group in groups], data.validation, test, seed)
        return [sorted(k for g in part for k in groups[g]) for part in chosen]

    if data.split_column:
        parts = _by_column(records, data.split_column)
    elif data.fold:
        if data.split == "scaffold":
            test = _scaffold_fold(records, data.fold, seed)
        else:
            test = _fold(path, records, strata, _groups(keys, range(len(records))), data.fold, seed)
        parts = [sorted(set(range(len(records))) - set(test)), [], test]
    elif data.split == "random":
        parts = drawn(range(len(records)), data.test)
    else:
        sizes = [len(part) for part in random_split(strata, data.validation, data.test, seed)]
        if data.split == "scaffold":
            parts = _by_scaffold(records, sizes, seed)
        else:
            runs = np.split(np.arange(len(records)), np.cumsum(sizes[1:]))
            parts = [runs[k].tolist() for k in (2, 0, 1)]
    if not parts[0]:
        raise InputError("the split leaves no training items; mark some as train")
    if not parts[1]:
        parts[:2] = drawn(parts[0], 0)[:2]
    if data.limit:
        rng, sizes = np.random.default_rng(seed), [data.limit, *[max(1, data.limit // 5)] * 2]
        parts = [sorted(rng.permutation(part)[:size].tolist()) for part, size in zip(parts, sizes, strict=True)]
    learnt = {keys[k] for k in (*parts[0], *parts[1])}
    if repeats := [k for k in parts[2] if keys[k] in learnt]:
        note = f"leaving out {len(repeats)} of {len(parts[2])} test molecules, which are among the training ones too"
        warnings.warn(f"{note}. The first is {records[repeats[0]].place}", GraphkilnWarning, stacklevel=2)
        parts[2] = [k for k in parts[2] if keys[k] not in learnt]
    return Splits(fingerprint(records), *map(tuple, parts))


def _groups(keys: Sequence[Hashable], positions: Iterable[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for k in positions:
        groups[keys[k]].append(k)
    return list(groups.values())


def _by_column(records: list[Record], column: str) -> list[list[int]]:
    parts: list[list[int]] = [[], [], []]
    for k, record in enumerate(records):
        with located(record.place):
            value = str(record.fields[find_field(record.fields, column)]).strip().lower()
            if value not in _PARTS:
                raise unknown("split", value, ["train", "validation", "test"])
        parts[_PARTS[value]].append(k)
    return parts


def _scaffolds(records: list[Record], seed: int) -> list[list[int]]:
    """The positions of each scaffold's molecules, with the scaffolds in random order."""
    groups = defaultdict(list)
    for k, record in enumerate(records):
        if not isinstance(record, MoleculeRecord) or record.scaffold is None:
            raise InputError("a scaffold split needs molecules; use data.split = random")
        groups[record.scaffold].append(k)
    members = list(groups.values())
    return [members[k] for k in np.random.default_rng(seed).permutation(len(members))]


def _by_scaffold(records: list[Record], sizes: list[int], seed: int) -> list[list[int]]:
    """Whole scaffolds go to the held-out parts while they fit; the rest are for training."""
    parts: list[list[int]] = [[], [], []]
    for members in _scaffolds(records, seed):
        parts[next((p for p in (2, 1) if len(parts[p]) + len(members) <= sizes[p]), 0)] += members
    if sizes[2] and not parts[2]:
        raise InputError(
            f"no scaffold is small enough for a test set of {sizes[2]}; raise data.test, or split at random"
        )
    return [sorted(part) for part in parts]


def _scaffold_fold(records: list[Record], fold: int, seed: int) -> list[int]:
    """From the commonest down, each scaffold goes to the fold that is smallest so far."""
    groups, folds = _scaffolds(records, seed), [list[int]() for _ in range(FOLDS)]
    require(len(groups) >= FOLDS, "the number of scaffolds", len(groups), f"at least {FOLDS} for {FOLDS} folds")
    for members in sorted(groups, key=len, reverse=True):
        min(folds, key=len).extend(members)
    return sorted(folds[fold - 1])


def _fold(
    path: Path, records: list[Record], strata: Sequence[Any], groups: list[list[int]], fold: int, seed: int
) -> list[int]:
    """The data set's own fold, from 10fold_idx/test_idx-K.txt, or else a seeded, stratified one of whole `groups`."""
    path = locate(path)
    folder = path.parent / "10fold_idx"
    files = files_in(folder if path.suffix.lower() == ".txt" and folder.is_dir() else path)
    for file in files:
        if file.key.name == f"test_idx-{fold}.txt":
            test = read_table(file, whole=True, width=1).ravel()
            if any(record.id != k for k, record in enumerate(records) if isinstance(record.id, int)):
                raise InputError(f"{file} lists graphs by position, and some have been left out; label them all")
            if not len(test) or not 0 <= test.min() <= test.max() < len(strata):
                raise InputError(f"{file} must list graphs from 0 to {len(strata) - 1}; is it this data set's fold?")
            return sorted(set(test.tolist()))
    require(len(groups) >= 2 * FOLDS, "the number of items", len(groups), f"at least {2 * FOLDS} for {FOLDS} folds")
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    ranked = shuffled[np.argsort([strata[groups[g][0]] for g in shuffled], kind="stable")]
    return sorted(k for g in ranked[fold - 1 :: FOLDS] for k in groups[g])
