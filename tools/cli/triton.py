"""`graphkiln triton`: from a bundle to a Triton model."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.tools import options as flags
from graphkiln.tools.console import print_json, say
from graphkiln.tools.triton.repository import Serving, write_model


def triton(
    bundle: flags.BundlePath,
    out: Annotated[
        Path, Option(metavar="REPO", help="The folder of Triton's model repository. Other models in it are left alone.")
    ],
    name: Annotated[
        str, Option(help="The model's name in Triton. The default is the bundle's name.", show_default=False)
    ] = "",
    backend: flags.Backend = "auto",
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    max_batch: Annotated[int, Option(min=1, max=2**20, help="The most items that the server joins in one call.")] = 64,
    max_delay_us: Annotated[
        int, Option(min=0, max=10**9, help="How many microseconds a request may wait for others to join its batch.")
    ] = 100,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a bundle as a model for Triton Inference Server.

    The model takes items as JSON, and the server joins requests into batches.
    """
    serving = Serving(backend, precision, threads)
    folder = write_model(bundle, out, name, serving, max_batch, max_delay_us, force=force)
    if json:
        return print_json({"repository": str(out), "model": folder.name})
    say(f"wrote {folder}; serve it with: tritonserver --model-repository {shlex.quote(str(out))}")
