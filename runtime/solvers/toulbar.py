"""Branch and bound, by toulbar2. It has global state and takes over signals, so it gets a process of its own.

toulbar2 counts in whole numbers. So its proof holds for tables that are rounded to 1e-10 of a gap: that between the
known assignment's value and the sum of all tables' best entries.
"""

import contextlib
import importlib.util
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Sequence

import numpy as np

from graphkiln.runtime.errors import BackendUnavailable, GraphkilnWarning
from graphkiln.runtime.items.graphical_model import GraphicalModel

_STEPS = 1e10  # toulbar2's costs are whole numbers. The highest that can matter becomes this one.
_FORBIDDEN = _STEPS + 1e7  # With room for rounding. An infinite cost can crash toulbar2 1.4.
_GRACE = 5  # Seconds in which to give its best assignment, once it is told to stop.


def require_toulbar2() -> None:
    if importlib.util.find_spec("pytoulbar2") is None:
        raise BackendUnavailable("--exact needs pytoulbar2; run `pip install 'graphkiln[exact]'`")


def branch_and_bound(model: GraphicalModel, known: Sequence[int], seconds: float) -> tuple[list[int], bool]:
    """The best assignment that is found, which is no worse than the known one; and whether the search was completed."""
    if any(table.max() == -np.inf for table in model.tables):
        return list(known), True
    costs = GraphicalModel(model.cardinalities, model.scopes, tuple(table.max() - table for table in model.tables))
    most = min(costs.log_value(known), sum(float(cost[cost < np.inf].max()) for cost in costs.tables))
    whole = [np.where(cost > most, _FORBIDDEN, (cost / (most or 1) * _STEPS).round()).ravel() for cost in costs.tables]
    seconds, out, err = min(seconds, 1e6), b"", b""
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            out, err = child.communicate(pickle.dumps((model.cardinalities, model.scopes, whole, seconds)), seconds)
            if child.returncode:
                cause = (err.decode(errors="replace").strip().splitlines() or [f"status {child.returncode}"])[-1]
                warnings.warn(f"toulbar2 failed ({cause}), so nothing is proved", GraphkilnWarning, stacklevel=2)
        except subprocess.TimeoutExpired:  # Its own limit counts only the time for which it has a core.
            child.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                out, _ = child.communicate(timeout=_GRACE)
        finally:
            child.kill()
    found, completed = (None, False) if child.returncode else json.loads(out.splitlines()[-1])
    best = max(list(known), found or list(known), key=model.log_value)
    return best, completed and (found is not None or model.log_value(known) == -np.inf)


def _search(
    states: Sequence[int], scopes: Sequence[Sequence[int]], costs: Sequence[np.ndarray], seconds: float
) -> tuple[list[int] | None, bool]:
    import pytoulbar2

    network = pytoulbar2.CFN(round(_FORBIDDEN), vac=1)
    try:
        for i, count in enumerate(states):
            network.AddVariable(f"x{i}", range(count))
        for scope, cost in zip(scopes, costs, strict=True):
            network.AddFunction(scope, cost.tolist())
        found = network.Solve(timeLimit=math.ceil(seconds))
    except network.Contradiction:
        return None, True
    return found and list(found[0]), not network.Option.limited


if __name__ == "__main__":
    print("\n" + json.dumps(_search(*pickle.load(sys.stdin.buffer))), flush=True)
    os._exit(0)  # Exit at once, or toulbar2 could print after the result.
