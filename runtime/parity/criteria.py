"""What a precision has to meet. docs/parity.md gives the reasons."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphkiln.runtime.parity.comparison import Deviation
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.runtime.tasks.codec import Codec

DEFAULT_BUDGET = 0.02
_LEAST_AGREEMENT = 0.99
_LARGEST_MEAN_ERROR = 0.02
# Rounding cannot explain an error of this share of the spread on an edge case, or on most cases of a bucket.
_GROSS_ERROR = 0.25
# How many times its error at export is allowed: for the mean over the invented cases, and for a single case.
_AS_AT_EXPORT, _GROSSLY_MORE = 2, 4
# A model counts as trained if one of its errors is under this share of the trivial answer's.
_TRAINED = 0.9
AS_AT_EXPORT_RULE = (
    f"rounding as at export, where it passed on the data: a mean error under {_LARGEST_MEAN_ERROR:.0%} of the outputs' "
    f"standard deviation, or under {_AS_AT_EXPORT} times that at export"
)


@dataclass(frozen=True)
class TaskError:
    original: float
    bundle: float


@dataclass(frozen=True)
class Verdict:
    criterion: str
    complaints: list[str] = field(default_factory=list)
    task_errors: dict[str, TaskError] = field(default_factory=dict)


def agreement(deviations: Sequence[Deviation]) -> float | None:
    decisions = sum(deviation.decisions for deviation in deviations)
    return 1 - sum(deviation.flipped for deviation in deviations) / decisions if decisions else None


def mean_error(deviations: Sequence[Deviation]) -> float:
    return float(np.mean([deviation.errors.mean() for deviation in deviations])) if deviations else np.nan


def as_at_export(precision: str, cases: Sequence[Case]) -> bool:
    """Whether these are invented cases, which stand in for the data on which `export` has judged the precision."""
    return bool(cases) and all(precision in case.rounding for case in cases)


def gross_error(at_export: float) -> float:
    """The mean error of one case that rounding cannot explain."""
    return max(_GROSS_ERROR, _GROSSLY_MORE * at_export)


def mean_error_allowed(at_export: float, *, few: bool) -> float:
    """The limit on the mean error over all typical cases, or with `few` over those that `load` tries."""
    if few:
        return _GROSSLY_MORE * max(_LARGEST_MEAN_ERROR, at_export)
    return max(_LARGEST_MEAN_ERROR, _AS_AT_EXPORT * at_export)


def wrong_cases(precision: str, deviations: Sequence[Deviation], *, one_bucket: bool) -> Iterator[Deviation]:
    """The cases that fail by themselves.

    In a lower precision, only a gross error counts: on an edge case, or with `one_bucket` on most of the cases. NaN or
    infinity always counts.
    """
    if precision == "fp32":
        yield from (d for d in deviations if d.worst > FP32_TOLERANCE or d.flipped)
        return
    if precision == "int8":  # int8 is calibrated on the data, and may saturate on items unlike that.
        deviations = [d for d in deviations if d.worst == np.inf or not d.case.invented or precision in d.case.rounding]
    allowed = (gross_error(d.case.rounding.get(precision, 0)) for d in deviations)
    gross = [d for d, limit in zip(deviations, allowed, strict=True) if d.errors.mean() > limit]
    most = one_bucket and 2 * len(gross) > len(deviations)
    yield from (d for d in gross if most or d.case.edge or d.worst == np.inf)


def first_complaint(precision: str, few: Sequence[Deviation]) -> str | None:
    """The first fault in the few cases that `load` tries. They are too few to judge the task's errors."""
    for wrong in wrong_cases(precision, few, one_bucket=True):
        return wrong.describe()
    if as_at_export(precision, [d.case for d in few]):
        return _worse_than_at_export(precision, few, few=True)
    return None


def _worse_than_at_export(precision: str, group: Sequence[Deviation], *, few: bool) -> str | None:
    then, error = float(np.mean([d.case.rounding[precision] for d in group])), mean_error(group)
    if error < mean_error_allowed(then, few=few):
        return None
    return f"the mean error is {error:.2%} of the outputs' standard deviation, and at export it was {then:.2%}"


