"""Warns of data that is valid but looks unlike the model's own, such as atoms numbered another way."""

import dataclasses
from itertools import islice
from pathlib import Path

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.manifest import kind_of
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.text.records import ReadOptions, Record
from graphkiln.tools.console import complain

SAMPLE = 512


def warn_if_unfamiliar(codec: Codec, data: Path, records: list[Record]) -> None:
    for warning in codec.data_warnings([record.item for record in records if not isinstance(record.item, InputError)]):
        complain("warning", f"{data}: {warning}")


def check_data_sample(stored: Path, data: Path | None, options: ReadOptions) -> None:
    """For the `--data` of a checkpoint or a bundle. Whether a bad item is an error is for the task to say."""
    from graphkiln.train.checkpoint import read_checkpoint

    if data is None:
        return
    codec = open_bundle(stored).codec if kind_of(stored) == "bundle" else read_checkpoint(stored).task.codec
    # A decoder's `--data` is its code, and holds no words.
    if type(codec).data_warnings is not Codec.data_warnings and not isinstance(codec, DecoderCodec):
        records = codec.read(data, dataclasses.replace(options, keep_bad=True))
        warn_if_unfamiliar(codec, data, list(islice(records, SAMPLE)))
