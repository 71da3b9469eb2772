"""Carries out the plan. Exports and builds run side by side, and nothing runs beside a timing."""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from graphkiln.runtime.backends import BACKENDS
from graphkiln.runtime.backends.cpu import usable_cores
from graphkiln.runtime.store.atomic import tidying_up
from graphkiln.tools.diagnosis import diagnose
from graphkiln.tools.formatting import to_json
from graphkiln.tools.gpu_check import wheels
from graphkiln.tools.gpu_check.plan import OURS, RIVAL, SANITIZERS, Check, Options, Setting, rounds
from graphkiln.tools.gpu_check.processes import Result, outcome, run_apart
from graphkiln.tools.gpu_check.report import EXIT_STATUS, Report

_MINUTES = 7.5  # The default time limit. --tune and --sanitize each add as much again.
_REHEARSAL_MINUTES = 40
# A stage counts as hung after this share of the time limit. By default a check has 68 s, and an export or build 270 s.
_SHORT, _LONG = 0.15, 0.6
_MOST_WORKERS = 16  # Each may hold a CUDA context.


def check_gpu(options: Options, failures: Mapping[str, str] | None = None) -> tuple[int, dict[str, Any]]:
    """Return the exit status and the report. `failures` are the errors from compiling the extensions.

    The status is 1 if anything failed. Otherwise it is 3 if a promised check was left out or nothing ran on a GPU, and
    0 if all is well.
    """
    report = Report(options.out)
    report.machine, report.failures = to_json(diagnose(())), dict(failures or {})
    report.note(f"writing each result to {options.out} as it comes")
    for problem in (*report.machine["warnings"], *(f"{name}: {why}" for name, why in report.failures.items())):
        report.note(problem)
    with tidying_up(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _Visit(options, Path(scratch), report).run()
    report.finish()
    return EXIT_STATUS[report.status], report.as_json()


class _Visit:
    def __init__(self, options: Options, folder: Path, report: Report) -> None:
        self.options, self.report = options, report
        self._allow(_MINUTES)
        [(_, self.driver)] = self._apart([("machine:driver",)], _SHORT)
        report.rehearsal = self.driver.get("stand_in", False)
        self.setting = Setting(folder, options.artifacts, report.rehearsal)
        if report.rehearsal:
            self._allow(_REHEARSAL_MINUTES)
            report.note("this driver is the stand-in, so this is a rehearsal")
        self.backends: dict[str, Result] = {}
        self.built: dict[Check, Result] = {}

    def run(self) -> None:
        planned = rounds(self.options, self.setting.rehearsal)
        self.report.plan(checks := [check for each in planned for check in each])
        self._ask_backends(list(dict.fromkeys(check.backend for check in checks)))
        self._export(list(dict.fromkeys(check.network for check in checks if not self._obstacle(check))))
        for checks in planned:
            self._build([check for check in checks if check.step == "check" and not self._obstacle(check)])
            self._measure(checks)

    def _ask_backends(self, names: list[str]) -> None:
        known = {name: result for name in names if (result := self._without_asking(name))}
        asked = [name for name in names if name not in known]
        answers = self._apart([("machine:backend", name) for name in asked], _SHORT, together=True)
        self.backends |= known | {asked[k]: result for k, result in answers}
        self.report.machine["backends"] = {
            name: each | (outcome("ready") if each["status"] == "passed" else {})
            for name, each in self.backends.items()
        }

    def _without_asking(self, name: str) -> Result | None:
        gpu = name == RIVAL or BACKENDS[name].gpu
        if gpu and self.driver["status"] != "passed":
            return self.driver
        if problem := (gpu and self.driver["problem"]) or wheels.missing():
            return outcome("not run", problem)
        if gpu and self.setting.rehearsal and name != OURS:
            return outcome("passed") if name == RIVAL else outcome("not run", "it cannot run on the stand-in")
        return None

    def _export(self, networks: list[str]) -> None:
        calls = [("networks:export_network", self.setting, name) for name in networks]
        for k, result in self._apart(calls, _LONG, together=True):
            self.report.networks[networks[k]] = result
            self.report.note(f"exporting {networks[k]}: {result['reason'] or result['description']}")

    def _build(self, checks: list[Check]) -> None:
        if checks:
            self.report.note(f"building for {', '.join(dict.fromkeys(check.backend for check in checks))}")
        calls = [self._call("build", check) for check in checks]
        self.built |= {checks[k]: result for k, result in self._apart(calls, _LONG, together=True)}

    def _measure(self, checks: list[Check]) -> None:
        if checks[0].step in SANITIZERS:  # Sanitizers time nothing, so they may run in parallel.
            checks = [check for check in checks if self._can_run(check)]
            for k, result in self._apart([self._call("measure", check) for check in checks], _LONG, together=True):
                self.report.record(checks[k], result)
            return
        for check in checks:
            if check.step == "tune" and not self._obstacle(check):
                [(_, self.built[check])] = self._apart([self._call("tune", check)], _LONG)
            if self._can_run(check):
                [(_, result)] = self._apart(
                    [self._call("serve" if check.step == "serve" else "measure", check)], _SHORT
                )
                built = self.built.get(check, {})
                self.report.record(check, built | {"build_seconds": built.get("seconds")} | result)

    def _can_run(self, check: Check) -> bool:
        """Whether nothing stands in the check's way. If something does, it is recorded in the report."""
        if obstacle := self._obstacle(check):
            self.report.record(check, obstacle)
        return not obstacle

    def _obstacle(self, check: Check) -> Result | None:
        """The first failure among the things that the check needs: its backend, its export and its build."""
        backend = self.backends[check.backend]
        if (note := backend.get("precisions", {}).get(check.precision) or "").startswith("cannot run"):
            return outcome("not run", note)
        built = self.built.get(dataclasses.replace(check, step="check") if check.step in SANITIZERS else check)
        needs = backend, self.report.networks.get(check.network), built
        return next((each for each in needs if each and each["status"] != "passed"), None)

    def _call(self, function: str, check: Check) -> tuple[str, Setting, Check]:
        module = "rival" if check.backend == RIVAL else "sanitizer" if check.step in SANITIZERS else "backends"
        return f"{module}:{function}", self.setting, check

    def _allow(self, usual: float) -> None:
        """Set the deadline. A short --minutes leaves checks out, but does not make a sound one count as hung."""
        minutes = self.options.minutes or usual * (1 + self.options.tune + self.options.sanitize)
        self.seconds = 60 * max(usual, self.options.minutes or 0)
        self.deadline = self.report.started + 60 * minutes

    def _apart(
        self, calls: Sequence[tuple[Any, ...]], share: float, *, together: bool = False
    ) -> Iterator[tuple[int, Result]]:
        named = [(f"{__package__}.{function}", *arguments) for function, *arguments in calls]
        workers = min(usable_cores(), _MOST_WORKERS) if together else 1
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # Or a pool of compilers would start during a timing.
        if self.report.rehearsal:  # Trying the CPU's vector instructions takes Inductor longer than compiling does.
            environment["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
        return run_apart(named, workers, share * self.seconds, self.deadline, environment)
