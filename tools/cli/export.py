"""`graphkiln export`: from a checkpoint to a bundle."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.runtime.parity.criteria import DEFAULT_BUDGET
from graphkiln.tools import options as flags
from graphkiln.tools.cli.inspect import describe
from graphkiln.tools.cli.verify import show_parity
from graphkiln.tools.console import print_json, progress, say
from graphkiln.tools.formatting import counted
from graphkiln.tools.unfamiliar_data import check_data_sample


def export(
    checkpoint: Annotated[
        Path, Argument(metavar="CKPT", help="A checkpoint: the folder that `train` or `import` wrote.")
    ],
    out: Annotated[Path, Option(metavar="BUNDLE", help="The bundle folder to write.")],
    data: Annotated[
        Path | None,
        Option(
            help="Items like those that you will serve. They set the sizes to prepare for. For a decoder, give the "
            "code's .alist or .qc file."
        ),
    ] = None,
    precision: Annotated[
        list[str] | None,
        Option(
            help="The precisions to store, with commas between them: fp32 (the default), fp16, bf16 or int8. The first "
            "is served by default."
        ),
    ] = None,
    budget: Annotated[
        float, Option(help="The share by which fp16, bf16 or int8 may raise the task's error. 0.02 means 2%.")
    ] = DEFAULT_BUDGET,
    max_nodes: Annotated[
        int | None,
        Option(
            min=1,
            help="The most nodes that a graph may have. A larger graph is refused. The default is a quarter more than "
            "the largest in --data.",
        ),
    ] = None,
    buckets: Annotated[
        int,
        Option(
            min=1,
            help="How many buckets to fit to the data. Fewer build faster, and pad more. Unless this is 1, more are "
            "added to reach --max-nodes.",
        ),
    ] = 16,
    batch: Annotated[
        int, Option(min=1, help="How many items the buckets for batches hold. With 1, there are none.")
    ] = 16,
    golden: Annotated[
        str,
        Option(
            help="Which golden cases to store. These are the test inputs that `verify` runs. The value generated "
            "invents them, so the bundle holds no item of --data. The value real stores a sample of --data."
        ),
    ] = "generated",
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Turn a checkpoint into a bundle that is ready to serve.

    A bundle is a folder with all that a server needs. Its ONNX files have fixed shapes, called buckets, and each item
    is padded to one of them. If the bundle does not answer as the PyTorch network does, nothing is written.
    """
    from graphkiln.export.exporter import export as run

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    check_data_sample(checkpoint, data, options)
    with progress() as report:
        parity = run(
            checkpoint,
            data,
            out=out,
            precision=[name.lower() for name in flags.split(precision or ["fp32"])],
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
    if golden.lower() == "real" and data:
        say(f"it holds a sample of {data}, with ids and labels")
    for each in parity:
        show_parity(each)
