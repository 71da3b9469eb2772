"""Writes answers as they come, so that memory does not grow with their number."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.text.records import Record
from graphkiln.tools.plain import plain, to_json

Answers: TypeAlias = Iterator[tuple[Record, np.ndarray | str]]  # Or, for an item that was skipped, the reason.
Writer: TypeAlias = Callable[[IO[bytes], Codec, Answers], None]

# What a spreadsheet would run as a formula. A signed number is harmless, and stays as it is.
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d*)?\Z)\s*[=+\-@]|[\t\r]")
# What would end a row, command a terminal, or cannot be UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def writer_for(out: Path | None, codec: Codec, *, skipping: bool) -> Writer:
    as_csv = partial(write_csv, error_column=skipping)
    writers: dict[str, Writer] = {".csv": as_csv, ".jsonl": write_jsonl, ".npy": write_npy}
    writers |= {codec.suffix: write_own} if codec.suffix else {}
    suffix = out.suffix.lower() if out else ""
    if suffix not in writers and suffix in (".bvh", ".json", ".npz", ".tsv", ".xlsx", ".parquet", ".gz", ".xz", ".bz2"):
        raise InputError(f"{out}: answers cannot be written as {suffix}; use {', '.join(writers)}")
    return writers.get(suffix, as_csv)


def write_own(stream: IO[bytes], codec: Codec, answers: Answers) -> None:
    record, outputs = next(answers)
    if next(answers, None) or isinstance(outputs, str):
        raise InputError(f"a {codec.suffix} file holds one answer, and the input has more; give one item")
    codec.write(stream, record, outputs)


def write_jsonl(stream: IO[bytes], codec: Codec, answers: Answers) -> None:
    for record, outputs in answers:
        stream.write(json.dumps(_row(codec, record, outputs)).encode() + b"\n")


def write_csv(stream: IO[bytes], codec: Codec, answers: Answers, *, error_column: bool) -> None:
    def cells(record: Record, outputs: np.ndarray | str) -> dict[str, Any]:
        return dict(_columns(_row(codec, record, outputs), spread=not codec.output.varies))

    first, answers = _first_answer(answers)
    names = list(cells(Record(None), first))
    error = "error"
    while error in names:  # A regression's target may have that name.
        error += "_"
    text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
    try:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(_cell, names + [error] * error_column))
        for record, outputs in answers:
            skipped = isinstance(outputs, str)
            row = [record.id, *[""] * (len(names) - 1), outputs] if skipped else [*cells(record, outputs).values()]
            writer.writerow(map(_cell, row + [""] * (error_column and not skipped)))
    finally:
        text.detach()


def write_npy(stream: IO[bytes], codec: Codec, answers: Answers) -> None:
    """The header has room for any number of rows, and is written again when that is known."""
    first, answers = _first_answer(answers)
    like, count = np.ascontiguousarray(codec.answer_array(first)), 0
    blank = np.full_like(like, np.nan if like.dtype.kind == "f" else np.iinfo(like.dtype).max)
    header = np.lib.format.header_data_from_array_1_0(like[None])
    np.lib.format.write_array_header_1_0(stream, header)
    for record, outputs in answers:
        row = blank if isinstance(outputs, str) else codec.answer_array(outputs)
        if row.shape != like.shape:
            raise InputError(f"{record.place}: the answers differ in size, so they form no array; use CSV or .jsonl")
        stream.write(row.tobytes())
        count += 1
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, header | {"shape": (count, *like.shape)})


def _row(codec: Codec, record: Record, outputs: np.ndarray | str) -> dict[str, Any]:
    return {"id": to_json(record.id)} | ({"error": outputs} if isinstance(outputs, str) else codec.answer(outputs))


def _first_answer(answers: Answers) -> tuple[np.ndarray, Answers]:
    """The first outputs, which give the columns; and all the answers again."""
    passed = []
    for record, outputs in answers:
        passed.append((record, outputs))
        if not isinstance(outputs, str):
            return outputs, chain(passed, answers)
    raise InputError("there is no answer to write")


def _columns(answer: dict[str, Any], *, spread: bool) -> Iterator[tuple[str, Any]]:
    """A column for each entry of a list; or, where lists differ in length, the whole list in one cell."""
    for name, value in answer.items():
        if isinstance(value, dict | list) and spread:
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _columns({f"{name}_{key}": entry for key, entry in parts}, spread=True)
        else:
            yield name, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return "'" * bool(_FORMULA.match(value)) + _CONTROL.sub(lambda found: plain(found[0]), value)
