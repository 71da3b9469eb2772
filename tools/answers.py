"""Writes answers as they come, so that memory does not grow with their number."""

import csv
import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from graphkiln.runtime.errors import ENCODING_HINT, UNDECODED, GraphkilnWarning, InputError
from graphkiln.runtime.readers.text.records import Record, field_name
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.graphs.properties import PropertyCodec
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.runtime.tasks.motion.codec import MotionCodec
from graphkiln.tools.formatting import shown, to_json

Answers: TypeAlias = Iterator[tuple[Record, np.ndarray | str]]  # A skipped item has the reason in place of outputs.
Writer: TypeAlias = Callable[[IO[bytes], Codec, Answers], None]

# Text that a spreadsheet would run as a formula. A signed number is harmless, and stays as it is.
_FORMULA = re.compile(r"(?! *[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)? *\Z)\s*[=+\-@]|[\t\r]")
# Characters that would end a row or control a terminal, or that UTF-8 cannot encode.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def writer_for(out: Path | None, codec: Codec, *, skipping: bool, keep: bool = False, jsonl: bool = False) -> Writer:
    """`keep` puts the input's columns before the answers. `jsonl` chooses that format for stdout."""
    as_csv = partial(write_csv, error_column=skipping, keep=keep)
    writers: dict[str, Writer] = {".csv": as_csv, ".jsonl": partial(write_jsonl, keep=keep), ".npy": write_npy}
    writers |= {".bvh": write_bvh} if isinstance(codec, MotionCodec) else {}
    if isinstance(codec, TensorCodec):
        writers = {name: own for name, own in writers.items() if name != ".npy"} | {".npz": write_npz}
    suffix = out.suffix.lower() if out else ".jsonl" if jsonl else ""
    if keep and suffix in writers and suffix not in (".csv", ".jsonl"):
        raise InputError(f"{out}: a {suffix} file has no room for --keep-columns; use .csv or .jsonl")
    formats = ".bvh", ".json", ".npy", ".npz", ".tsv", ".xlsx", ".parquet", ".gz", ".xz", ".bz2"
    if suffix not in writers and suffix in formats:
        raise InputError(f"{out}: answers cannot be written as {suffix}; use {', '.join(writers)}")
    return writers.get(suffix, as_csv)


def write_bvh(stream: IO[bytes], codec: Any, answers: Answers) -> None:
    record, outputs = next(answers)
    if next(answers, None) or isinstance(outputs, str):
        raise InputError("a .bvh file holds one answer, and the input has more; give one item")
    if (bvh := record.fields.get("bvh")) is None:
        raise InputError(f"{record.place} is no BVH file, so none can be written from it; use .npy or .jsonl")
    bvh.write_continued(stream, outputs[..., :3], bvh.stride(codec.frame_seconds))


def write_jsonl(stream: IO[bytes], codec: Codec, answers: Answers, *, keep: bool) -> None:
    for record, outputs in answers:
        row = _row(codec, record, outputs)
        row |= {_unused("input", row): _given(record)} if keep else {}
        stream.write(json.dumps(row).encode() + b"\n")


def write_csv(stream: IO[bytes], codec: Codec, answers: Answers, *, error_column: bool, keep: bool) -> None:
    def cells(record: Record, outputs: np.ndarray | str) -> dict[str, Any]:
        return dict(_columns(_row(codec, record, outputs), spread=not codec.output.varies))

    def rows() -> Iterator[tuple[Record, list[Any]]]:
        for record, outputs in answers:
            if isinstance(outputs, str):
                yield record, [record.id, *[""] * (len(names) - 2), outputs]
            else:
                yield record, [*cells(record, outputs).values(), *[""] * error_column]

    record, first, answers = _first_answer(answers)
    names = list(cells(Record(record.item), first))
    names += [_unused("error", names)] * error_column  # A regression's target may have that name.
    text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
    try:
        table = _beside_the_input(names, rows()) if keep else chain([names], (row for _, row in rows()))
        csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in table)
    finally:
        text.detach()


