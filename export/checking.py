"""Checks a new bundle on each backend that needs no build, in each precision."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import cpu_kind
from graphkiln.runtime.backends.native.cpu.backend import NativeCpu
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.backends.onnxruntime.emulation import Emulation
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, GraphkilnWarning
from graphkiln.runtime.parity.check import ParityReport, check_parity, deviations
from graphkiln.runtime.parity.fingerprints import Fingerprints
from graphkiln.runtime.parity.readings import require_same_readings
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import GOLDEN, Bundle
from graphkiln.runtime.store.golden import Case, write_cases
from graphkiln.runtime.store.verdicts import EMULATION, Verdict, checker_of_files


def check_new_bundle(
    bundle: Bundle, private: Sequence[Case], trials: Sequence[Case], report: Report
) -> tuple[tuple[ParityReport, ...], tuple[Verdict, ...]]:
    """Check parity. fp32 must pass on every backend, and a lower precision on at least one.

    `private` cases are checked but not stored. They decide whether a lower precision passes. Its rounding error on each
    stored case is then recorded, for `verify` to compare with.

    `trials` are items of every size for a user's module. They test the masks, and are checked in fp32.
    """
    require_same_readings(bundle)
    cases, fingerprints = bundle.cases(), Fingerprints(bundle.path, recording=True)
    reports, precisions = list[ParityReport](), bundle.manifest.precisions
    for k, precision in enumerate(precisions):
        report(f"verifying {precision}", k, len(precisions))
        with ExitStack() as stack:
            backends = [stack.enter_context(closing(backend)) for backend in new_backends(bundle, precision)]
            unstored = [*(private or cases), *trials] if trials and precision == "fp32" else private
            on_data = {each: check_parity(each, unstored, every_bucket=False) for each in backends if unstored}
            sound = [each for each in backends if not unstored or on_data[each].passed]
            if private and sound and precision != "fp32":
                cases = _with_rounding(cases, sound)
                write_cases(bundle.path / GOLDEN, bundle.codec, cases)
            stored = {each: check_parity(each, cases, fingerprints=fingerprints) for each in sound}
        reports += (found := [_merged(on_data.get(each), stored.get(each)) for each in backends])
        failed = [each for each in found if not each.passed]
        if len(failed) == len(found) or (failed and precision == "fp32"):
            raise CheckFailed("\n".join(each.complaint("so no bundle was written") for each in failed))
    verdicts = [Verdict(r.backend, r.precision, cpu_kind(), r.passed, r.anonymous_reason) for r in reports]
    for verdict in verdicts:
        if not verdict.passed:
            who = "the ONNX files" if verdict.backend == checker_of_files(verdict.precision) else verdict.backend
            note = f"{verdict.precision} will not be served from {who}, where parity failed: {verdict.reason}"
            warnings.warn(note, GraphkilnWarning, stacklevel=3)
    fingerprints.save()
    return tuple(reports), tuple(verdicts)


def _with_rounding(cases: Sequence[Case], backends: Sequence[Backend]) -> list[Case]:
    """Record each case's mean error in this precision. NaN or infinity is not recorded, so that case will fail."""
    bundle, precision = backends[0].bundle, backends[0].precision
    errors = [[d.errors.mean() for d in deviations(each, cases, np.array(bundle.manifest.spread))] for each in backends]
    worst = np.nan_to_num(errors, posinf=0).max(axis=0)
    return [
        replace(case, rounding=case.rounding | {precision: float(f"{error:.3g}")})
        for case, error in zip(cases, worst, strict=True)
    ]


def _merged(on_data: ParityReport | None, stored: ParityReport | None) -> ParityReport:
    """Join the reports on the user's data and on the stored cases. The criterion and means come from the data."""
    if not on_data or not stored:
        return next(filter(None, (on_data, stored)))
    return replace(
        on_data,
        status=stored.status,
        cases=on_data.cases + stored.cases,
        buckets=stored.buckets,
        max_error=max(on_data.max_error, stored.max_error),
        failures=stored.failures,
        bucket_errors=stored.bucket_errors,
        case_errors=on_data.case_errors + stored.case_errors,
        weights=stored.weights,
    )


def new_backends(bundle: Bundle, precision: str) -> Iterator[Backend]:
    """The backend that checks the ONNX files, and then native-cpu if it can run this bundle."""
    yield (Emulation if checker_of_files(precision) == EMULATION else OnnxRuntimeCpu)(bundle, precision, None)
    with suppress(BackendUnavailable):
        NativeCpu.check()
        NativeCpu.check_precision(precision)
        yield NativeCpu(bundle, precision, None)
