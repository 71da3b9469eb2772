"""The `graphkiln` command. Exit status: 0 fine, 1 a check failed, 2 bad input or usage, 3 not available."""

import pkgutil
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from graphkiln.runtime.errors import BackendUnavailable, GraphkilnError, GraphkilnWarning, InputError
from graphkiln.tools.console import complain

# Each has a file here, and imports PyTorch only when it runs, so that the others start fast and work without it.
_COMMANDS = "demo train import_ export build verify predict evaluate bench inspect doctor distinguish solve triton onnx"
_EXTRAS = {
    "torch": "train",
    "onnx": "train",
    "onnxscript": "train",
    "onnx_ir": "train",
    "matplotlib": "train",
    "networkx": "train",
    "pooch": "train",
    "scipy": "train",
    "pybvh": "motion",
    "rdkit": "chem",
}

app = typer.Typer(
    help="Train higher-order graph networks, export them to static ONNX and TensorRT, and prove parity.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in _COMMANDS.split():
    app.command(name.rstrip("_"))(pkgutil.resolve_name(f"{__name__}.{name}:{name}"))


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
    error: GraphkilnError
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", GraphkilnWarning)
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            app(arguments, prog_name="graphkiln")
    except SystemExit as stop:
        return int(stop.code or 0)
    except GraphkilnError as caught:
        error = caught
    except ModuleNotFoundError as missing:
        extra = _EXTRAS.get(str(missing.name).partition(".")[0])
        if extra is None:
            raise
        error = BackendUnavailable(f"this needs {missing.name}; in the checkout, run pip install '.[{extra}]'")
    except MemoryError as failure:
        error = InputError(f"out of memory ({failure}); use fewer or smaller items, or a narrower network")
    except OSError as failure:
        place = f"{failure.filename}: " if failure.filename else ""
        error = InputError(f"{place}{failure.strerror or failure}; check the path, its permissions and free space")
    else:
        return 0
    complain("error", str(error))
    return error.exit_status
