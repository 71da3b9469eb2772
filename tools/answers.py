"""Writes answers as they come, so that memory does not grow with their number."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from graphkiln.runtime.codec import Codec
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.records import Record

Answers: TypeAlias = Iterator[tuple[Record, np.ndarray]]
Writer: TypeAlias = Callable[[IO[bytes], Codec, Answers], int]

# What a spreadsheet would run as a formula. A signed number is harmless, and stays as it is.
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d*)?\Z)\s*[=+\-@]|[\t\r]")


def writer_for(out: Path | None, codec: Codec) -> Writer:
    writers = {".csv": write_csv, ".jsonl": write_jsonl, ".npy": write_npy}
    writers |= {codec.suffix: write_own} if codec.suffix else {}
    suffix = out.suffix.lower() if out else ""
    if suffix not in writers and suffix in (".bvh", ".json", ".npz", ".tsv", ".xlsx", ".parquet", ".gz"):
        raise InputError(f"{out}: answers cannot be written as {suffix}; use {', '.join(writers)}")
    return writers.get(suffix, write_csv)


def write_own(stream: IO[bytes], codec: Codec, answers: Answers) -> int:
    codec.write(stream, *next(answers))
    if next(answers, None):
        raise InputError(f"a {codec.suffix} file holds one answer, and the input has more; give one item")
    return 1


def write_jsonl(stream: IO[bytes], codec: Codec, answers: Answers) -> int:
    count = 0
    for record, outputs in answers:
        stream.write(json.dumps({"id": record.id} | codec.answer(outputs)).encode() + b"\n")
        count += 1
    return count


def write_csv(stream: IO[bytes], codec: Codec, answers: Answers) -> int:
    text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
    writer, count = csv.writer(text, lineterminator="\n"), 0
    try:
        for record, outputs in answers:
            row = dict(_columns({"id": record.id} | codec.answer(outputs), spread=not codec.output.varies))
            if not count:
                writer.writerow(map(_cell, row))
            writer.writerow(map(_cell, row.values()))
            count += 1
    finally:
        text.detach()
    return count


def write_npy(stream: IO[bytes], codec: Codec, answers: Answers) -> int:
    """The header has room for any number of rows, and is written again when that is known."""
    count, header = 0, {}
    for record, outputs in answers:
        row = np.ascontiguousarray(codec.answer_array(outputs))
        if not count:
            header = np.lib.format.header_data_from_array_1_0(row[None])
            np.lib.format.write_array_header_1_0(stream, header)
        if row.shape != header["shape"][1:]:
            raise InputError(f"{record.place}: the answers differ in size, so they form no array; use CSV or .jsonl")
        stream.write(row.tobytes())
        count += 1
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, header | {"shape": (count, *header["shape"][1:])})
    return count


def _columns(answer: dict[str, Any], *, spread: bool) -> Iterator[tuple[str, Any]]:
    """A column for each entry of a list; or, where lists differ in length, the whole list in one cell."""
    for name, value in answer.items():
        if isinstance(value, dict | list) and spread:
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _columns({f"{name}_{key}": entry for key, entry in parts}, spread=True)
        else:
            yield name, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
