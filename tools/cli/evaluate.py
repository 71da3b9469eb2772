"""`graphkiln evaluate`: the task's own metrics."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from graphkiln.tools import options as flags
from graphkiln.tools.console import complain, print_json, print_table
from graphkiln.tools.formatting import shown, to_json
from graphkiln.tools.gate.thresholds import apply_thresholds, parse_thresholds
from graphkiln.tools.plots import check_picture, plot_scores
from graphkiln.tools.unfamiliar_data import check_data_sample


def evaluate(
    path: flags.StoredPath,
    data: flags.Data = None,
    settings: flags.Settings = None,
    least: Annotated[
        list[str] | None,
        Option(
            "--min", metavar="METRIC=VALUE", help="Exit 1 if the metric is below this value. Repeat the flag for more."
        ),
    ] = None,
    most: Annotated[
        list[str] | None,
        Option(
            "--max", metavar="METRIC=VALUE", help="Exit 1 if the metric is above this value. Repeat the flag for more."
        ),
    ] = None,
    beside: Annotated[
        list[Path] | None, Option(metavar="CKPT", help="Score this other checkpoint too, on the same items.")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        Option(
            metavar="CKPT",
            help="The checkpoint that the bundle came from. It tells which items were trained on, so that they are not "
            "scored.",
        ),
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
    """Score a model on a data set, beside simple baselines.

    Items that the model was trained on are left out, whichever file they are in. To score them too, pass --set
    split=all.

    A decoder takes settings such as --set snr_db=0,2,4 --set burst=0,5 --set words=2000. A MAP solver takes settings
    such as --set instances=10000. docs/training.md explains both kinds.
    """
    from graphkiln.train.evaluation import evaluate as run

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    thresholds = parse_thresholds(least or (), most or ())
    check_picture(plot, force=force)
    check_data_sample(path, data, options)
    result = run(
        path,
        data,
        flags.parse_settings(settings),
        options,
        backend=backend,
        precision=precision,
        engine_dir=engine_dir,
        beside=beside or (),
        source=checkpoint,
        gating=bool(thresholds),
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
            "failed", f"{each.metric} is {each.value:.6g} for {shown(each.condition)}; --{each.kind} is {each.bound:g}"
        )
    raise typer.Exit(1 if missed else 0)
