"""The `graphkiln` command.

Exit status: 0 fine, 1 a check failed, 2 bad input or usage, 3 not available, 4 a bug, 5 the work broke off.
"""

import gc
import os
import pkgutil
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from typing import Annotated

import typer

from graphkiln.runtime.errors import BackendUnavailable, GraphkilnError, GraphkilnWarning, InputError
from graphkiln.tools.console import complain
from graphkiln.tools.options import with_reading_flags

# Each command has a file here. It imports PyTorch only when it runs, so the others start fast and work without it.
_COMMANDS = (
    "demo train import_ export build verify compare predict evaluate bench inspect doctor distinguish solve "
    "triton onnx pack"
)
_EXTRAS = {
    "torch": "train",
    "onnxscript": "train",
    "onnx_ir": "train",
    "matplotlib": "train",
    "networkx": "train",
    "pooch": "train",
    "scipy": "train",
    "pybvh": "motion",
    "rdkit": "chem",
}
# PyTorch, CUDA and ONNX Runtime each report a lack of memory in different words.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|not enough memory|bad[_ ]alloc|size calculation overflow"
    r"|failed to map segment|can't start new thread",
    re.IGNORECASE,
)
_BUG, _CLOSED_PIPE = 4, 141  # 141 is a shell's status for a program that SIGPIPE ends.

app = typer.Typer(
    help="Train higher-order graph networks, export them to static ONNX and TensorRT, and check parity.",
    epilog="A checkpoint is the folder that `train` writes, with a network's weights and settings. `export` turns it "
    "into a bundle, a folder with all that a server needs. A backend is what runs a bundle, such as native-cpu. "
    "An item is one input, such as a graph. Parity means that a bundle answers as its PyTorch network does.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in _COMMANDS.split():
    app.command(name.rstrip("_"))(with_reading_flags(pkgutil.resolve_name(f"{__name__}.{name}:{name}")))


def _show_version(asked: bool) -> None:
    if asked:
        installed = next(iter(metadata.distributions(name="graphkiln")), None)
        print("graphkiln", installed.version if installed else "(not installed: run from a checkout)")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake ends in one message, and no traceback."""
    warn_once = cache(partial(complain, "warning"))  # A file may be read several times.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", GraphkilnWarning)
            warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
            status = _run(arguments)
            print(end="", flush=True)
            if arguments is None:  # The process ends now, and need not search PyTorch's objects for garbage first.
                gc.freeze()
            return status
    except BrokenPipeError:
        status = _CLOSED_PIPE
    except Exception as failure:
        error = _explained(failure)
        status = error.exit_status if error else _BUG
        with suppress(OSError):
            if not error:
                traceback.print_exc()
            complain("error", str(error or "this is a bug in graphkiln; please report it, with the lines above"))
    for stream in filter(None, [sys.stdout, sys.stderr]):  # Python's own flush at exit would change the status.
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status


def _run(arguments: Sequence[str] | None) -> int:
    try:
        app(arguments, prog_name="graphkiln")
    except SystemExit as stop:
        # Typer and Rich exit with 1 on a closed pipe and on an early end of input. Here that means a failed check.
        if stop.code == 1 and not isinstance(stop.__context__, typer.Exit):
            raise stop.__context__ or RuntimeError("a library has exited") from None
        return int(stop.code or 0)
    return 0


def _explained(failure: Exception) -> GraphkilnError | None:
    if isinstance(failure, GraphkilnError):
        return failure
    if isinstance(failure, ModuleNotFoundError) and (extra := _EXTRAS.get(str(failure.name).partition(".")[0])):
        return BackendUnavailable(f"this needs {failure.name}; in the checkout, run pip install '.[{extra}]'")
    if isinstance(failure, MemoryError) or _NO_MEMORY.search(str(failure)):
        cause = str(failure).strip().partition("\n")[0][-200:] or type(failure).__name__
        return InputError(
            f"out of memory ({cause}); use fewer or smaller items, a smaller batch, or a narrower network"
        )
    if isinstance(failure, OSError):
        place = f"{failure.filename}: " if failure.filename else ""
        return InputError(f"{place}{failure.strerror or failure}; check the path, its permissions and free space")
    return None
