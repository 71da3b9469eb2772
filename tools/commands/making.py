"""train, import, export and build: the commands that write checkpoints, bundles and engines."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.runtime.criteria import DEFAULT_BUDGET
from graphkiln.tools import options as flags
from graphkiln.tools.commands.checking import show_parity
from graphkiln.tools.commands.inspecting import describe
from graphkiln.tools.console import print_fields, print_json, print_table, progress, say
from graphkiln.tools.doubts import warn_of_doubts
from graphkiln.tools.plain import counted, plain, to_json

CheckpointOut = Annotated[Path, Option(metavar="CKPT", help="The checkpoint folder to write.")]


def train(
    recipe: Annotated[str, Argument(help="A built-in recipe, such as graph-classification or ldpc, or a TOML file.")],
    out: CheckpointOut,
    data: flags.Data = None,
    settings: flags.Settings = None,
    target: Annotated[list[str] | None, Option(help="The column to learn. Repeatable, for a regression.")] = None,
    smiles_column: flags.SmilesColumn = "",
    id_column: flags.IdColumn = "",
    split_column: Annotated[str, Option(help="The column that says train, validation or test.")] = "",
    cross_validate: Annotated[
        bool, Option("--cross-validate", help="Graph classes: train ten folds, into folders under --out.")
    ] = False,
    plot: flags.Plot = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last finished epoch, if there is one.")] = False,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Train a network, and keep the epoch that is best on the validation data.

    --data may be graphs, SMILES in CSV, SDF, JSON Lines, or tu:NAME or qm9 to download. For a scaffold split,
    pass --set split=scaffold. docs/training.md lists all settings.
    """
    from graphkiln.tools.plots import check_picture, plot_curves
    from graphkiln.train.cross_validation import cross_validate as run_folds
    from graphkiln.train.distributed import rank
    from graphkiln.train.training import train as run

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
        measures = {"the paper's (epoch chosen on test)": folds.papers_measure, "honest (on validation)": folds.honest}
        print_table([{"measure": name} | to_json(measure) for name, measure in measures.items()])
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


def import_(
    file: Annotated[Path, Argument(help="A checkpoint saved by the PPGN authors' PyTorch code.")],
    out: CheckpointOut,
    mean: Annotated[str, Option(metavar="A,B,...", help="QM9: each target's mean in the training set.")] = "",
    std: Annotated[str, Option(metavar="A,B,...", help="QM9: each target's standard deviation there.")] = "",
    target: Annotated[list[str] | None, Option(help="QM9: the targets' names, if not the usual twelve.")] = None,
    expect: Annotated[
        Path | None, Option(help="Your code's outputs on --data (.npy or CSV), to check against.")
    ] = None,
    data: flags.Data = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Read a checkpoint of the PPGN authors' code; the architecture is worked out from the weights."""
    from graphkiln.train.authors import import_checkpoint

    means, stds = flags.numbers("--mean", mean), flags.numbers("--std", std)
    import_checkpoint(
        file, out=out, mean=means, std=stds, target_names=flags.split(target), expect=expect, data=data, force=force
    )
    described = describe(out)
    if json:
        return print_json(described)
    say(f"wrote {out}")
    print_fields(
        [("parameters", described["parameters"]), *described["task"]["model"].items(), *described["training"].items()]
    )


def export(
    checkpoint: Annotated[Path, Argument(metavar="CKPT")],
    out: Annotated[Path, Option(metavar="BUNDLE", help="The bundle folder to write.")],
    data: Annotated[
        Path | None, Option(help="Items like those to be served; for a decoder, the code's alist file.")
    ] = None,
    precision: Annotated[
        str, Option(help="fp32, fp16, bf16 or int8; several with commas, the default first.")
    ] = "fp32",
    budget: Annotated[
        float, Option(help="The share by which a lower precision may raise the task's error.")
    ] = DEFAULT_BUDGET,
    max_nodes: Annotated[
        int | None,
        Option(min=1, help="The largest graph to hold; by default a quarter above the largest in --data."),
    ] = None,
    buckets: Annotated[int, Option(min=1, help="The most shapes for each form of the network at batch 1.")] = 16,
    batch: Annotated[int, Option(min=1, help="The larger batch size; 1 for none.")] = 16,
    golden: Annotated[
        str, Option(help="The cases to store: real, a sample of --data; or generated, so that none of it leaves.")
    ] = "real",
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Plan buckets from the data, write static-shape ONNX, and verify it. If that fails, nothing is written."""
    from graphkiln.export.exporter import export as run

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    warn_of_doubts(checkpoint, data, options)
    with progress() as report:
        parity = run(
            checkpoint,
            data,
            out=out,
            precision=flags.split([precision.lower()]),
            budget=budget,
            max_nodes=max_nodes,
            buckets=buckets,
            batch=batch,
            golden=golden.lower(),
            force=force,
            options=options,
            report=report,
        )
    described = describe(out)
    if json:
        return print_json(described | {"parity": parity})
    say(f"wrote {out}: {counted(len(described['buckets']), 'bucket')}, {described['bytes'] / 1e6:.1f} MB")
    if golden.lower() == "generated":
        say("each backend is checked twice: on your data, and then on the invented cases that the bundle holds")
    for each in parity:
        show_parity(each)


def build(
    bundle: flags.BundlePath,
    backend: Annotated[str, Option(help="The backend to build engines for.")],
    precision: flags.Precision = None,
    engine_dir: flags.EngineDir = None,
    arch: Annotated[
        str | None, Option(metavar="sm_90", help="For native-cuda: compile for this GPU, which need not be here.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Build engines for this machine, and verify them if it can run them."""
    from graphkiln.export.building import build as run

    with progress() as report:
        built = run(bundle, backend, precision=precision, engine_dir=engine_dir, arch=arch, report=report)
    if json:
        return print_json(to_json(built))
    say(f"built {counted(built.engines, 'engine')} in {built.folder}")
    show_parity(built.parity)
    if len(built.speeds) > 1:
        say(f"measured speeds, by which auto chooses: {plain(built.speeds)}")
