"""`graphkiln doctor`: what this machine can run."""

from typing import Annotated

from typer import Exit, Option

from graphkiln.runtime.store.atomic import check_target
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_fields, print_json, say
from graphkiln.tools.diagnosis import diagnose
from graphkiln.tools.gpu_check import run
from graphkiln.tools.gpu_check.plan import Options


def doctor(
    check_gpu: Annotated[
        bool,
        Option(
            "--check-gpu",
            help="Check the answers and the speed on this GPU, and write gpu-report.json. It takes under 8 minutes.",
        ),
    ] = False,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Show which backends can run on this machine.

    A backend is what runs a bundle. One that is ready is listed with its versions, and any other with the cause and the
    remedy.
    """
    if check_gpu:
        check_target(Options.out, force=force, folder=False)
        status, report = run.check_gpu(Options())
        if json:
            print_json(report)
        raise Exit(status)
    found = diagnose()
    if json:
        return print_json(found)
    print_fields(found.versions.items())
    say()
    for backend in found.backends:
        detail = f"{backend.library}, {backend.device}" if backend.ready else backend.problem
        say(f"{backend.name:<17} {'ready' if backend.ready else 'not ready':<10} {detail}")
        for precision, note in backend.precisions.items():
            if note:
                say(f"{'':<29}{precision}: {note}")
    for warning in found.warnings:
        say(f"\nwarning: {warning}")
