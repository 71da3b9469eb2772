"""`graphkiln demo`: the whole pipeline for both networks, in a scratch folder."""

import tempfile
import warnings
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from graphkiln.runtime.parity.serving import open_backend
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.store.atomic import tidying_up
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools import options as flags
from graphkiln.tools.cli.verify import show_parity
from graphkiln.tools.console import print_json, print_table, progress, say
from graphkiln.tools.formatting import to_json

_SHORT_RUNS: dict[str, dict[str, Any]] = {
    "graph-classification": {"epochs": 10},
    "decoder": {"epochs": 1, "held_out_words": 200, "warmup_steps": 10},
}
_EVALUATIONS: dict[str, dict[str, Any]] = {"decoder": {"snr_db": 4, "burst": 5, "words": 2000}}


def demo(
    data: Annotated[
        Path | None,
        Option(
            help="Your graphs for the PPGN, or a code's .alist file for the FGNN. Data that you do not give is "
            "generated."
        ),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Try the whole pipeline on two small networks.

    This trains, exports, verifies, evaluates and times both. One is a PPGN, which classifies graphs. The other is an
    FGNN, which decodes an error-correcting code. The demo works in a temporary folder, and keeps nothing.
    """
    from graphkiln.train.tasks.graphs.generated import regular_graphs, write_graph_text

    code, graphs = (data, None) if data and data.suffix.lower() == ".alist" else (None, data)
    results = {}
    with tidying_up(), tempfile.TemporaryDirectory() as scratch:
        write_graph_text(generated := Path(scratch, "triangles.txt"), regular_graphs(600))
        triangles = "regular graphs: which have a triangle? To message passing they all look the same"
        runs = {
            "ppgn": ("graph-classification", graphs or generated, graphs or triangles),
            "fgnn": ("decoder", code, f"{code or 'a seeded (3, 6) code of 96 bits'}, with bursts of noise"),
        }
        for network, (recipe, path, about) in runs.items():
            if not json:
                say(f"{network.upper()} on {about}")
            results[network] = _run(recipe, path, Path(scratch, network))
            if not json:
                _show(results[network])
    if json:
        print_json(results)


def _run(recipe: str, data: Path | None, folder: Path) -> dict[str, Any]:
    from graphkiln.export.exporter import export
    from graphkiln.tools.bench.run import benchmark
    from graphkiln.train.evaluation import evaluate
    from graphkiln.train.loop.training import train

    checkpoint, bundle = folder / "checkpoint", folder / "bundle"
    with progress() as report, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no code was given")
        train(recipe, data, out=checkpoint, settings=_SHORT_RUNS[recipe] | {"threads": 1}, report=report)
        parity = export(checkpoint, data, out=bundle, buckets=4, report=report)
        quality = evaluate(bundle, data, _EVALUATIONS.get(recipe, {}), ReadOptions())
        with closing(open_backend(open_bundle(bundle), "auto", None, None)) as backend:
            speed = benchmark([backend], data, ReadOptions(), items=100, repeats=1, quick=True, report=report)
    return {"quality": quality, "parity": parity, "speed": speed}


def _show(result: dict[str, Any]) -> None:
    say("\nquality")
    rows = [s.condition | {"method": s.method, "items": s.items} | s.metrics for s in result["quality"].scores]
    print_table([{key: value for key, value in row.items() if not key.endswith(("_low", "_high"))} for row in rows])
    say()
    for each in result["parity"]:
        show_parity(each)
    say("\nspeed, one item a call")
    print_table(
        [{key: row[key] for key in ("name", "p50_ms", "p99_ms", "speedup")} for row in to_json(result["speed"].results)]
    )
    say()
