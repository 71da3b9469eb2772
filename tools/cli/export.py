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
    checkpoint: Annotated[Path, Argument(metavar="CKPT")],
    out: Annotated[Path, Option(metavar="BUNDLE", help="The bundle folder to write.")],
    data: Annotated[
        Path | None, Option(help="Items like those to be served; for a decoder, the code's alist file.")
    ] = None,
    precision: Annotated[
        list[str] | None, Option(help="fp32 (the default), fp16, bf16 or int8. Of several, the first is served.")
    ] = None,
    budget: Annotated[
        float, Option(help="The share by which a lower precision may raise the task's error.")
    ] = DEFAULT_BUDGET,
    max_nodes: Annotated[
        int | None,
        Option(min=1, help="The largest graph to hold; by default a quarter above the largest in --data."),
    ] = None,
    buckets: Annotated[
        int, Option(min=1, help="How many sizes to fit to the data. Above 1, more bridge the gaps.")
    ] = 16,
    batch: Annotated[int, Option(min=1, help="The larger batch size; 1 for none.")] = 16,
    golden: Annotated[
        str, Option(help="The cases to store: generated, so that none of --data leaves; or real, a sample of it.")
    ] = "generated",
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Plan buckets from the data, write static-shape ONNX, and verify it. If that fails, nothing is written."""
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
