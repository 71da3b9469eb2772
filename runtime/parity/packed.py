"""Parity for a packed file. The library does the check, and this words its result as for a bundle."""

from collections.abc import Iterator
from typing import Any

from graphkiln.runtime.backends import ALL, NotRun
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.native.packed.backend import PACKED_BACKENDS, Packed
from graphkiln.runtime.backends.native.packed.file import PackedFile
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.failure import Failure
from graphkiln.runtime.parity.weights import WeightCheck


class _Checksummed(WeightCheck):
    def __str__(self) -> str:
        return "by its checksum, the file is what `pack` wrote after it had checked the weights"


def open_each_packed(
    file: PackedFile, name: str, precision: str | None, threads: int | None
) -> Iterator[Backend | NotRun]:
    for each in PACKED_BACKENDS if name == ALL else [name]:
        try:
            yield Packed(file, each, precision, threads, to_verify=True)
        except BackendUnavailable as error:
            if name != ALL:
                raise
            yield NotRun(each, file.choose_precision(precision), str(error).removeprefix(f"{file.path}: "))


def check_packed(backend: Any) -> ParityReport:
    about, (errors, complaint) = backend.bundle.about, backend.verified()
    return ParityReport(
        backend=backend.name,
        precision=backend.precision,
        status="failed" if complaint else "emulated" if backend.emulated else "passed",
        criterion=about.criterion,
        cases=len(errors),
        buckets=0,
        max_error=float(errors[:, 0].max()),
        mean_error=float(errors[list(about.typical), 1].mean()),
        agreement=None,
        task_errors={},
        failures=(Failure(complaint),) if complaint else (),
        bucket_errors={},
        case_errors=tuple(errors[:, 0].tolist()),
        weights=_Checksummed(0, (), ()) if about.weights_checked else None,
    )
