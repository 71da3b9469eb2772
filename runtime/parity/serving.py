"""Decides whether a backend may serve.

One that has failed on this kind of device is refused. One that has not passed here yet is first tried on a few cases.
"""

import os
import time
from pathlib import Path

import numpy as np

from graphkiln.runtime.backends import BACKENDS, open_chosen
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import cpu_kind
from graphkiln.runtime.backends.cuda.presence import gpu_kind, is_stand_in
from graphkiln.runtime.backends.native.packed.backend import Packed
from graphkiln.runtime.backends.native.packed.file import PackedFile, open_packed
from graphkiln.runtime.errors import PassedOver
from graphkiln.runtime.parity.audit import installed
from graphkiln.runtime.parity.check import ParityReport, deviations
from graphkiln.runtime.parity.criteria import first_complaint
from graphkiln.runtime.parity.readings import require_same_readings
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.runtime.store.manifest import NAME, is_packed, sha256
from graphkiln.runtime.store.notes import Note, read_notes, write_note

FEW_CASES = 4


def open_to_serve(path: str | os.PathLike[str]) -> Bundle:
    """A bundle, or a packed file."""
    return open_packed(path) if is_packed(Path(path)) else open_bundle(path)


def open_backend(
    bundle: Bundle,
    name: str,
    precision: str | None,
    threads: int | None,
    engine_dir: str | os.PathLike[str] | None = None,
) -> Backend:
    require_same_readings(bundle)
    if isinstance(bundle, PackedFile):
        bundle.allow(engine_dir=engine_dir)
        return Packed(bundle, name, precision, threads)
    return open_chosen(bundle, name, precision, threads, engine_dir, _admit)


def note_report(backend: Backend, report: ParityReport, budget: float | None = None, *, on_data: bool = False) -> None:
    """Record the report's verdict, for `load` to find.

    An emulation is not recorded, since it says nothing about any device. The stand-in for a GPU is recorded as its own
    kind of device. Under another budget, a verdict counts only if the bundle's budget would give the same.
    """
    looser = 0.0 if budget is None else budget - backend.bundle.manifest.budget
    settled = looser <= 0 if not report.failures else looser >= 0 or any(each.case for each in report.failures)
    if settled and backend.name in BACKENDS and not backend.file and (not backend.emulated or is_stand_in()):
        write_note(backend.bundle, _note(backend, report.anonymous_reason, on_data=on_data))


def _admit(backend: Backend) -> None:
    bundle, passed = backend.bundle, _note(backend, "")
    here = backend.name, backend.precision, passed.cpu
    where = f"in {backend.precision} on this kind of {'GPU' if BACKENDS[backend.name].gpu else 'CPU'}"
    notes = [note for note in read_notes(bundle) if (note.backend, note.precision, note.cpu) == here]
    for note in notes:
        if not note.passed:
            raise PassedOver(
                f"graphkiln verify failed it {where} ({note.reason}); use another backend or precision, or mend the "
                f"cause and run graphkiln verify{' --data' * note.on_data} again"
            )
    if any(note.software == passed.software for note in notes):
        return
    cases, spread = bundle.cases(FEW_CASES), np.array(bundle.manifest.spread)
    found = deviations(backend, cases, spread) + deviations(backend, cases[:1], spread)  # One item has its own path.
    if complaint := first_complaint(backend.precision, found):
        raise PassedOver(f"it answers golden cases wrongly {where} ({complaint}); use another backend or precision")
    write_note(bundle, passed)
    backend.forget()  # Real items may need other buckets.


def _note(backend: Backend, failure: str, *, on_data: bool = False) -> Note:
    entry = BACKENDS[backend.name]
    install = installed(["graphkiln"]), Path(__file__).stat().st_mtime_ns  # Two commits may have one version.
    software = [install, backend.identify(), entry.builder and sha256(backend.engines / NAME)]
    device = gpu_kind() if entry.gpu else cpu_kind()
    return Note(backend.name, backend.precision, device, not failure, failure, repr(software), on_data, time.time())
