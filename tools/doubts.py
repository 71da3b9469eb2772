"""Warns of data that is valid but looks unlike the model's own, such as atoms numbered another way."""

from itertools import islice
from pathlib import Path

from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.codec import Codec
from graphkiln.runtime.manifest import kind_of
from graphkiln.runtime.records import ReadOptions, Record
from graphkiln.tools.console import complain

SAMPLE = 512


def warn(codec: Codec, data: Path, records: list[Record]) -> None:
    for doubt in codec.doubts([record.item for record in records]):
        complain("warning", f"{data}: {doubt}")


def warn_of_doubts(stored: Path, data: Path | None, options: ReadOptions) -> None:
    """For the `--data` of a checkpoint or a bundle."""
    from graphkiln.train.checkpoint import read_checkpoint

    if data is None:
        return
    codec = open_bundle(stored).codec if kind_of(stored) == "bundle" else read_checkpoint(stored).task.codec
    if type(codec).doubts is not Codec.doubts:
        warn(codec, data, list(islice(codec.read(data, options), SAMPLE)))
