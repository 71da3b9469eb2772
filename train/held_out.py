"""The items on which two bundles are compared, and which of them neither has learnt from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.text.records import ReadOptions, Record, attempt
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.tasks.graphs.codec import molecule_style
from graphkiln.train.checkpoint import read_task
from graphkiln.train.data.splits import read_splits
from graphkiln.train.evaluation import doubt_all, weights_hash
from graphkiln.train.tasks.graphs.task import GraphTask

_FEWEST = 10
_DRAWN = 2000  # The items to draw, for a task that makes its own, as a decoder does.


def read_for_both(
    bundles: Sequence[Bundle], data: Path | list[Any], options: ReadOptions, checkpoints: Sequence[Path], split: str
) -> tuple[list[list[Record]], set[object]]:
    """The items as each bundle reads them; and the keys of those that count for the errors."""
    sources = {weights_hash(path): path for path in checkpoints}
    hashes = [weights_hash(bundle.path) for bundle in bundles]
    for key in sources.keys() - hashes:
        raise InputError(f"{sources[key]} has other weights than both bundles; give one that they were exported from")
    if not isinstance(data, Path):
        if not data:
            raise InputError("data holds no items; give at least one")
        each = ([attempt(bundle.codec.accept, item) for item in data] for bundle in bundles)
        return [[Record(item, None, k, f"item {k}") for k, item in enumerate(own)] for own in each], set()
    tasks = [read_task(bundle.path) for bundle in bundles]
    readings = [tasks[0].to_compare(data, options, _DRAWN)] * 2
    if (style := molecule_style(tasks[1].codec)) != molecule_style(tasks[0].codec) and isinstance(tasks[0], GraphTask):
        same_rows = replace(tasks[0], source=replace(tasks[0].source, molecules=style))
        with suppress(InputError):  # Then it refuses the items.
            readings[1] = same_rows.to_compare(data, options, _DRAWN)
    held_out: set[object] = {record.key for record in readings[0] if record.target is not None}
    if split == "all" or not held_out or not tasks[0].data_holds_items:
        return readings, held_out
    for bundle, key, task, records in zip(bundles, hashes, tasks, readings, strict=True):
        if splits := read_splits(sources.get(key, bundle.path)):
            labelled = [record for record in records if record.target is not None]
            with located(bundle.path):
                unseen = task.unseen(labelled, splits)
            if len(unseen) == len(labelled):
                doubt_all(bundle.path, data, splits, len(unseen), gating=True)
            held_out &= {record.key for record in unseen}
    if len(held_out) < _FEWEST:
        raise InputError(
            f"{len(held_out)} of the labelled items in {data} are new to both models, and the errors need {_FEWEST}. "
            "Give other items, or train both on one split; to count all items, pass --set split=all"
        )
    return readings, held_out
