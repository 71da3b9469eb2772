"""`graphkiln onnx`: one ONNX file for other programs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.tools import options as flags
from graphkiln.tools.cli.verify import show_parity
from graphkiln.tools.console import print_json, print_table, progress, say


def onnx(
    bundle: flags.BundlePath,
    out: Annotated[Path, Option(metavar="FILE", help="The .onnx file to write.")],
    nodes: Annotated[
        int | None,
        Option(min=1, help="The most nodes or variables that an item may have. The default is the bundle's limit."),
    ] = None,
    batch: Annotated[int, Option(min=1, max=65536, help="The number of items in each run of the file.")] = 1,
    precision: Annotated[
        str | None, Option(help="The file's precision. The bundle must hold it. The default is the bundle's first.")
    ] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a bundle as one ONNX file for other programs.

    The file holds the weights and the encoding of the inputs, so C++, Java, trtexec or a browser can run it without
    graphkiln. It is kept only if its answers match the PyTorch network's.
    """
    from graphkiln.export.single_file import write_single_file

    with progress() as report:
        written = write_single_file(bundle, out, nodes, batch, precision, force=force, report=report)
    if json:
        return print_json(written)
    say(f"wrote {out}: {written.bytes / 1e6:.1f} MB")
    tensors = written.inputs | {name: {"type": "float32", "shape": shape} for name, shape in written.outputs.items()}
    print_table([{"name": name} | described for name, described in tensors.items()])
    show_parity(written.parity)
