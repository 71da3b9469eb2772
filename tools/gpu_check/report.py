"""The report. It lists every planned check from the start, and is written again after each result.

Each check has these figures under `timing`:

- `p50_us` is the median time from a graph of 18 nodes, or a word, to its answer.
- `times_torch_compile` is how many times as long torch.compile takes.
- `times_torch_compile_without_encoding` is the same ratio if torch.compile's inputs were already encoded.
- `items_per_second` is the rate with up to 10,000 items in one call.

`targets` sets some of them beside our aims for an H100. A missed target does not change the status.
"""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from graphkiln.runtime.backends import BACKENDS
from graphkiln.runtime.store.atomic import publish
from graphkiln.tools.formatting import shown, to_json
from graphkiln.tools.gpu_check.plan import OURS, RIVAL, Check
from graphkiln.tools.gpu_check.processes import Result, outcome

EXIT_STATUS = {"passed": 0, "emulated": 0, "failed": 1, "incomplete": 3, "no GPU backend ran": 3}
SOUND = "passed", "emulated"
_TARGETS = {  # On an H100.
    ("ppgn", "fp32", "p50_us"): 60,
    ("ppgn", "bf16", "p50_us"): 40,
    ("ppgn", "fp32", "times_torch_compile"): 3,
    ("ppgn", "bf16", "times_torch_compile"): 3,
    ("qm9", "fp32", "items_per_second"): 250_000,
    ("qm9", "bf16", "items_per_second"): 250_000,
}


class Report:
    def __init__(self, out: Path) -> None:
        self.out, self.started = out, time.monotonic()
        self.status, self.rehearsal = "unfinished", False
        self.machine: dict[str, Any] = {}
        self.failures: dict[str, str] = {}  # Errors from compiling the extensions.
        self.networks: dict[str, Result] = {}
        self.checks: dict[Check, Result] = {}

    def plan(self, checks: Sequence[Check]) -> None:
        self.checks = {check: outcome("not run", "the run ended before it") for check in checks}

    def record(self, check: Check, result: Result) -> None:
        result = result | (outcome("emulated") if self.rehearsal and result["status"] == "passed" else {})
        self.checks[check] = result
        parts = [result["status"], _speed(result.get("timing", {}), self.rehearsal), result["reason"]]
        if check.promised or result["status"] != "not run":
            self.note(f"{check}: {'; '.join(filter(None, parts))}")

    def finish(self) -> None:
        ran = [check for check, result in self.checks.items() if result["status"] in SOUND]
        left_out = [check for check in self.checks if check.promised and check not in ran]
        if self.failures or any(result["status"] == "failed" for result in self.checks.values()):
            self.status = "failed"
        elif not any(self.rehearsal or check.backend == RIVAL or BACKENDS[check.backend].gpu for check in ran):
            self.status = "no GPU backend ran"
        else:
            self.status = "incomplete" if left_out else "emulated" if self.rehearsal else "passed"
        for each in () if self.rehearsal else self._targets():
            value, target = shown(each["value"]), shown(float(each["target_on_an_h100"]))
            self.note(f"{each['check']} ({each['status']}): {each['figure']} is {value}; the H100's target is {target}")
        promised = sum(check.promised for check in self.checks)
        self.note(
            f"wrote {self.out}: {self.status}; {promised - len(left_out)} of {promised} promised checks are sound"
        )

    def note(self, text: str) -> None:
        with publish(self.out, force=True, folder=False) as draft:
            draft.write_text(json.dumps(self.as_json(), indent=2))
        print(f"[{time.monotonic() - self.started:4.0f} s] {text}", file=sys.stderr, flush=True)

    def as_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "timed_on": "a simulator and the CPU: no time here is a GPU's" if self.rehearsal else "this machine",
            "targets": list(self._targets()),
            "failures": self.failures,
            "machine": self.machine,
            "networks": self.networks,
            "checks": [to_json(check) | result | self._compared(check) for check, result in self.checks.items()],
        }

    def _compared(self, check: Check) -> dict[str, Any]:
        """The check's timing, with its speed-up over torch.compile added: with and without that rival's encoding."""
        ours = self.checks[check].get("timing")
        rival = self.checks.get(Check(check.network, RIVAL, check.precision), outcome("not run"))
        if not ours or check.backend == RIVAL or rival["status"] not in SOUND:
            return {}
        ends = "", "_without_encoding"
        return {
            "timing": ours | {f"times_torch_compile{x}": rival["timing"][f"p50_us{x}"] / ours["p50_us"] for x in ends}
        }

    def _targets(self) -> Iterator[dict[str, Any]]:
        for (network, precision, figure), target in _TARGETS.items():
            for check in (Check(network, OURS, precision, step) for step in ("check", "tune")):
                result = self.checks[check] | self._compared(check) if check in self.checks else {}
                if value := result.get("timing", {}).get(figure):
                    found = {"check": str(check), "status": result["status"], "figure": figure, "value": value}
                    yield found | {"target_on_an_h100": target}


def _speed(timing: dict[str, float], rehearsal: bool) -> str:
    units = {"p50_us": "µs a call", "items_per_second": "a second"}
    text = ", ".join(f"{timing[name]:,.0f} {unit}" for name, unit in units.items() if name in timing)
    return f"{text}, not on a GPU" if text and rehearsal else text
