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
    out: Annotated[Path, Option(metavar="REPO", help="The model repository. Other models in it are left alone.")],
    name: Annotated[str, Option(help="The model's name; by default the bundle's.", show_default=False)] = "",
    backend: flags.Backend = "auto",
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    max_batch: Annotated[int, Option(min=1, max=2**20, help="The most items that the server joins in one call.")] = 64,
    max_delay_us: Annotated[int, Option(min=0, max=10**9, help="How long a request may wait for others.")] = 100,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a model for Triton Inference Server that takes raw items, with dynamic batching."""
    serving = Serving(backend, precision, threads)
    folder = write_model(bundle, out, name, serving, max_batch, max_delay_us, force=force)
    if json:
        return print_json({"repository": str(out), "model": folder.name})
    say(f"wrote {folder}; serve it with: tritonserver --model-repository {shlex.quote(str(out))}")