def _beside_the_input(names: list[str], rows: Iterator[tuple[Record, list[Any]]]) -> Iterator[list[Any]]:
    """Yield the header and the rows. The rows wait in a file, since an SDF's last record may add a column."""
    given: dict[str, None] = {}
    with tempfile.TemporaryFile("w+") as spool:
        for record, row in rows:
            given |= dict.fromkeys(own := _given(record))
            spool.write(json.dumps([own, row]) + "\n")
        header = list(given)
        first = 1 if field_name(given, "id") else 0
        for name in names[first:]:  # The input's columns keep their names.
            header.append(_unused(f"predicted_{name}" if field_name(header, name) else name, header))
        yield header
        spool.seek(0)
        for own, row in map(json.loads, spool):
            kept = (own.get(name) for name in given)
            yield [json.dumps(x, ensure_ascii=False) if isinstance(x, list | dict) else x for x in kept] + row[first:]


def _given(record: Record) -> dict[str, Any]:
    found: dict[str, Any] = to_json(record.fields if record.row is None else record.row)
    if column := next((name for name, cell in found.items() if UNDECODED in f"{name}{cell}"), None):
        warnings.warn(f"in the column {column!r}, {ENCODING_HINT}", GraphkilnWarning, stacklevel=2)
    return found


def _unused(name: str, taken: Iterable[str]) -> str:
    return _unused(f"{name}_", taken) if field_name(taken, name) else name


def write_npy(stream: IO[bytes], codec: Codec, answers: Answers) -> None:
    """The header has room for any number of rows, and is written again when that is known."""
    _, first, answers = _first_answer(answers)
    like, count = np.ascontiguousarray(codec.results(first)), 0
    blank = np.full_like(like, np.nan if like.dtype.kind == "f" else np.iinfo(like.dtype).max)
    header = np.lib.format.header_data_from_array_1_0(like[None])
    np.lib.format.write_array_header_1_0(stream, header)
    for record, outputs in answers:
        row = blank if isinstance(outputs, str) else codec.results(outputs)
        if row.shape != like.shape:
            raise InputError(f"{record.place}: the answers differ in size, so they form no array; use CSV or .jsonl")
        stream.write(row.tobytes())
        count += 1
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, header | {"shape": (count, *like.shape)})


def write_npz(stream: IO[bytes], codec: Any, answers: Answers) -> None:
    """The array "ID/NAME" is the output NAME of the item ID. A skipped item has "ID/error"."""
    seen = set[str]()
    with zipfile.ZipFile(stream, "w") as file:
        for record, outputs in answers:
            if not re.fullmatch(r"\w[\w. -]*", name := str(record.id)) or name in seen:
                raise InputError(f"{record.place}: the id {name!r:.60} is no unique, plain name for a .npz; use .jsonl")
            seen.add(name)
            arrays = (
                {"error": np.array(outputs)} if isinstance(outputs, str) else codec.named_outputs(record.item, outputs)
            )
            for key, array in arrays.items():
                with file.open(f"{name}/{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def answer_of(codec: Codec, record: Record, outputs: np.ndarray) -> dict[str, Any]:
    if isinstance(codec, TensorCodec):
        return {name: x.tolist() for name, x in codec.named_outputs(record.item, outputs).items()}
    return codec.answer(outputs) | (codec.remarks(record) if isinstance(codec, PropertyCodec) else {})


def _row(codec: Codec, record: Record, outputs: np.ndarray | str) -> dict[str, Any]:
    found = {"error": outputs} if isinstance(outputs, str) else answer_of(codec, record, outputs)
    return {"id": to_json(record.id)} | found


def _first_answer(answers: Answers) -> tuple[Record, np.ndarray, Answers]:
    """Peek at the first answered record and its outputs, which set the columns. All answers are returned too."""
    passed = []
    for record, outputs in answers:
        passed.append((record, outputs))
        if not isinstance(outputs, str):
            return record, outputs, chain(passed, answers)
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
    return "'" * bool(_FORMULA.match(value)) + _CONTROL.sub(lambda found: shown(found[0]), value)
