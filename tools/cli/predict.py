"""`graphkiln predict`: answers for a file of items."""

import dataclasses
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from graphkiln.runtime.errors import GraphkilnError, InputError
from graphkiln.runtime.model import Model, attempts, stream
from graphkiln.runtime.parity.serving import open_backend, open_to_serve
from graphkiln.runtime.readers.text.records import Record, allow_flags
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec, Presented, SumProductCodec
from graphkiln.runtime.tasks.motion.codec import MotionCodec
from graphkiln.runtime.tasks.watch import SAMPLE
from graphkiln.tools import options as flags
from graphkiln.tools.answers import Answers, writer_for
from graphkiln.tools.console import complain, print_json
from graphkiln.tools.plots import check_picture, plot_motion
from graphkiln.tools.unfamiliar_data import warn_if_unfamiliar


class OnError(StrEnum):
    STOP = "stop"
    SKIP = "skip"


def predict(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A bundle folder from `export`, or a file from `pack`.")],
    file: Annotated[
        Path,
        Argument(
            metavar="INPUT",
            help="The items to answer: graphs, molecules, factor graphs, a decoder's received words, motion clips or "
            "tensors.",
        ),
    ],
    out: Annotated[
        Path | None, Option(help="The file to write: .csv, .jsonl, .npy, .npz or .bvh. By default CSV goes to stdout.")
    ] = None,
    on_error: Annotated[
        OnError,
        Option(
            case_sensitive=False,
            help="What to do with a bad item. With skip, its row holds the error, and the other items are answered.",
        ),
    ] = OnError.STOP,
    keep_columns: Annotated[
        bool, Option("--keep-columns", help="Write the input's columns, or its SDF properties, before the answers.")
    ] = False,
    backend: flags.Backend = "auto",
    precision: flags.Precision = None,
    engine_dir: flags.EngineDir = None,
    threads: flags.Threads = None,
    snr_db: Annotated[
        float | None,
        Option(help="For a decoder, read the rows as channel values at this signal-to-noise ratio, in dB."),
    ] = None,
    llr: Annotated[
        bool,
        Option(
            "--llr", help="For a decoder, read the rows as log-likelihood ratios, log p(1)/p(0). They need no --snr-db."
        ),
    ] = False,
    soft: Annotated[
        bool,
        Option("--soft", help="For a decoder, write each bit's posterior log-likelihood ratio instead of the bit."),
    ] = False,
    info_bits: Annotated[
        bool, Option("--info-bits", help="For a decoder, write only the bits that carry the message.")
    ] = False,
    plot: Annotated[
        Path | None,
        Option(
            metavar="PICTURE",
            help="For a motion model, draw the first clip and its predicted continuation into this file.",
        ),
    ] = None,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    id_column: flags.IdColumn = "",
    evidence: Annotated[
        Path | None, Option(help="For a UAI model, the file that lists the observed variables and their states.")
    ] = None,
    force: flags.Force = False,
    json: Annotated[
        bool, Option("--json", help="Print the answers as JSON Lines. With --out, print a JSON summary instead.")
    ] = False,
) -> None:
    """Write a bundle's answer for each item in a file.

    The answers keep the order of INPUT. If an error stops the command, nothing is written.
    """
    if out:
        check_target(out, force=force, folder=False, inputs=[file, bundle, evidence])
    opened = open_to_serve(bundle)
    skipping, counts = on_error is OnError.SKIP, Counter[str]()
    codec = _presenting(opened.codec, flags.given(soft=soft, info_bits=info_bits))
    write = writer_for(out, codec, skipping=skipping, keep=keep_columns, jsonl=json)
    if plot and not isinstance(codec, MotionCodec):
        raise InputError("--plot draws motion, and this model predicts none; leave it out")
    check_picture(plot, force=force)
    with Model(open_backend(opened, backend, precision, threads, engine_dir)) as model:
        columns = {"smiles_column": smiles_column, "id_column": id_column}
        others: dict[str, Any] = {**columns, "snr_db": snr_db, "llr": llr, "evidence": evidence}
        options = flags.read_options(label_map, ignore, keep_bad=skipping, **others)
        records = opened.codec.read(file, dataclasses.replace(options, largest=opened.largest))
        first = list(islice(records, SAMPLE))
        readable = [record for record in first if not isinstance(record.item, InputError)]
        warn_if_unfamiliar(opened.codec, file, readable)
        answers = _tallied((attempts if skipping else stream)(model, chain(first, records)), counts)
        answers = _checked(answers, opened.codec, lost := Counter[bool]())
        if out is None:
            with tempfile.TemporaryFile() as spool:
                write(spool, codec, answers)
                spool.seek(0)
                shutil.copyfileobj(spool, sys.stdout.buffer)
                sys.stdout.flush()
        else:
            with publish(out, force=force, folder=False) as draft, draft.open("wb") as target:
                write(target, codec, answers)
        if plot and isinstance(codec, MotionCodec):
            plot_motion(codec, readable[0].item, model.predict([readable[0].item])[0], plot)
    if json and out:
        summary = {"items": counts.total(), "skipped": counts["skipped"], "out": str(out)}
        summary |= {"no_codewords": lost[True]} if lost else {}
        return print_json(summary | {"backend": model.backend, "precision": model.precision})
    skipped = f"; {counts['skipped']} skipped" if skipping else ""
    skipped += f"; {lost[True]} are no codewords" if lost[True] else ""
    complain("done", f"{counts['answered']} answers from {model.backend} in {model.precision}{skipped}")


def _presenting(codec: Codec, given: dict[str, Any]) -> Codec:
    if isinstance(codec, DecoderCodec):
        return Presented(codec.code, codec.stops, **given)
    allow_flags(given, f"a {codec.name} model")
    return codec


def _checked(answers: Answers, codec: Codec, lost: Counter[bool]) -> Answers:
    """Pass the answers on, and count the words that a decoder failed on. A .npy file has no column for that."""
    for record, outputs in answers:
        if isinstance(codec, SumProductCodec) and not isinstance(outputs, str):
            lost[not codec.is_codeword(outputs)] += 1
        yield record, outputs


def _tallied(found: Iterator[tuple[Record, np.ndarray | GraphkilnError]], counts: Counter[str]) -> Answers:
    for record, outputs in found:
        if isinstance(outputs, GraphkilnError):
            counts["skipped"] += 1
            complain("skipped", record.explain(outputs))
            yield record, record.explain(outputs)
        else:
            counts["answered"] += 1
            yield record, outputs
    if not counts["answered"]:
        raise InputError("every item was skipped, so nothing is written; mend the errors above")
