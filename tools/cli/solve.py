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
    evidence: Annotated[
        Path | None, Option(help="A UAI evidence file, which lists the observed variables and their states.")
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Use the solver toulbar2 to prove the optimum, if time allows.")
    ] = False,
    time_limit: Annotated[
        float, Option(metavar="SECONDS", help="Stop after this long, and give the best assignment so far.")
    ] = 60,
    iterations: Annotated[
        int | None, Option(min=1, help="The most rounds of message passing. The default is 200, and 10 for --fgnn.")
    ] = None,
    damping: Annotated[float, Option(help="The share of each old message that is kept in the next round.")] = 0.5,
    fgnn: Annotated[
        Path | None,
        Option(
            metavar="CKPT",
            help="Also write a checkpoint of a factor graph network (FGNN) that performs max-product on this model.",
        ),
    ] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Find a graphical model's most probable assignment (MAP).

    The assignment keeps the model's hard constraints. The output says whether it is proved to be optimal.
    """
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
