"""Warns of data that is valid but looks unlike the model's own, such as atoms numbered another way."""

import dataclasses
from itertools import islice
from pathlib import Path

from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.watch import SAMPLE, Watch
from graphkiln.tools.console import complain


def warn_if_unfamiliar(codec: Codec, data: Path, records: list[Record]) -> None:
    for warning in Watch(codec).warnings([record.item for record in records]):
        complain("warning", f"{data}: {warning}")


def check_data_sample(stored: Path, data: Path | None, options: ReadOptions) -> None:
    """Warn if a sample of `data` looks unfamiliar to the stored model. Bad items are left for the task to report."""
    from graphkiln.train.checkpoint import read_task

    if data and (task := read_task(stored)).data_holds_items and Watch(task.codec).open:
        records = task.codec.read(data, dataclasses.replace(options, keep_bad=True))
        warn_if_unfamiliar(task.codec, data, list(islice(records, SAMPLE)))
