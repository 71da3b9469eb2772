"""verify, evaluate and bench: the commands that measure."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from graphkiln.runtime.backends import open_backend
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.parity import NotRun, ParityReport, check_parity
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_fields, print_json, print_table, progress, say
from graphkiln.tools.doubts import warn_of_doubts
from graphkiln.tools.plain import counted, to_json
from graphkiln.tools.plots import check_picture, plot_scores


def show_parity(report: ParityReport | NotRun) -> None:
    if isinstance(report, NotRun):
        return say(f"parity not run: {report.backend}, {report.precision}: {report.reason}")
    size = f"{report.cases} cases, {counted(report.buckets, 'bucket')}"
    say(f"parity {report.status}: {report.backend}, {report.precision}, {size}")
    say(f"  largest error {report.max_error:.2g} of the spread; required: {report.criterion}")
    for name, pair in report.task_errors.items():
        say(f"  {name}: {pair.bundle:.5g}; the original's: {pair.original:.5g}")
    for failure in report.failures:
        say(f"  {failure}")


def verify(
    bundle: flags.BundlePath,
    backend: flags.Backend = "auto",
    data: flags.Data = None,
    precision: flags.Precision = None,
    budget: Annotated[float | None, Option(help="For a lower precision: replaces the bundle's own budget.")] = None,
    engine_dir: flags.EngineDir = None,
    threads: flags.Threads = None,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    json: flags.Json = False,
) -> None:
    """Check that a bundle answers as the PyTorch original does: on its golden cases, or (with PyTorch) on --data."""
    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    with closing(open_backend(open_bundle(bundle), backend, precision, threads, engine_dir)) as opened:
        if data is None:
            options.allow("the golden cases")
            result = check_parity(opened, opened.bundle.cases(), budget=budget)
        else:
            from graphkiln.export.exporter import verify_on_data

            warn_of_doubts(bundle, data, options)
            with progress() as report:
                result = verify_on_data(opened, data, options, budget, report)
    (print_json if json else show_parity)(result)
    raise typer.Exit(0 if result.passed else 1)


def evaluate(
    path: flags.StoredPath,
    data: flags.Data = None,
    settings: flags.Settings = None,
    beside: Annotated[
        list[Path] | None, Option(metavar="CKPT", help="Score this model too, on the same items.")
    ] = None,
    plot: flags.Plot = None,
    force: flags.Force = False,
    backend: flags.Backend = "auto",
    precision: flags.Precision = None,
    engine_dir: flags.EngineDir = None,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    json: flags.Json = False,
) -> None:
    """The task's own metrics, beside its baselines.

    Graphs: on the data that the model was trained on, only the held-out items count; --set split=all changes that.
    Decoders: --set snr_db=0,2,4 --set burst=0,5 --set words=2000. MAP: --set sets=d3 --set instances=10000.
    """
    from graphkiln.train.evaluation import evaluate as run

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    check_picture(plot, force=force)
    warn_of_doubts(path, data, options)
    result = run(
        path,
        data,
        flags.parse_settings(settings),
        options,
        backend=backend,
        precision=precision,
        engine_dir=engine_dir,
        beside=beside or (),
    )
    plot_scores(result.scores, plot)
    if json:
        return print_json(result)
    print_table([s.condition | {"method": s.method, "items": s.items} | s.metrics for s in result.scores])


def bench(
    bundle: flags.BundlePath,
    data: flags.Data = None,
    backend: flags.Backend = "auto",
    precision: flags.Precision = None,
    engine_dir: flags.EngineDir = None,
    threads: flags.Threads = None,
    items: Annotated[int, Option(min=1, help="The size of the seeded random sample.")] = 200,
    repeats: Annotated[int, Option(min=1, help="Passes over the sample.")] = 3,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    json: flags.Json = False,
) -> None:
    """Latency and throughput beside eager PyTorch, one item a call, encoding included."""
    from graphkiln.tools.benchmark import benchmark

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    warn_of_doubts(bundle, data, options)
    with (
        closing(open_backend(open_bundle(bundle), backend, precision, threads, engine_dir)) as opened,
        progress() as report,
    ):
        result = benchmark([opened], data, options, items=items, repeats=repeats, report=report)
    if json:
        return print_json(result)
    print_table(to_json(result.results))
    print_fields(
        [
            ("sample", f"{result.items} items, {repeats} times, {result.threads} threads"),
            ("machine", result.machine),
        ]
    )
