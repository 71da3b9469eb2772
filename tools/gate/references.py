"""What `verify` compares a bundle with, when that is not its golden cases."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.model import load, stream
from graphkiln.runtime.parity.check import ParityReport, check_parity
from graphkiln.runtime.parity.comparison import measure_spread
from graphkiln.runtime.parity.fingerprints import Fingerprints
from graphkiln.runtime.parity.serving import note_report
from graphkiln.runtime.progress import Report
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.store.manifest import NAME, kind_of, sha256
from graphkiln.runtime.tasks.codec import Codec, names_in_answer
from graphkiln.runtime.tasks.decoding.codec import SumProductCodec


def check_against(
    bundle: Bundle, other: Path | None, data: Path | None, options: ReadOptions, budget: float | None, report: Report
) -> Callable[[Backend], ParityReport]:
    """On the items of `data` or the golden ones, against the answers of `other` or of the bundle's own original."""
    cases = bundle.cases()
    if data:
        from graphkiln.export.cases.choice import CASES_FOR_A_BUDGET
        from graphkiln.train.checkpoint import read_task

        records = read_task(bundle.path).examples(data, options, CASES_FOR_A_BUDGET)
        own = [Case(r.id if isinstance(r.id, str) else f"item {r.id}", r.item, np.zeros(0), r.target) for r in records]
        cases = own + [case for case in cases if case.edge]
    answer = _bundles_answers if other and kind_of(other) == "bundle" else _originals_answers
    codec, outputs = answer(other or bundle.path, bundle, cases, report)
    answered = zip(cases, outputs, strict=True)
    cases = [dataclasses.replace(case, expected=x, names=names_in_answer(codec, x)) for case, x in answered]
    spread = np.array(bundle.manifest.spread)
    if not cases[0].invented:
        spread = np.maximum(spread, measure_spread(bundle.codec, cases))
    # An item that no backend could pass is known by the network that has answered it.
    if not other or (isinstance(codec, SumProductCodec) and (data or kind_of(other) != "bundle")):
        cases = _steady(other or bundle.path, codec, cases, spread)
    fingerprints = Fingerprints(bundle.path)
    if data:  # Those are of the golden cases.
        from graphkiln.tools.gate.blocks import OriginalBlocks

        fingerprints = OriginalBlocks(bundle, cases)

    def check(backend: Backend) -> ParityReport:
        found = check_parity(backend, cases, spread, budget, fingerprints)
        if not other:  # Another model's answers say nothing against the backend.
            note_report(backend, found, budget, on_data=True)
        return found

    return check


def describe_reference(other: Path | None, data: Path | None) -> str:
    whose = f"{other} (its manifest.json has the SHA-256 {sha256(other / NAME)})" if other else "the original"
    return f"the answers of {whose} on {f'{data} and the edge cases' if data else 'the golden cases'}"


def _bundles_answers(path: Path, bundle: Bundle, cases: list[Case], report: Report) -> tuple[Codec, list[np.ndarray]]:
    """As it would serve them, in fp32 if it has that."""
    other = open_bundle(path)
    _require_alike(other.codec, path, bundle)
    with load(path, precision="fp32" if "fp32" in other.manifest.precisions else None) as model:
        records = (Record(case.item, place=f"{path}, on case {case.name}") for case in cases)
        return other.codec, [outputs for _, outputs in stream(model, records)]


def _originals_answers(path: Path, bundle: Bundle, cases: list[Case], report: Report) -> tuple[Codec, list[np.ndarray]]:
    from graphkiln.export.cases.choice import make_cases
    from graphkiln.train.checkpoint import read_checkpoint

    checkpoint = read_checkpoint(path)
    if checkpoint.task.codec.name == bundle.codec.name:
        checkpoint = dataclasses.replace(checkpoint, task=checkpoint.task.adopt(bundle.codec))
    _require_alike(checkpoint.task.codec, path, bundle)
    records = [Record(case.item, place=f"{path}, on case {case.name}") for case in cases]
    return checkpoint.task.codec, [case.expected for case in make_cases(checkpoint, records, [], report)]


def _steady(path: Path, codec: Codec, cases: list[Case], spread: np.ndarray) -> list[Case]:
    from graphkiln.export.cases.steadiness import steady
    from graphkiln.train.checkpoint import read_checkpoint

    checkpoint = read_checkpoint(path)
    checkpoint = dataclasses.replace(checkpoint, task=checkpoint.task.adopt(codec))
    return steady(checkpoint, [dataclasses.replace(case, held="outputs") for case in cases], spread, extend=False)


def _require_alike(theirs: Codec, path: Path, bundle: Bundle) -> None:
    described = [f"{codec.name} with outputs {list(codec.output.axes)}" for codec in (theirs, bundle.codec)]
    if len(set(described)) > 1:
        raise InputError(f"{path} is {described[0]}, and {bundle.path} is {described[1]}; compare two of a kind")
