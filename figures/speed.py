"""`make bench`: makes the tables and the chart of docs/speed.md.

The folder in GRAPHKILN_DATA, or --data, must hold these files:

- graphs/benchmark/MUTAG.zip, NCI1.zip and IMDBBINARY.zip: each is data/NAME/ of the GitHub repository
  muhanzhang/pytorch_DGCNN, zipped.
- graphs/qm9/qm9_12k.zip: 12,000 molecules of QM9's gdb9.sdf, with their rows of gdb9.sdf.csv.
- ldpc/96.3.963.alist: from David MacKay's Encyclopedia of Sparse Graph Codes.
- motion/cmu_mocap: the motion checkpoint's data, which artifacts/README.md describes.

Each row is exported with the default settings. NCI1 and IMDB-B stop at the sample's largest graph, and have no buckets
for batches. The sample is timed twice, on two threads. A lower precision is timed on the first backend that passes
parity in it. Each row's checkpoint, bundle and figures are kept in --cache.
"""

import argparse
import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from figures.speed_page import write_page
from graphkiln.export.cases.choice import sample
from graphkiln.export.engines.building import build
from graphkiln.export.exporter import export
from graphkiln.runtime.backends import ALL, BACKENDS, NotRun, open_each
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import has_bf16
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.model import load
from graphkiln.runtime.parity.verification import golden_check
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.store.bundle import CHECKPOINT, Bundle, open_bundle
from graphkiln.runtime.store.manifest import WEIGHTS, sha256
from graphkiln.tools.bench import footprint
from graphkiln.tools.bench.contenders import PEERS
from graphkiln.tools.bench.pytorch import export_plainly
from graphkiln.tools.bench.run import benchmark
from graphkiln.tools.console import complain, progress
from graphkiln.tools.formatting import to_json
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.loop.training import train

_THREADS = 2
_LOWER = ("bf16", "int8") if has_bf16() else ("int8",)
_BUNDLE, _FIGURES = "model.kiln", "figures.json"


@dataclass(frozen=True)
class Work:
    data: str  # Empty if the task draws its own items.
    source: str  # A recipe, or a shipped checkpoint.
    settings: dict[str, Any] | None = None  # Changes to the recipe's settings.
    items: int = 100
    lower: tuple[str, ...] = _LOWER
    peers: tuple[str, ...] = tuple(PEERS)
    batch_unit: str = ""  # What its items are called, if their rate in batches is to be timed too.
    max_nodes: int | None = None  # Set if a few graphs above the sample's largest would dominate the export.
    scaled: bool = False  # Whether to run ten times the items as well.


# The paper's networks, 3 blocks of 400, trained until they beat a trivial answer.
_BRIEF = {"epochs": 1, "limit": 1500, "schedule": "linear", "learning_rate": 1e-4, "bf16": has_bf16()}
WORK = {
    "MUTAG": Work("graphs/benchmark/MUTAG.zip", "paper-classification", _BRIEF | {"epochs": 30}),
    "NCI1": Work("graphs/benchmark/NCI1.zip", "paper-classification", _BRIEF, 60, max_nodes=60),
    "IMDB-B": Work("graphs/benchmark/IMDBBINARY.zip", "paper-classification", _BRIEF | {"epochs": 4}, max_nodes=72),
    "QM9": Work(
        "graphs/qm9/qm9_12k.zip", "paper-qm9", _BRIEF | {"limit": 600, "batch_size": 8, "bf16": False}, scaled=True
    ),
    # A plain export of the decoder would compute all 50 rounds for every word.
    "decoder": Work("ldpc/96.3.963.alist", "artifacts/ldpc", None, 512, (), ("compile",), batch_unit="words"),
    "MAP": Work("", "artifacts/map-paper", lower=(), peers=("onnx", "openvino")),
    "motion": Work("motion/cmu_mocap", "artifacts/motion", lower=()),
}


