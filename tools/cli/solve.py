"""`graphkiln solve`: MAP inference on a graphical model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.store.atomic import check_target
from graphkiln.runtime.tasks.factors import max_product
from graphkiln.runtime.tasks.factors.uai import read_evidence, read_uai
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_json, say
from graphkiln.tools.plain import counted


def solve(
    model: Annotated[Path, Argument(metavar="MODEL.uai", help="A graphical model in UAI format.")],
    evidence: Annotated[Path | None, Option(help="Observed variables and their states.")] = None,
    iterations: Annotated[int | None, Option(min=1, help="At most; by default 200, and 10 in the FGNN.")] = None,
    damping: Annotated[float, Option(help="The share of each old message that is kept.")] = 0.5,
    fgnn: Annotated[Path | None, Option(metavar="CKPT", help="Also write an FGNN that performs max-product.")] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """A MAP assignment by max-product. It is exact, and says so, if the model has no cycles."""
    tables = read_uai(model)
    observed = read_evidence(evidence, tables) if evidence else {}
    found = max_product.solve(tables, observed, iterations=iterations or 200, damping=damping)
    if fgnn:
        from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
        from graphkiln.train.tasks.factors.max_product import MaxProductTask

        if observed:
            raise InputError("the constructed FGNN takes no evidence; leave out --evidence or --fgnn")
        check_target(fgnn, force=force, folder=True, inputs=[model])
        with located(model):
            task = MaxProductTask.for_model(tables, iterations or 10)
        write_checkpoint(Checkpoint(task, task.network()), fgnn, force=force)
    if json:
        return print_json(found)
    say(" ".join(map(str, found.assignment)))
    value = "impossible" if found.log_value is None else f"log value {found.log_value:.6f}"
    status = f"{'converged' if found.converged else 'not converged'} after {counted(found.iterations, 'iteration')}"
    say(f"{value}; {'optimal' if found.optimal else status + '; not known to be optimal'}")
