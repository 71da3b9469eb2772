"""`graphkiln train`: from a recipe to a checkpoint."""

from typing import Annotated

from typer import Argument, Option

from graphkiln.tools import options as flags
from graphkiln.tools.cli.inspect import describe
from graphkiln.tools.console import print_json, print_table, progress, say
from graphkiln.tools.formatting import to_json


def train(
    recipe: Annotated[
        str, Argument(help="A named set of settings, such as graph-classification or ldpc, or a TOML file of settings.")
    ],
    out: flags.CheckpointOut,
    data: flags.Data = None,
    settings: flags.Settings = None,
    target: Annotated[
        list[str] | None,
        Option(help="The column to predict. For a regression or for assays, repeat the flag for more."),
    ] = None,
    smiles_column: flags.SmilesColumn = "",
    id_column: flags.IdColumn = "",
    split_column: Annotated[str, Option(help="The column that marks each item as train, validation or test.")] = "",
    cross_validate: Annotated[
        bool,
        Option(
            "--cross-validate",
            help="Train on each of ten folds, into folders under --out. This is for graphs and molecules.",
        ),
    ] = False,
    plot: flags.Plot = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out from its last finished epoch, if there is one.")
    ] = False,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Train a network, and write it as a checkpoint.

    The checkpoint keeps the epoch that is best on the validation data. The recipes decoder and motion keep the last.

    --data may be graphs, SMILES in CSV, SDF, JSON Lines, or tu:NAME or qm9 to download. Change a setting with
    --set, as in --set epochs=10. docs/training.md lists the recipes and their settings.
    """
    from graphkiln.tools.plots import check_picture, plot_curves
    from graphkiln.train.loop.distributed import rank
    from graphkiln.train.loop.training import train as run
    from graphkiln.train.tasks.graphs.cross_validation import FoldScores
    from graphkiln.train.tasks.graphs.cross_validation import cross_validate as run_folds

    columns = {"targets": target, "smiles_column": smiles_column, "id_column": id_column, "split_column": split_column}
    changes = flags.parse_settings(settings) | {f"data.{name}": value for name, value in columns.items() if value}
    check_picture(plot, force=force or resume)
    if cross_validate:
        with progress() as report:
            folds = run_folds(recipe, data, out, changes, resume=resume, force=force, report=report)
        if rank():
            return
        plot_curves(folds.histories, plot)
        if json:
            return print_json(folds)
        if isinstance(folds, FoldScores):
            whole = {"mean of all": {"mean": folds.mean, "deviation": folds.deviation}}
            print_table(
                [
                    ({"target": target} if folds.targets else {}) | {"test folds": name} | scores
                    for target, own in (folds.targets | whole).items()
                    for name, scores in own.items()
                ]
            )
        else:
            rows = {"the paper's (epoch chosen on test)": folds.papers_measure, "honest (on validation)": folds.honest}
            print_table([{"measure": name} | to_json(measure) for name, measure in rows.items()])
        return say(f"{folds.seconds:.0f} s of training")

    with progress() as report:
        training = run(recipe, data, out=out, settings=changes, resume=resume, force=force, report=report).training
    if rank():  # Under torchrun, the first process reports.
        return
    plot_curves([training["history"]], plot)
    if json:
        return print_json(describe(out))
    say(f"wrote {out}: epoch {training['best_epoch']} of {len(training['history'])}, {training['seconds']} s")
    print_table([{"split": split} | scores for split, scores in training["scores"].items()])
