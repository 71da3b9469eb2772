"""`graphkiln solve`: MAP inference on a graphical model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.uai import read_evidence, read_uai
from graphkiln.runtime.solvers import solver
from graphkiln.runtime.store.atomic import check_target
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_json, say


def solve(
    model: Annotated[Path, Argument(metavar="MODEL.uai", help="A graphical model in UAI format.")],
    evidence: Annotated[Path | None, Option(help="Observed variables and their states.")] = None,
    exact: Annotated[bool, Option("--exact", help="Prove the optimum with toulbar2, time permitting.")] = False,
    time_limit: Annotated[float, Option(metavar="SECONDS", help="Then give the best assignment so far.")] = 60,
    iterations: Annotated[int | None, Option(min=1, help="At most; by default 200, and 10 in the FGNN.")] = None,
    damping: Annotated[float, Option(help="The share of each old message that is kept.")] = 0.5,
    fgnn: Annotated[Path | None, Option(metavar="CKPT", help="Also write an FGNN that performs max-product.")] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """A MAP assignment that keeps the hard constraints. It says so if the assignment is proved optimal."""
    tables = read_uai(model)
    observed = read_evidence(evidence, tables) if evidence else {}
    if fgnn and observed:
        raise InputError("the constructed FGNN takes no evidence; leave out --evidence or --fgnn")
    found = solver.solve(
        tables, observed, iterations=iterations or 200, damping=damping, exact=exact, seconds=time_limit
    )
    if fgnn:
        from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
        from graphkiln.train.tasks.factors.max_product import MaxProductTask

        check_target(fgnn, force=force, folder=True, inputs=[model])
        with located(model):
            task = MaxProductTask.for_model(tables, iterations or 10)
        write_checkpoint(Checkpoint(task, task.network()), fgnn, force=force)
    if json:
        return print_json(found)
    say(" ".join(map(str, found.assignment)))
    further = "raise --time-limit" if exact else "try --exact"
    if found.unsatisfiable:
        say(f"impossible, as is every assignment{' with this evidence' if observed else ''}")
    elif found.log_value is None:
        say(f"impossible; no possible assignment was found in time, so {further}")
    else:
        say(f"log value {found.log_value:.6f}; {'optimal' if found.optimal else f'not known to be optimal: {further}'}")
