"""The stages that ask what this machine has. Even that starts a library, which may crash or hang."""

from typing import Any

from graphkiln.runtime.backends.cuda import presence
from graphkiln.tools.diagnosis import diagnose
from graphkiln.tools.gpu_check.plan import RIVAL
from graphkiln.tools.gpu_check.processes import outcome


def driver() -> dict[str, Any]:
    problem = presence.gpu_problem()
    return {"problem": problem, "stand_in": not problem and presence.is_stand_in()}


def backend(name: str) -> dict[str, Any]:
    [state] = diagnose(["inductor-cuda" if name == RIVAL else name]).backends  # Both need PyTorch to see the GPU.
    if not state.ready:
        return outcome("not run", state.problem)
    return {"library": state.library, "device": state.device, "precisions": state.precisions}
