"""Checks a new bundle on each backend that needs no build, in each precision."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import cpu_kind
from graphkiln.runtime.backends.gating import EMULATION, checker_of_files
from graphkiln.runtime.backends.native.cpu.backend import NativeCpu
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.backends.onnxruntime.emulation import Emulation
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, GraphkilnWarning
from graphkiln.runtime.parity.check import ParityReport, check_parity
from graphkiln.runtime.parity.comparison import measure_spread
from graphkiln.runtime.parity.fingerprints import Fingerprints
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.store.verdicts import Verdict


def gate(
    bundle: Bundle, private: Sequence[Case], report: Report
) -> tuple[tuple[ParityReport, ...], tuple[Verdict, ...]]:
    """fp32 must pass on all, and a lower precision on one at least. `private` cases are checked, but not stored."""
    cases, fingerprints = bundle.cases(), Fingerprints(bundle.path, recording=True)
    reports, verdicts, precisions = list[ParityReport](), list[Verdict](), bundle.manifest.precisions
    for k, precision in enumerate(precisions):
        report(f"verifying {precision}", k, len(precisions))
        failed: list[ParityReport] = []
        for backend in _backends(bundle, precision):
            with closing(backend):
                found = [check_parity(backend, private, measure_spread(bundle.codec, private))] if private else []
                found.append(check_parity(backend, cases, fingerprints=fingerprints))
            reports += found
            failed += [each for each in found if not each.passed][:1]
            verdicts.append(_verdict(found))
        if len(failed) == sum(each.precision == precision for each in verdicts) or (failed and precision == "fp32"):
            raise CheckFailed("\n".join(each.complaint("so no bundle was written") for each in failed))
    for verdict in verdicts:
        if not verdict.passed:
            who = "the ONNX files" if verdict.backend == checker_of_files(verdict.precision) else verdict.backend
            note = f"{verdict.precision} will not be served from {who}, where parity failed: {verdict.reason}"
            warnings.warn(note, GraphkilnWarning, stacklevel=3)
    fingerprints.save()
    return tuple(reports), tuple(verdicts)


def _verdict(found: Sequence[ParityReport]) -> Verdict:
    """A failure names its case, and nothing of a private one may leave with the bundle. The stored ones come last."""
    stored, passed = found[-1], all(each.passed for each in found)
    reason = "" if passed else str(stored.failures[0]) if stored.failures else "it failed on the data"
    return Verdict(stored.backend, stored.precision, cpu_kind(), passed, reason)


def _backends(bundle: Bundle, precision: str) -> Iterator[Backend]:
    """The one that checks the ONNX files; and our own kernels, if there are any for this bundle."""
    yield (Emulation if checker_of_files(precision) == EMULATION else OnnxRuntimeCpu)(bundle, precision, None)
    with suppress(BackendUnavailable):
        NativeCpu.check()
        NativeCpu.check_precision(precision)
        yield NativeCpu(bundle, precision, None)
