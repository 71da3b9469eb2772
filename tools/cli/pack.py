"""`graphkiln pack`: one file for C and C++ programs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.tools import options as flags
from graphkiln.tools.cli.verify import show_parity
from graphkiln.tools.console import print_json, say


def pack(
    bundle: flags.BundlePath,
    out: Annotated[Path, Option(metavar="FILE", help="The .gk file to write.")],
    precision: Annotated[
        str | None, Option(help="The file's precision. The bundle must hold it. The default is the bundle's first.")
    ] = None,
    engine_dir: Annotated[
        Path | None, Option(help="The --engine-dir that you gave to `build`. Its GPU kernels go into the file.")
    ] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a bundle as one file for C and C++ programs.

    The library libgraphkiln serves the file, with no Python. The file is kept only if its answers match the PyTorch
    network's.
    """
    from graphkiln.export import pack

    written = pack(bundle, out=out, precision=precision, engine_dir=engine_dir, force=force)
    if json:
        return print_json(written)
    say(f"wrote {out}: {written.bytes / 1e6:.1f} MB, for {', '.join(['any CPU', *written.gpus])}")
    show_parity(written.parity)
