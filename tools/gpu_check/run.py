"""The order of the checks, and the report. Each runs in a process of its own, so that a crash or a hang ends only it.

PyTorch for CUDA, Triton and NumPy are enough for the first ones. Whatever needs more is skipped, with the reason.
"""

import json
import multiprocessing
import pkgutil
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphkiln.runtime.backends import BACKENDS
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.engines import CannotBuild
from graphkiln.tools.diagnosis import diagnose
from graphkiln.tools.plain import to_json

REPORT = Path("gpu-report.json")
PPGN, DECODER = "PPGN 3 x 400, untrained", "decoder"
_SECONDS = 450  # For all checks together.
_MOST_FOR_ONE = 150
_ALONE = "python -m graphkiln.tools.gpu_check --backend NAME"
_TO_EXPORT = "torch", "safetensors", "msgspec", "onnx", "onnx_ir", "onnxscript", "onnxruntime"


def check_gpu(out: Path, decoder: Path | None = None, only: Sequence[str] = ()) -> tuple[int, dict[str, Any]]:
    """The exit status: 0 if all that ran passed, 1 if any failed, 3 if nothing ran on a GPU. And the report."""
    with tempfile.TemporaryDirectory() as scratch:
        visit = _Visit(out, Path(scratch), decoder, only)
        chosen = [name for name, entry in BACKENDS.items() if (name in only if only else entry.gpu)]
        others = [name for name in chosen if name != "native-cuda"]
        slow = [name for name in others if name.startswith("inductor")]  # They compile for a minute or more.
        quick = [name for name in others if name not in slow]
        for precision in ("fp32", "bf16") if "native-cuda" in chosen else ():
            visit.check(PPGN, "native-cuda", precision)
        for work, names, precisions in (
            (PPGN, quick, ["fp32"]),
            (DECODER, quick, ["fp32", "bf16"]),
            (PPGN, slow, ["fp32"]),
        ):
            for precision in precisions:
                for name in names:
                    visit.check(work, name, precision)
        visit.benchmark(PPGN)
        for name in slow:
            visit.check(DECODER, name, "fp32")
        visit.benchmark(DECODER)

    works = visit.report["work"].values()
    results = [result for work in works for result in work["backends"]]
    failed = any(result["status"] == "failed" for result in results) or any("error" in work for work in works)
    on_gpu = any(result["status"] == "passed" and BACKENDS[result["backend"]].gpu for result in results)
    visit.report["status"] = "failed" if failed else "passed" if on_gpu else "no GPU backend ran"
    visit.note(f"wrote {out}: {visit.report['status']}")
    return 1 if failed else 0 if on_gpu else 3, visit.report


