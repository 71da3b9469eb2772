"""What a bundle's verdicts allow here. Each backend has its own arithmetic for a lower precision, and so has each
kind of CPU. A bundle without verdicts was written only if all its backends passed, and allows them all."""

from collections.abc import Sequence

from graphkiln.runtime.backends.cpu import cpu_kind
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.verdicts import Verdict, read_notes, write_notes

EMULATION = "emulation"


def checker_of_files(precision: str) -> str:
    """The backend on which `export` checks the ONNX files."""
    return EMULATION if precision in ("fp16", "bf16") else "onnxruntime-cpu"


def require_not_refused(bundle: Bundle, backend: str, precision: str) -> None:
    own = [each for each in bundle.manifest.verdicts if each.precision == precision]
    for verdict in own:
        if verdict.backend == backend and not verdict.passed:
            others = " or ".join(each.backend for each in own if each.passed).replace(EMULATION, "a GPU backend")
            what = "the ONNX files" if backend == checker_of_files(precision) else "it"
            raise BackendUnavailable(f"export refused {what} in {precision} ({verdict.reason}); use {others}")


def require_not_failed_here(bundle: Bundle, backend: str, precision: str) -> None:
    if failure := failure_here(bundle, backend, precision):
        raise BackendUnavailable(
            f"graphkiln verify failed it in {precision} on this kind of CPU ({failure.reason}); "
            "use another backend or precision, or export the bundle on this CPU"
        )


def failure_here(bundle: Bundle, backend: str, precision: str) -> Verdict | None:
    """One that `verify` has noted, and no later pass has undone."""
    noted = _latest_here(read_notes(bundle.path, bundle.digest), backend, precision)
    return noted if noted and not noted.passed else None


def has_passed_here(bundle: Bundle, backend: str, precision: str) -> bool:
    if precision == "fp32" or not bundle.manifest.verdicts:
        return True
    latest = _latest_here((*bundle.manifest.verdicts, *read_notes(bundle.path, bundle.digest)), backend, precision)
    return latest is not None and latest.passed


def note_verdict(bundle: Bundle, backend: str, precision: str, passed: bool, reason: str) -> None:
    """Only where it is news."""
    if precision == "fp32" or not bundle.manifest.verdicts:
        return
    notes = read_notes(bundle.path, bundle.digest)
    latest = _latest_here((*bundle.manifest.verdicts, *notes), backend, precision)
    if latest is None or latest.passed != passed:
        write_notes(bundle.path, bundle.digest, [*notes, Verdict(backend, precision, cpu_kind(), passed, reason)])


def _latest_here(verdicts: Sequence[Verdict], backend: str, precision: str) -> Verdict | None:
    here = backend, precision, cpu_kind()
    return next((each for each in reversed(verdicts) if (each.backend, each.precision, each.cpu) == here), None)
