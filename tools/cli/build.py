"""`graphkiln build`: from a bundle to engines."""

from typing import Annotated

from typer import Option

from graphkiln.tools import options as flags
from graphkiln.tools.cli.verify import show_parity
from graphkiln.tools.console import print_json, progress, say
from graphkiln.tools.formatting import counted, shown, to_json


def build(
    bundle: flags.BundlePath,
    backend: Annotated[str, Option(help="The backend to build engines for, such as native-cuda or tensorrt.")],
    precision: flags.Precision = None,
    engine_dir: flags.EngineDir = None,
    arch: Annotated[
        str | None,
        Option(
            metavar="sm_90",
            help="Compile native-cuda for this GPU architecture. This machine need not have such a GPU.",
        ),
    ] = None,
    tune: Annotated[
        bool,
        Option("--tune", help="Time several tile sizes for native-cuda's kernels on this GPU, and keep the fastest."),
    ] = False,
    json: flags.Json = False,
) -> None:
    """Compile a bundle for a backend that needs it.

    The compiled files are called engines. If this machine can run them, their answers are checked, and engines that
    fail are not kept.
    """
    from graphkiln.export.engines.building import build as run

    with progress() as report:
        built = run(bundle, backend, precision=precision, engine_dir=engine_dir, arch=arch, tune=tune, report=report)
    if json:
        return print_json(to_json(built))
    if tune and not built.trials:
        say("a decoder has nothing to tune")
    for trial in built.trials:
        took = "does not fit" if trial.microseconds is None else f"{trial.microseconds:,.1f} µs"
        say(f"{trial.kernel}, {trial.rows} rows, {shown(trial.tile)}: {took}{', kept' * trial.kept}")
    say(f"built {counted(built.engines, 'engine')} in {built.folder}")
    show_parity(built.parity)
    if len(built.speeds) > 1:
        say(f"measured speeds, by which auto chooses: {shown(built.speeds)}")
