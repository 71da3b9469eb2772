"""The golden cases and their criteria, as runtime/library/parity.h takes them.

The library knows no task's measures. It gets rules, each of which limits one measure on some of the cases.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.native.packed.items import stored_item
from graphkiln.runtime.parity import criteria
from graphkiln.runtime.parity.check import deviations
from graphkiln.runtime.parity.comparison import unit_of
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case

Measure = IntEnum("Measure", "LARGEST_ERROR MEAN_ERROR FLIPPED WRONG_BITS WRONG_WORDS", start=0)
Rule = tuple[Measure, Sequence[int], float]


def described_cases(backend: Backend, cases: Sequence[Case], *, few: bool) -> dict[str, Any]:
    """Describe the cases and their rules for the file. `backend` is native-cpu, which has passed them."""
    bundle = backend.bundle
    rules = _of_fp32(bundle, cases, few=few) if backend.precision == "fp32" else _of_rounding(backend, cases, few=few)
    return {
        "cases": [_described(bundle, case) for case in cases],
        "rules": [
            {"measure": x, "cases": np.array(own, np.int32), "limit": float(most)} for x, own, most in rules if own
        ],
    }


def criterion_of(precision: str, bundles: str) -> str:
    """The packed file's criterion, derived from the bundle's."""
    return bundles if precision == "fp32" else criteria.AS_AT_EXPORT_RULE


def _described(bundle: Bundle, case: Case) -> dict[str, Any]:
    """A case that is not held to its outputs has no unit in which they could be wrong."""
    codec, iterates = bundle.codec, case.target is not None and getattr(bundle.codec, "stops", False)
    unit = unit_of(codec, np.array(bundle.manifest.spread), case) if case.held == "outputs" else np.inf
    return {
        "name": case.name,
        "item": stored_item(codec, codec.accept(case.item))[0],
        "expected": case.expected.astype(np.float64),
        "unit": np.asarray(unit, np.float64),
        "sent": np.array(case.target, np.uint8) if iterates else None,
    }


def _of_fp32(bundle: Bundle, cases: Sequence[Case], *, few: bool) -> Iterator[Rule]:
    """Within the tolerance, no decision can flip that is not too close to call."""
    yield Measure.LARGEST_ERROR, range(len(cases)), FP32_TOLERANCE
    yield Measure.FLIPPED, [k for k, case in enumerate(cases) if case.held == "decisions"], 0
    real = {k: case for k, case in enumerate(cases) if not case.edge}
    targets = [case.target for case in real.values()]
    if not few and any(case.held != "outputs" for case in real.values()) and all(x is not None for x in targets):
        errors = bundle.codec.errors([case.expected for case in real.values()], targets)
        for measure, name in ((Measure.WRONG_BITS, "bit_error_rate"), (Measure.WRONG_WORDS, "frame_error_rate")):
            yield measure, list(real), errors[name] * (1 + bundle.manifest.budget) + 1e-12  # The sums' order differs.


def _of_rounding(backend: Backend, cases: Sequence[Case], *, few: bool) -> Iterator[Rule]:
    """The rules for a lower precision. A case with no rounding error on record gets the error that it has now."""
    found = deviations(backend, cases, np.array(backend.bundle.manifest.spread))
    then = np.array([d.case.rounding.get(backend.precision, d.errors.mean()) for d in found])
    real = [k for k, deviation in enumerate(found) if few or not deviation.case.edge]
    yield Measure.MEAN_ERROR, real, criteria.mean_error_allowed(then[real].mean(), few=few)
    for k in (k for k, deviation in enumerate(found) if deviation.case.edge):
        yield Measure.MEAN_ERROR, [k], criteria.gross_error(then[k])
