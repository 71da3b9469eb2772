"""`graphkiln import`: from the PPGN authors' weights to a checkpoint."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.tools import options as flags
from graphkiln.tools.cli.inspect import describe
from graphkiln.tools.console import print_fields, print_json, say


def import_(
    file: Annotated[Path, Argument(help="A checkpoint saved by the PPGN authors' PyTorch code.")],
    out: flags.CheckpointOut,
    mean: Annotated[
        str, Option(metavar="A,B,...", help="For a QM9 model, each target's mean in the training set.")
    ] = "",
    std: Annotated[
        str, Option(metavar="A,B,...", help="For a QM9 model, each target's standard deviation in the training set.")
    ] = "",
    target: Annotated[
        list[str] | None, Option(help="For a QM9 model, the targets' names, if they are not the usual twelve.")
    ] = None,
    expect: Annotated[
        Path | None, Option(help="A .npy or CSV file with your code's outputs on --data. The import must match them.")
    ] = None,
    data: flags.Data = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Convert weights from the PPGN authors' code.

    The result is a graphkiln checkpoint. The architecture is worked out from the weights.
    """
    from graphkiln.train.tasks.graphs.authors import import_checkpoint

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
