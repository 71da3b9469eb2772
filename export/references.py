"""What `verify` compares a bundle with, when that is not its golden cases."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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
from graphkiln.runtime.tasks.modules.codec import TensorCodec


def check_against(
    bundle: Bundle,
    other: Path | None,
    data: Path | Sequence[Any] | None,
    options: ReadOptions,
    budget: float | None,
    report: Report,
    module: object = None,
) -> Callable[[Backend], ParityReport]:
    """A check on the items of `data`, or else the golden cases. `other` answers them, or else the original."""
    cases, original = bundle.cases(), None
    if other and module is not None:
        raise InputError("give either --against or --module, since each is an original to compare with")
    if data:
        records = _records(bundle, data, options)
        own = [Case(r.id if isinstance(r.id, str) else f"item {r.id}", r.item, np.zeros(0), r.target) for r in records]
        cases = own + [case for case in cases if case.edge]
    if other and kind_of(other) == "bundle":
        codec, outputs = _bundles_answers(other, bundle, cases)
    else:
        original = _original(bundle, other, module)
        codec, outputs = original.task.codec, _originals_answers(original, other or bundle.path, cases, report)
    answered = zip(cases, outputs, strict=True)
    cases = [dataclasses.replace(case, expected=x, names=names_in_answer(codec, x)) for case, x in answered]
    spread = np.array(bundle.manifest.spread)
    if not cases[0].invented:
        spread = np.maximum(spread, measure_spread(bundle.codec, cases))
    # An item that no backend could pass is known by the network that has answered it.
    if not other or (isinstance(codec, SumProductCodec) and (data or kind_of(other) != "bundle")):
        cases = _steady(original or _original(bundle, other, None, codec), cases, spread)
    fingerprints = Fingerprints(bundle.path)
    if data or module is not None:  # Those are of the golden cases, and of the module that was exported.
        from graphkiln.export.original_blocks import OriginalBlocks

        fingerprints = OriginalBlocks(bundle, cases, None if other else original)

    def check(backend: Backend) -> ParityReport:
        found = check_parity(backend, cases, spread, budget, fingerprints)
        if not other and (found.passed or module is None):  # Another model's answers say nothing against the backend.
            note_report(backend, found, budget, on_data=True)
        return found

    return check


def describe_reference(other: Path | None, data: Path | Sequence[Any] | None) -> str:
    whose = f"{other} (its manifest.json has the SHA-256 {sha256(other / NAME)})" if other else "the original"
    items = data if isinstance(data, Path) else f"{len(data or ())} items"
    return f"the answers of {whose} on {f'{items} and the edge cases' if data else 'the golden cases'}"


def _records(bundle: Bundle, data: Path | Sequence[Any], options: ReadOptions) -> list[Record]:
    from graphkiln.export.cases.choice import CASES_FOR_A_BUDGET
    from graphkiln.export.module import accepted
    from graphkiln.train.checkpoint import read_task

    task = read_task(bundle.path)
    return task.examples(data, options, CASES_FOR_A_BUDGET) if isinstance(data, Path) else accepted(task, data)


def _bundles_answers(path: Path, bundle: Bundle, cases: list[Case]) -> tuple[Codec, list[np.ndarray]]:
    """The other bundle's answers as it would serve them, in fp32 if it holds that."""
    other = open_bundle(path)
    _require_alike(other.codec, path, bundle)
    with load(path, precision="fp32" if "fp32" in other.manifest.precisions else None) as model:
        records = (Record(case.item, place=f"{path}, on case {case.name}") for case in cases)
        return other.codec, [outputs for _, outputs in stream(model, records)]


def _original(bundle: Bundle, other: Path | None, module: object, codec: Codec | None = None) -> Any:
    from graphkiln.export.reopening import original_of
    from graphkiln.train.checkpoint import read_checkpoint

    if not other:
        return original_of(bundle, module)
    if (checkpoint := read_checkpoint(other)).task.codec.name == bundle.codec.name:
        checkpoint = dataclasses.replace(checkpoint, task=checkpoint.task.adopt(codec or bundle.codec))
    _require_alike(checkpoint.task.codec, other, bundle)
    return checkpoint


def _originals_answers(checkpoint: Any, path: Path, cases: list[Case], report: Report) -> list[np.ndarray]:
    from graphkiln.export.cases.choice import make_cases

    records = [Record(case.item, place=f"{path}, on case {case.name}") for case in cases]
    return [case.expected for case in make_cases(checkpoint, records, [], report)]


def _steady(checkpoint: Any, cases: list[Case], spread: np.ndarray) -> list[Case]:
    from graphkiln.export.cases.steadiness import steady

    return steady(checkpoint, [dataclasses.replace(case, held="outputs") for case in cases], spread, extend=False)


def _require_alike(theirs: Codec, path: Path, bundle: Bundle) -> None:
    def shapes(codec: Codec) -> Any:
        return (
            [leaf.dims for leaf in (*codec.inputs, *codec.outputs)]
            if isinstance(codec, TensorCodec)
            else list(codec.output.axes)
        )

    described = [f"{codec.name} with outputs {shapes(codec)}" for codec in (theirs, bundle.codec)]
    if len(set(described)) > 1:
        raise InputError(f"{path} is {described[0]}, and {bundle.path} is {described[1]}; compare two of a kind")
