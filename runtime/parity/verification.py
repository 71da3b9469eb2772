"""Parity on every backend and precision that can run here."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from graphkiln.runtime.backends import ALL, BACKENDS, NotRun, open_each
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import cpu_name
from graphkiln.runtime.backends.native.cuda.library import import_triton
from graphkiln.runtime.backends.native.packed.file import PackedFile, open_packed
from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.parity.audit import GOLDEN_CASES, Audit, audit
from graphkiln.runtime.parity.check import ParityReport, check_parity
from graphkiln.runtime.parity.failure import Failure
from graphkiln.runtime.parity.fingerprints import Fingerprints
from graphkiln.runtime.parity.packed import check_packed, open_each_packed
from graphkiln.runtime.parity.readings import other_readings
from graphkiln.runtime.parity.serving import note_report
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.schema import unknown
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.runtime.store.manifest import is_packed
from graphkiln.runtime.store.verdicts import EMULATION


@dataclass(frozen=True)
class Verification:
    """What `verify` found: `passed`, and all `failures`, each with a `message`.

    `results` has a `ParityReport` for each backend and precision that ran, and for each other one an entry
    with the status "not run" and a `reason`. `problems` names what was required and did not run. `audit` has the
    date, the hashes, the versions, the hardware and what was not checked.
    """

    bundle: str
    status: Literal["passed", "failed", "emulated"]
    results: tuple[ParityReport | NotRun, ...]
    problems: tuple[str, ...]  # Required checks that did not run, and an RDKit that reads molecules differently.
    audit: Audit | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def failures(self) -> tuple[Failure, ...]:
        ran = (result for result in self.results if isinstance(result, ParityReport))
        return (*map(Failure, self.problems), *(failure for result in ran for failure in result.failures))


def verify(
    path: str | os.PathLike[str],
    backend: str = ALL,
    *,
    threads: int | None = None,
    precision: str | None = None,
    engine_dir: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    require: str | Sequence[str] = (),
    emulate: bool = False,
    data: str | os.PathLike[str] | Sequence[object] | None = None,
    original: object = None,
    against: str | os.PathLike[str] | None = None,
) -> Verification:
    """Check a bundle or a packed file against its golden cases: by default on all that can run it here.

    What fails is refused by `load` on this kind of device, until it passes.
    It fails if a backend in `require` did not run. `budget` replaces the one that it was exported with.
    `emulate` runs native-cuda's kernels with no GPU; if they agree, the status is "emulated", never "passed".

    `data`, a file or a list of items, is checked in place of the golden cases. That needs PyTorch. For a bundle of your
    own module it needs that module too, as `original`.

    `against` is a bundle or a checkpoint whose answers count as right, in place of the original's. If `path` is a file
    that `graphkiln onnx` wrote, it is required, and is that file's bundle.
    """
    if data is not None and not (data := Path(data) if isinstance(data, str | os.PathLike) else list(data)):
        raise InputError("data holds no items; give at least one")
    bundle, file, other = open_to_verify(
        Path(path), None if against is None else Path(against), data=data, module=original
    )
    backends = backends_to_verify(bundle, backend, precision, threads, engine_dir, emulate=emulate, file=file)
    if data is None and original is None and other is None:
        return verify_each(bundle, backends, golden_check(bundle, budget), require, file=file)
    references = import_module("graphkiln.export.references")  # By name, since all else here works without PyTorch.
    check = references.check_against(bundle, other, data, ReadOptions(), budget, silent, original)
    return verify_each(bundle, backends, check, require, references.describe_reference(other, data), file=file)


def open_to_verify(path: Path, against: Path | None, **others: object) -> tuple[Bundle, Path | None, Path | None]:
    """Return the bundle, a single file to check in its place, and another model whose answers count as right.

    The last two may be None. `others` are further options that the user gave, which a packed file refuses.
    """
    if is_packed(path):
        (packed := open_packed(path)).allow(against=against, **others)
        return packed, path, None
    if path.suffix.lower() != ".onnx" or path.is_dir():
        return open_bundle(path), None, against
    if against is None:
        raise InputError(f"{path} holds no golden cases; give the bundle that it was written from, with --against")
    return open_bundle(against), path, None


def golden_check(bundle: Bundle, budget: float | None) -> Callable[[Backend], ParityReport]:
    if isinstance(bundle, PackedFile):
        bundle.allow(budget=budget)
        return check_packed
    cases, fingerprints = bundle.cases(), Fingerprints(bundle.path)

    def check(backend: Backend) -> ParityReport:
        report = check_parity(backend, cases, budget=budget, fingerprints=fingerprints)
        note_report(backend, report, budget)
        return report

    return check


def backends_to_verify(
    bundle: Bundle,
    name: str,
    precision: str | None,
    threads: int | None,
    engine_dir: str | os.PathLike[str] | None,
    *,
    emulate: bool = False,
    report: Report = silent,
    file: Path | None = None,
) -> Iterator[Backend | NotRun]:
    """Open each backend to check.

    "all" includes the emulation, since no CPU backend shows what a GPU makes of an fp16 or bf16 file.
    """
    if isinstance(bundle, PackedFile):
        bundle.allow(engine_dir=engine_dir, emulate=emulate)
        yield from open_each_packed(bundle, name, precision, threads)
        return
    if file:
        yield _single_file(bundle, file, name, precision, threads, emulate=emulate)
        return
    if emulate:
        yield from _interpreted(bundle, name, precision, report)
        return
    if name != EMULATION:
        yield from open_each(bundle, name, precision, threads, engine_dir)
    for chosen in [bundle.choose_precision(precision)] if precision else bundle.manifest.precisions:
        if name in (ALL, EMULATION) and chosen in ("fp16", "bf16"):
            try:
                from graphkiln.runtime.backends.onnxruntime.emulation import Emulation

                bundle.require_not_refused(EMULATION, chosen)
            except BackendUnavailable as error:
                yield NotRun(EMULATION, chosen, str(error))
            except ImportError:
                yield NotRun(EMULATION, chosen, "it needs the package onnx-ir; run pip install onnx-ir")
            else:
                yield Emulation(bundle, chosen, threads)


def _single_file(
    bundle: Bundle, file: Path, name: str, precision: str | None, threads: int | None, *, emulate: bool
) -> Backend:
    from graphkiln.runtime.backends.onnxruntime.single_file import SingleFileRunner

    if emulate or name not in (ALL, SingleFileRunner.name):
        raise InputError(f"one ONNX file is checked on {SingleFileRunner.name}; leave out --backend and --emulate")
    runner = SingleFileRunner(bundle, file, threads)
    if precision not in (None, runner.precision):
        raise InputError(f"{file} is in {runner.precision}, not {precision}; leave out --precision")
    return runner


def _interpreted(bundle: Bundle, name: str, precision: str | None, report: Report) -> Iterator[Backend]:
    if name != "native-cuda":
        raise InputError("--emulate runs the kernels of native-cuda; add --backend native-cuda")
    try:
        import_triton()
        from graphkiln.runtime.backends.native.cuda.interpreter import Interpreted

        Interpreted.check_precision(precision := bundle.choose_precision(precision))
        (backend := Interpreted(bundle, precision, None)).report = report
        yield backend
    except BackendUnavailable as error:
        raise BackendUnavailable(f"{name} cannot run: {error}") from None


def verify_each(
    bundle: Bundle,
    backends: Iterator[Backend | NotRun],
    check: Callable[[Backend], ParityReport],
    require: str | Sequence[str] = (),
    reference: str = GOLDEN_CASES,
    *,
    file: Path | None = None,
) -> Verification:
    required = [require] if isinstance(require, str) else require
    for name in required:
        if name not in (*BACKENDS, EMULATION):
            raise unknown("backend to require", name, BACKENDS)
    results: list[ParityReport | NotRun] = []
    identities = {}
    for backend in backends:
        if isinstance(backend, NotRun):
            results.append(backend)
        else:
            with closing(backend):
                results.append(check(backend))
                identities[backend.name] = ("an emulation", cpu_name()) if backend.emulated else backend.identify()

    precisions = dict.fromkeys(result.precision for result in results)
    ran = {(result.backend, result.precision) for result in results if isinstance(result, ParityReport)}
    reasons = {(result.backend, result.precision): result.reason for result in results if isinstance(result, NotRun)}
    emulated = {(result.backend, result.precision) for result in results if result.status == "emulated"}
    reasons |= dict.fromkeys(emulated, "it was only emulated")
    problems = [f"no backend ran {p}, so it was not checked" for p in precisions if p not in {p for _, p in ran}]
    problems += [] if results else ["no backend ran, so nothing was checked"]
    problems += [
        f"{name} is required, and did not run {p}: {reasons.get((name, p), '--backend left it out')}"
        for name in required
        for p in precisions
        if (name, p) not in ran - emulated
    ]
    problems += filter(None, [other_readings(bundle)])
    failed = problems or any(result.status == "failed" for result in results)
    status: Any = "failed" if failed else "emulated" if emulated else "passed"
    record = audit(bundle, reference, results, identities, file)
    return Verification(str(file or bundle.path), status, tuple(results), tuple(problems), record)