def judge(codec: Codec, precision: str, real: Sequence[Deviation], sizes: Sequence[float], budget: float) -> Verdict:
    """The typical cases as a whole. A lower precision must hold on all of them, and on the largest tenth alone."""
    if precision == "fp32" and any(d.case.held != "outputs" for d in real):
        return _judge_iteration(codec, real, budget)
    if precision == "fp32" or not real:
        return Verdict(f"every error within {FP32_TOLERANCE:g} standard deviations of its output, and equal decisions")
    groups = {"": real}
    if min(sizes) < (cut := np.quantile(sizes, 0.9)):
        groups["on the largest items, "] = [d for d, size in zip(real, sizes, strict=True) if size >= cut]

    complaints, share = [], "of the outputs' standard deviation"
    if as_at_export(precision, [d.case for d in real]):
        for where, group in groups.items():
            if worse := _worse_than_at_export(precision, group, few=False):
                complaints.append(where + worse)
        return Verdict(AS_AT_EXPORT_RULE, complaints)

    if excuse := _why_not_task_error(codec, real):
        for where, group in groups.items():
            if (agreed := agreement(group)) is not None and agreed < _LEAST_AGREEMENT:
                complaints.append(f"{where}{agreed:.2%} of the decisions agree, and {_LEAST_AGREEMENT:.0%} must")
            if not (error := mean_error(group)) < _LARGEST_MEAN_ERROR:
                complaints.append(f"{where}the mean error is {error:.2%} {share}, over {_LARGEST_MEAN_ERROR:.0%}")
        rule = f"{_LEAST_AGREEMENT:.0%} of decisions, and a mean error under {_LARGEST_MEAN_ERROR:.0%} {share}"
        return Verdict(f"agreement, since {excuse}: {rule}", complaints)

    for where, group in groups.items():
        for name, pair in _task_errors(codec, group).items():
            if not pair.bundle <= pair.original * (1 + budget):
                complaints.append(
                    f"{where}{name} is {pair.bundle:.5g} and the original's {pair.original:.5g}, "
                    f"on {len(group)} items; that is over the budget of {100 * budget:g}%"
                )
    criterion = f"task error: each within {100 * budget:g}% of the original's"
    return Verdict(criterion, complaints, _task_errors(codec, real))


def _judge_iteration(codec: Codec, real: Sequence[Deviation], budget: float) -> Verdict:
    """Judge an iteration by the task's errors over all cases, even those in which rounding grows.

    `wrong_cases` checks each single case, as its `held` says.
    """
    held = Counter(d.case.held for d in real)
    criterion = (
        f"iteration: every error within {FP32_TOLERANCE:g} standard deviations, in single rounds and on the "
        f"{held['outputs']} items that are steady; equal decisions on {held['decisions']} more, which are unsteady but "
        "converge early; "
    )
    if any(d.case.target is None for d in real):
        return Verdict(f"{criterion}finite outputs on the other {held['errors']}, since the items have no labels")
    errors = _task_errors(codec, real)
    complaints = [
        f"{name} is {pair.bundle:.5g} and the original's {pair.original:.5g}, over the budget of {100 * budget:g}%"
        for name, pair in errors.items()
        if not pair.bundle <= pair.original * (1 + budget)
    ]
    return Verdict(f"{criterion}each task error within {100 * budget:g}% on all {len(real)}", complaints, errors)


def _task_errors(codec: Codec, group: Sequence[Deviation]) -> dict[str, TaskError]:
    targets = [d.case.target for d in group]
    original = codec.errors([d.case.expected for d in group], targets)
    ours = codec.errors([d.outputs for d in group], targets)
    return {name: TaskError(original[name], ours[name]) for name in original}


def _why_not_task_error(codec: Codec, real: Sequence[Deviation]) -> str | None:
    """Why the task's errors cannot be the criterion, or None if they can.

    An untrained model's error is just as bad whatever the bundle computes, so it would prove nothing.
    """
    targets = [d.case.target for d in real]
    if any(target is None for target in targets):
        return "the items have no labels"
    trivial = codec.errors(codec.trivial_outputs([d.case.item for d in real], targets), targets)
    trained = any(pair.original < _TRAINED * trivial[name] for name, pair in _task_errors(codec, real).items())
    return None if trained else "the model is hardly better than a trivial answer"
