"""The stages that ask what this machine has. Even that starts a library, which may crash or hang."""

from typing import Any

from graphkiln.runtime.backends.cuda import presence
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.tools.diagnosis import diagnose
from graphkiln.tools.gpu_check.plan import OURS, RIVAL
from graphkiln.tools.gpu_check.processes import outcome


def driver() -> dict[str, Any]:
    problem = presence.gpu_problem()
    return {"problem": problem, "stand_in": not problem and presence.is_stand_in()}


def backend(name: str) -> dict[str, Any]:
    [state] = diagnose(["inductor-cuda" if name == RIVAL else name]).backends  # Both need PyTorch to see the GPU.
    if not state.ready:
        return outcome("not run", state.problem)
    device = Driver().describe() if name == OURS else state.device  # Its engines are tied only to the architecture.
    return {"library": state.library, "device": device, "precisions": state.precisions}
