"""predict: a file of items in, a file of answers out."""

import shutil
import sys
import tempfile
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.runtime.atomic import check_target, publish
from graphkiln.runtime.backends import open_backend
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.model import Model, stream
from graphkiln.runtime.motion.codec import MotionCodec
from graphkiln.tools import doubts
from graphkiln.tools import options as flags
from graphkiln.tools.answers import write_jsonl, writer_for
from graphkiln.tools.console import complain, print_json
from graphkiln.tools.plots import check_picture, plot_motion


def predict(
    bundle: flags.BundlePath,
    file: Annotated[Path, Argument(metavar="INPUT", help="Graphs, molecules, factor graphs, words or clips.")],
    out: Annotated[
        Path | None, Option(help="CSV, or .jsonl, .npy or .bvh by suffix; by default CSV on stdout.")
    ] = None,
    backend: flags.Backend = "auto",
    precision: flags.Precision = None,
    engine_dir: flags.EngineDir = None,
    threads: flags.Threads = None,
    snr_db: Annotated[float | None, Option(help="Decoder: the rows are channel values at this SNR.")] = None,
    llr: Annotated[bool, Option("--llr", help="Decoder: the rows are log p(1)/p(0), so no SNR is needed.")] = False,
    soft: Annotated[bool, Option("--soft", help="Decoder: write posterior LLRs, not bits.")] = False,
    info_bits: Annotated[bool, Option("--info-bits", help="Decoder: write only the message's positions.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="PICTURE", help="Motion: draw the first clip and its continuation.")
    ] = None,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    id_column: flags.IdColumn = "",
    force: flags.Force = False,
    json: Annotated[bool, Option("--json", help="Print JSON Lines; with --out, a summary.")] = False,
) -> None:
    """Answer every item of INPUT, in order. After an error nothing is written."""
    if out:
        check_target(out, force=force, folder=False, inputs=[file])
    opened = open_bundle(bundle)
    codec = opened.codec.presenting(soft=soft, info_bits=info_bits)
    write = write_jsonl if json and not out else writer_for(out, codec)
    if plot and not isinstance(codec, MotionCodec):
        raise InputError("--plot draws motion, and this model predicts none; leave it out")
    check_picture(plot, force=force)
    with Model(open_backend(opened, backend, precision, threads, engine_dir)) as model:
        records = opened.codec.read(
            file,
            flags.read_options(
                label_map, ignore, smiles_column=smiles_column, id_column=id_column, snr_db=snr_db, llr=llr
            ),
        )
        first = list(islice(records, doubts.SAMPLE))
        doubts.warn(opened.codec, file, first)
        answers = stream(model, chain(first, records))
        if out is None:
            with tempfile.TemporaryFile() as spool:
                count = write(spool, codec, answers)
                spool.seek(0)
                shutil.copyfileobj(spool, sys.stdout.buffer)
                sys.stdout.flush()
        else:
            with publish(out, force=force, folder=False) as draft, draft.open("wb") as target:
                count = write(target, codec, answers)
        if plot and isinstance(codec, MotionCodec):
            plot_motion(codec, first[0].item, model.predict([first[0].item])[0], plot)
    if json and out:
        return print_json({"items": count, "out": str(out), "backend": model.backend, "precision": model.precision})
    complain("done", f"{count} answers from {model.backend} in {model.precision}")