class _Visit:
    def __init__(self, out: Path, folder: Path, decoder: Path | None, only: Sequence[str]) -> None:
        self.out, self.folder, self.decoder, self.started = out, folder, decoder, time.monotonic()
        self.most = _SECONDS if len(only) == 1 else _MOST_FOR_ONE
        self._diagnoses: dict[str, dict[str, Any]] = {}
        work: dict[str, Any] = {PPGN: {"backends": []}, DECODER: {"backends": []}}
        self.report: dict[str, Any] = {"status": "unfinished", "machine": to_json(diagnose(())), "work": work}
        self._exports: dict[str, dict[str, Any]] = {}
        self.note(f"writing each result to {out} as it comes")

    def check(self, work: str, backend: str, precision: str) -> None:
        if obstacle := self._obstacle(backend, precision):
            result = obstacle
        elif backend == "native-cuda":
            result = self._apart("check_in_memory", self.folder, precision)
        elif (result := self._exported(work))["status"] == "passed":
            result = self._apart("check_exported", self.folder / f"{work}.kiln", backend, precision)
        self.report["work"][work]["backends"].append({"backend": backend, "precision": precision} | result)
        speed = (
            "; {p50_us:.0f} µs a call, {items_per_second:,.0f} a second".format(**result) if "p50_us" in result else ""
        )
        self.note(f"{work}, {backend}, {precision}: {result['status']}{speed}; {result['reason'] or ''}".rstrip("; "))

    def benchmark(self, work: str) -> None:
        """Those that passed in fp32, beside PyTorch on the GPU, in one process."""
        own = self.report["work"][work]
        sound = [
            each["backend"] for each in own["backends"] if (each["status"], each["precision"]) == ("passed", "fp32")
        ]
        if not sound:
            return
        if (result := self._exported(work))["status"] == "passed":
            result = self._apart("time_beside_pytorch", self.folder / f"{work}.kiln", sound)
        if result["status"] == "passed":
            own["benchmark"] = result["benchmark"]
            for row in own["benchmark"]["results"]:
                self.note(f"{work}, {row['name']}: {1000 * row['p50_ms']:.0f} µs a call")
        else:
            own["error" if result["status"] == "failed" else "skipped"] = f"the benchmark: {result['reason']}"
            self.note(f"{work}, the benchmark: {result['status']}; {result['reason']}")

    def _obstacle(self, backend: str, precision: str) -> dict[str, Any] | None:
        """The result of a check that cannot start."""
        if backend not in self._diagnoses:  # Even this starts its library, which may crash.
            self._diagnoses[backend] = self._apart("graphkiln.tools.diagnosis:diagnose", [backend])
            self.report["machine"]["backends"] += self._diagnoses[backend].get("backends", [])
        if (diagnosis := self._diagnoses[backend])["status"] != "passed":
            return diagnosis
        [state] = diagnosis["backends"]
        reason = state["problem"] or state["precisions"][precision] or _missing("torch")
        return {"status": "not run", "reason": reason} if reason else None

    def _exported(self, work: str) -> dict[str, Any]:
        if work == DECODER and not (self.decoder and self.decoder.exists()):
            return {"status": "not run", "reason": "it needs the checkout's artifacts/ldpc"}
        if reason := _missing(*_TO_EXPORT):
            return {"status": "not run", "reason": reason}
        if work not in self._exports:
            self.note(f"exporting the {work}")
            checkpoint = self.decoder if work == DECODER else None
            self._exports[work] = self._apart("export_work", checkpoint, self.folder / f"{work}.kiln")
        return self._exports[work]

    def _apart(self, stage: str, *arguments: Any) -> dict[str, Any]:
        seconds = min(self.most, left := self.started + _SECONDS - time.monotonic())
        if left < 10:
            return {"status": "not run", "reason": f"the time was up; run {_ALONE}"}
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        (process := context.Process(target=_run_stage, args=(theirs, stage, *arguments))).start()
        theirs.close()
        try:
            if not ours.poll(seconds):
                status = "failed" if seconds >= _MOST_FOR_ONE else "not run"
                return {"status": status, "reason": f"it was stopped after {seconds:.0f} s"}
            return dict(ours.recv())
        except EOFError:
            process.join()
            return {"status": "failed", "reason": f"its process died with status {process.exitcode}"}
        finally:
            process.kill()
            process.join()

    def note(self, text: str) -> None:
        with publish(self.out, force=True, folder=False) as draft:
            draft.write_text(json.dumps(self.report, indent=2))
        print(f"[{time.monotonic() - self.started:4.0f} s] {text}", file=sys.stderr, flush=True)


def _missing(*packages: str) -> str | None:
    absent = [name for name in packages if find_spec(name) is None]
    return f"it needs {', '.join(absent)}; in the checkout, run pip install '.[train]'" if absent else None


def _run_stage(pipe: Any, stage: str, *arguments: Any) -> None:
    try:
        found = pkgutil.resolve_name(stage if ":" in stage else f"{__package__}.stages:{stage}")(*arguments)
        pipe.send({"status": "passed", "reason": None} | to_json(found))
    except CannotBuild as error:
        pipe.send({"status": "not run", "reason": str(error)})
    except Exception as error:
        pipe.send({"status": "failed", "reason": f"{type(error).__name__}: {error}"})
