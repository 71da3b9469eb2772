"""What a bundle's verdicts allow here. Each backend has its own arithmetic for a lower precision, and so has each
kind of CPU. A bundle without verdicts was written only if all its backends passed, and allows them all."""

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


def has_passed_here(bundle: Bundle, backend: str, precision: str) -> bool:
    if precision == "fp32" or not bundle.manifest.verdicts:
        return True
    known = (*bundle.manifest.verdicts, *read_notes(bundle.path, bundle.digest))
    here = [each for each in known if (each.backend, each.precision, each.cpu) == (backend, precision, cpu_kind())]
    return bool(here) and here[-1].passed


def note_verdict(bundle: Bundle, backend: str, precision: str, passed: bool) -> None:
    """Only where it is news."""
    if precision != "fp32" and bundle.manifest.verdicts and passed != has_passed_here(bundle, backend, precision):
        found = Verdict(backend, precision, cpu_kind(), passed)
        write_notes(bundle.path, bundle.digest, [*read_notes(bundle.path, bundle.digest), found])
