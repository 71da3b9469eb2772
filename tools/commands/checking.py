"""verify, evaluate and bench: the commands that measure."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from graphkiln.runtime.backends import ALL, NotRun, open_each
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.parity import ParityReport
from graphkiln.runtime.verification import Verification, backends_to_verify, golden_check, verify_each
from graphkiln.tools import options as flags
from graphkiln.tools.console import complain, print_fields, print_json, print_table, progress, say
from graphkiln.tools.doubts import warn_of_doubts
from graphkiln.tools.gate import reports as gate
from graphkiln.tools.gate.references import check_against
from graphkiln.tools.gate.thresholds import apply_thresholds, parse_thresholds
from graphkiln.tools.plain import counted, plain, to_json
from graphkiln.tools.plots import check_picture, plot_scores


def show_parity(report: ParityReport | NotRun) -> None:
    if isinstance(report, NotRun):
        return say(f"parity not run: {report.backend}, {report.precision}: {report.reason}")
    size = f"{report.cases} cases" + f", {counted(report.buckets, 'bucket')}" * bool(report.buckets)
    say(f"parity {report.status}: {report.backend}, {report.precision}, {size}")
    say(f"  largest error {report.max_error:.2g} of the spread; required: {report.criterion}")
    for name, pair in report.task_errors.items():
        say(f"  {name}: {pair.bundle:.5g}; the original's: {pair.original:.5g}")
    for failure in report.failures:
        say(f"  {gate.in_full(failure)}")


def show_verification(result: Verification) -> None:
    for each in sorted(result.results, key=lambda each: isinstance(each, ParityReport)):
        show_parity(each)
    for problem in result.problems:
        say(problem)
    ran = sum(isinstance(each, ParityReport) for each in result.results)
    say(f"{result.status}: {counted(ran, 'check')} ran, and {len(result.results) - ran} did not")


def verify(
    bundle: flags.BundlePath,
    backend: flags.Backends = ALL,
    require: Annotated[
        list[str] | None, Option(metavar="BACKEND", help="Fail if this backend did not run. Repeatable.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="OTHER", help="Compare with this bundle or checkpoint, in place of the original.")
    ] = None,
    data: flags.Data = None,
    reports: Annotated[
        list[Path] | None, Option("--report", metavar="FILE", help="Write .json, .xml (JUnit) or .html. Repeatable.")
    ] = None,
    save_inputs: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where failed cases' inputs go; by default the temporary folder.")
    ] = None,
    emulate: Annotated[
        bool, Option("--emulate", help="With --backend native-cuda: run its kernels in an interpreter, with no GPU.")
    ] = False,
    force: flags.Force = False,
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
    for file in reports or ():
        gate.check_report(file, force=force, bundle=bundle)
    with gate.reporting_errors(bundle, reports or ()), progress() as report:
        opened = open_bundle(bundle)
        if data:
            warn_of_doubts(bundle, data, options)
        else:
            options.allow("the golden cases")
        check = check_against(opened, against, data, options, budget, report) if data or against else None
        backends = backends_to_verify(opened, backend, precision, threads, engine_dir, emulate=emulate)
        result = verify_each(opened, backends, check or golden_check(opened, budget), flags.split(require))
    result = gate.save_inputs(result, opened.codec, save_inputs)
    for file in reports or ():
        gate.write_report(result, file)
    (print_json if json else show_verification)(result)
    raise typer.Exit(1 if result.status == "failed" else 0)


def evaluate(
    path: flags.StoredPath,
    data: flags.Data = None,
    settings: flags.Settings = None,
    least: Annotated[
        list[str] | None, Option("--min", metavar="METRIC=VALUE", help="Exit 1 if it is lower. Repeatable.")
    ] = None,
    most: Annotated[
        list[str] | None, Option("--max", metavar="METRIC=VALUE", help="Exit 1 if it is higher. Repeatable.")
    ] = None,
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
    thresholds = parse_thresholds(least or (), most or ())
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
    outcomes = apply_thresholds(thresholds, result.scores)
    plot_scores(result.scores, plot)
    if json:
        print_json(to_json(result) | {"thresholds": outcomes})
    else:
        print_table([s.condition | {"method": s.method, "items": s.items} | s.metrics for s in result.scores])
    missed = [outcome for outcome in outcomes if not outcome.met]
    for each in missed:
        complain(
            "failed", f"{each.metric} is {each.value:.6g} for {plain(each.condition)}; --{each.kind} is {each.bound:g}"
        )
    raise typer.Exit(1 if missed else 0)


def bench(
    bundle: flags.BundlePath,
    data: flags.Data = None,
    backend: flags.Backends = ALL,
    peers: Annotated[str, Option(help="Of eager, compile and onnx; eager always runs.")] = "eager,compile,onnx",
    quick: Annotated[bool, Option("--quick", help="Only latency: no throughput, memory or start-up.")] = False,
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
    """Latency, throughput and memory beside eager PyTorch, torch.compile and a plain ONNX export."""
    from graphkiln.tools.bench.run import benchmark

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    warn_of_doubts(bundle, data, options)
    opened = list(open_each(open_bundle(bundle), backend, precision, threads, engine_dir))
    settings: dict[str, Any] = {"peers": flags.split([peers.lower()]), "quick": quick, "engine_dir": engine_dir}
    with progress() as report:
        result = benchmark(opened, data, options, items=items, repeats=repeats, report=report, **settings)
    if json:
        return print_json(result)
    rows = to_json(result.results)
    names = list(rows[0])
    cut = names.index("items_per_second")
    say("one item a call")
    print_table([{name: row[name] for name in names[:cut]} for row in rows])
    if not quick:
        say("\nthroughput at the best batch; arithmetic at batch 1; a fresh process")
        print_table([{name: row[name] for name in names[:2] + names[cut:]} for row in rows])
        print_fields([("peak GFLOP/s", result.peak_gflops)])
    print_fields([("sample", f"{result.items} items, {repeats} times, {result.threads} threads")])
    print_fields([("machine", result.machine), ("not run", [f"{n.backend} in {n.precision}" for n in result.not_run])])
