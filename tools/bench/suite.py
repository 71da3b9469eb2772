"""`make bench`: the table and the chart of docs/speed.md. What it trains and builds is kept for the next run."""

import argparse
import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphkiln.export.building import build
from graphkiln.export.cases import sample
from graphkiln.export.exporter import export
from graphkiln.runtime.backends import ALL, open_each
from graphkiln.runtime.backends.cpu import has_bf16
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.model import load
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.text.records import ReadOptions
from graphkiln.tools.bench.contenders import PEERS
from graphkiln.tools.bench.page import write_page
from graphkiln.tools.bench.run import benchmark
from graphkiln.tools.console import complain, progress
from graphkiln.tools.plain import to_json
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.loop.training import train

_THREADS = 2
_LOWER = "bf16" if has_bf16() else "int8"


@dataclass(frozen=True)
class Work:
    data: str
    recipe: str = ""  # Without one, the shipped decoder.
    settings: dict[str, Any] = field(default_factory=dict)
    items: int = 100
    batch_unit: str = ""  # What its items are called, if the headline is to show their rate in batches too.


# The paper's networks, 3 blocks of 400. Brief training is enough to give a lower precision real weights.
_BRIEF = {"epochs": 1, "limit": 200, "schedule": "linear", "learning_rate": 1e-4}
_LONGER = _BRIEF | {"limit": 1500, "bf16": has_bf16()}
WORK = {
    "MUTAG": Work("graphs/benchmark/MUTAG.zip", "paper-classification", _BRIEF | {"epochs": 6}),
    "NCI1": Work("graphs/benchmark/NCI1.zip", "paper-classification", _LONGER, 60),
    "IMDB-B": Work("graphs/benchmark/IMDBBINARY.zip", "paper-classification", _LONGER | {"epochs": 4}),
    "QM9": Work("graphs/qm9/qm9_12k.zip", "paper-qm9", _BRIEF | {"limit": 600, "batch_size": 8}),
    "decoder": Work("ldpc/96.3.963.alist", items=512, batch_unit="words"),
}


def prepare(work: Work, data: Path, folder: Path, *, inductor: bool) -> dict[str, str]:
    """A default export and build; and a second bundle in the lower precision, if that passes on the timed items.

    Returns the reason for each precision that export refused.
    """
    checkpoint = folder / "checkpoint" if work.recipe else Path("artifacts/ldpc")
    with progress() as report:
        if not checkpoint.exists():
            train(work.recipe, data, out=checkpoint, settings=work.settings, resume=True, report=report)
        if not (folder / "fp32.kiln").exists():
            started = time.perf_counter()
            export(checkpoint, data, out=folder / "fp32.kiln", report=report)
            complain("exported", f"{folder.name} in {time.perf_counter() - started:.0f} s")
        if inductor and not (folder / "fp32.kiln/engines").exists():
            build(folder / "fp32.kiln", "inductor-cpu", report=report)
        if work.recipe and not (folder / f"{_LOWER}.kiln").exists():
            records = sample(read_checkpoint(checkpoint).task.examples(data, ReadOptions(), work.items), work.items)
            items, out = [record.item for record in records], folder / f"{_LOWER}.kiln"
            try:
                export(checkpoint, items, out=out, precision=_LOWER, buckets=1, batch=1, report=report)
            except CheckFailed as error:
                complain("warning", str(error))
                return {_LOWER: str(error)}
    return {}


def measure(work: Work, data: Path, folder: Path) -> dict[str, Any]:
    bundle, lower = folder / "fp32.kiln", folder / f"{_LOWER}.kiln"
    opened = list(open_each(open_bundle(bundle), ALL, None, _THREADS, None))
    opened += open_each(open_bundle(lower), "auto", None, _THREADS, None) if lower.exists() else ()
    with progress() as report, load(bundle) as model:
        result = benchmark(opened, data, ReadOptions(), items=work.items, repeats=2, peers=list(PEERS), report=report)
        return {"auto": model.backend, "batch_unit": work.batch_unit, **to_json(result)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"some of {', '.join(WORK)}; the others' last figures are kept")
    parser.add_argument("--data", type=Path, default=os.environ.get("GRAPHKILN_DATA"))
    parser.add_argument("--cache", type=Path, default=Path("build/bench"))
    parser.add_argument("--prepare", action="store_true", help="train, export and build, and time nothing")
    parser.add_argument("--no-inductor", action="store_true", help="leave out that backend's slow build")
    arguments = parser.parse_args()
    for name in arguments.work or WORK:
        if name not in WORK:
            parser.error(f"{name} is none of {', '.join(WORK)}")
        if not arguments.data or not (data := arguments.data / WORK[name].data).exists():
            parser.error(
                f"set GRAPHKILN_DATA to a folder that holds {WORK[name].data}; docs/speed.md names the sources"
            )
        refused = prepare(WORK[name], data, arguments.cache / name, inductor=not arguments.no_inductor)
        if not arguments.prepare:
            figures = measure(WORK[name], data, arguments.cache / name) | {"refused": refused}
            (arguments.cache / name / "figures.json").write_text(json.dumps(figures, indent=1))
    files = {name: file for name in WORK if (file := arguments.cache / name / "figures.json").exists()}
    if files and not arguments.prepare:
        print(write_page({name: json.loads(file.read_text()) for name, file in files.items()}, Path()))


if __name__ == "__main__":
    main()
