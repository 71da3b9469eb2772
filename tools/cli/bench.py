"""`graphkiln bench`: speed and memory."""

from typing import Annotated, Any

from typer import Option

from graphkiln.runtime.backends import ALL, open_each
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_fields, print_json, print_table, progress, say
from graphkiln.tools.formatting import to_json
from graphkiln.tools.unfamiliar_data import check_data_sample


def bench(
    bundle: flags.BundlePath,
    data: flags.Data = None,
    module: flags.Module = "",
    backend: flags.Backends = ALL,
    peers: Annotated[
        str,
        Option(
            help="The rivals to time, with commas between them: compile (torch.compile), onnx (a plain ONNX export) or "
            "openvino. Eager PyTorch always runs."
        ),
    ] = "eager,compile,onnx",
    quick: Annotated[
        bool, Option("--quick", help="Measure only latency, and skip throughput, memory and start-up.")
    ] = False,
    precision: flags.Precision = None,
    engine_dir: flags.EngineDir = None,
    threads: flags.Threads = None,
    items: Annotated[
        int, Option(min=1, help="How many items to time. They are a random sample, with a fixed seed.")
    ] = 200,
    repeats: Annotated[int, Option(min=1, help="How many times to run the sample.")] = 3,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    json: flags.Json = False,
) -> None:
    """Measure a bundle's latency, throughput and memory.

    Its backends are timed beside eager PyTorch, torch.compile and a plain ONNX export, with the same weights, items and
    threads.
    """
    from graphkiln.tools.bench.run import benchmark

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    check_data_sample(bundle, data, options)
    opened = list(open_each(open_bundle(bundle), backend, precision, threads, engine_dir))
    settings: dict[str, Any] = {"peers": flags.split([peers.lower()]), "quick": quick, "engine_dir": engine_dir}
    settings["module"] = flags.own_module(module)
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