def prepare(work: Work, data: Path | None, folder: Path, *, inductor: bool) -> None:
    """Train and export a row, in fp32 and each lower precision that passes. Write the peers' ONNX files too."""
    checkpoint, bundle = Path(work.source) if work.settings is None else folder / "checkpoint", folder / _BUNDLE
    folder.mkdir(parents=True, exist_ok=True)
    with progress() as report:
        if not checkpoint.exists():
            train(work.source, data, out=checkpoint, settings=work.settings, resume=True, report=report)
        if not bundle.exists() or sha256(bundle / CHECKPOINT / WEIGHTS) != sha256(checkpoint / WEIGHTS):
            shutil.rmtree(folder / "plain", ignore_errors=True)
            (folder / _FIGURES).unlink(missing_ok=True)
            precisions, started = ["fp32", *work.lower], time.perf_counter()
            shapes: dict[str, Any] = {"max_nodes": work.max_nodes, "batch": 1} if work.max_nodes else {}
            while True:
                try:
                    export(checkpoint, data, out=bundle, precision=precisions, force=True, report=report, **shapes)
                    break
                except CheckFailed as error:
                    if not (refused := [p for p in precisions[1:] if f"parity failed in {p} " in str(error)]):
                        raise
                    complain("warning", str(error))
                    precisions.remove(refused[0])
            complain("exported", f"{folder.name} in {', '.join(precisions)} in {time.perf_counter() - started:.0f} s")
        if inductor and not (bundle / "engines").exists():
            build(bundle, "inductor-cpu", report=report)
        if {"onnx", "openvino"} & set(work.peers):
            export_plainly(read_checkpoint(bundle), folder / "plain", batches=bool(work.batch_unit))


def measure(work: Work, data: Path | None, folder: Path) -> dict[str, Any]:
    bundle = open_bundle(folder / _BUNDLE)
    opened = list(open_each(bundle, ALL, "fp32", _THREADS, None))
    for precision in bundle.manifest.precisions[1:]:
        opened.append(_fastest_that_passes(bundle, precision))
    timed = {each.precision for each in opened if isinstance(each, Backend)}
    settings: dict[str, Any] = {"peers": work.peers, "throughput": bool(work.batch_unit), "plain": folder / "plain"}
    with progress() as report, load(bundle.path) as model:
        result = benchmark(opened, data, ReadOptions(), items=work.items, repeats=2, report=report, **settings)
        figures = {"auto": model.backend, "batch_unit": work.batch_unit, **to_json(result)}
    names = [each.name for each in result.results if each.name in BACKENDS and each.precision == "fp32"]
    scaled = _scaled(bundle, data, names, work.items) if work.scaled else []
    return figures | {"refused": [each for each in work.lower if each not in timed], "scaled": scaled}


def _fastest_that_passes(bundle: Bundle, precision: str) -> Backend | NotRun:
    """Parity is checked again, since the bundle may have been prepared on another CPU or by older kernels."""
    for backend in open_each(bundle, ALL, precision, _THREADS, None):
        if isinstance(backend, Backend):
            if golden_check(bundle, None)(backend).passed:
                return backend
            backend.close()
    return NotRun("auto", precision, "no backend passes in it")


def _scaled(bundle: Bundle, data: Path | None, backends: list[str], items: int) -> list[dict[str, Any]]:
    """The sample in one call, and then ten times as many items, each in a fresh process."""
    records, rows = read_checkpoint(bundle.path).task.examples(data, ReadOptions(), 10 * items), []
    for count in (items, 10 * items):
        chosen = [record.item for record in sample(records, count)]
        with footprint.scratch(bundle.codec, chosen) as file:
            for name in backends:
                job = footprint.Job(name, "fp32", "cpu", _THREADS, str(bundle.path), None, file, together=True)
                rows.append({"name": name, "items": len(chosen), **to_json(footprint.measure(job))})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "work", nargs="*", help=f"the rows to time, from {', '.join(WORK)}; the others keep their last figures"
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("GRAPHKILN_DATA"), help="the folder of data files")
    parser.add_argument("--cache", type=Path, default=Path("build/bench"), help="the folder in which results are kept")
    parser.add_argument("--prepare", action="store_true", help="train, export and build, and time nothing")
    parser.add_argument("--resume", action="store_true", help="time only the rows that have no figures yet")
    parser.add_argument("--no-inductor", action="store_true", help="skip the slow build of inductor-cpu")
    arguments = parser.parse_args()
    for name in arguments.work or WORK:
        if name not in WORK:
            parser.error(f"{name} is none of {', '.join(WORK)}")
        work, folder, data = WORK[name], arguments.cache / name, None
        if work.data and not (arguments.data and (data := arguments.data / work.data).exists()):
            parser.error(f"set GRAPHKILN_DATA to a folder that holds {work.data}; --help names the sources")
        prepare(work, data, folder, inductor=not arguments.no_inductor)
        if not arguments.prepare and not (arguments.resume and (folder / _FIGURES).exists()):
            started = time.perf_counter()
            (folder / _FIGURES).write_text(json.dumps(measure(work, data, folder), indent=1))
            complain("timed", f"{name} in {time.perf_counter() - started:.0f} s")
    files = {name: file for name in WORK if (file := arguments.cache / name / _FIGURES).exists()}
    if files and not arguments.prepare:
        print(write_page({name: json.loads(file.read_text()) for name, file in files.items()}, Path()))


if __name__ == "__main__":
    main()
