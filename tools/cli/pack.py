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
    precision: Annotated[str | None, Option(help="One that the bundle holds; by default its first.")] = None,
    engine_dir: Annotated[Path | None, Option(help="Where `build` was told to put native-cuda's kernels.")] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a bundle as one verified file, which libgraphkiln serves with no Python."""
    from graphkiln.export import pack

    written = pack(bundle, out=out, precision=precision, engine_dir=engine_dir, force=force)
    if json:
        return print_json(written)
    say(f"wrote {out}: {written.bytes / 1e6:.1f} MB, for {', '.join(['any CPU', *written.gpus])}")
    show_parity(written.parity)
