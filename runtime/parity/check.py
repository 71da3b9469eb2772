"""The parity check: does a backend answer as the PyTorch original did? It needs no PyTorch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, Self

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.backends.static import StaticBackend
from graphkiln.runtime.errors import CheckFailed, InputError, located
from graphkiln.runtime.parity.comparison import Deviation, compare
from graphkiln.runtime.parity.coverage import unreached
from graphkiln.runtime.parity.criteria import TaskError, agreement, as_at_export, judge, mean_error, wrong_cases
from graphkiln.runtime.parity.failure import Failure
from graphkiln.runtime.parity.fingerprints import Fingerprints
from graphkiln.runtime.parity.weights import WeightCheck, weights_of
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.codec import Codec, names_in_answer
from graphkiln.runtime.tasks.tensors import Tensors

_MOST_FAILURES = 20
_ONE_ALONE_IN = 5  # Every fifth case also runs alone, since a call with one item takes another path.


@dataclass(frozen=True)
class ParityReport:
    """How one backend did in one precision: whether it met the `criterion`, and its `failures` if not.

    `weights` is the exact check's result: it has `recomputed` so many of the checkpoint's, and lists the `hashed` ones.
    Errors are in units of each output's spread. `agreement` is the share of decisions that are the original's.
    """

    backend: str
    precision: str
    status: Literal["passed", "failed", "emulated"]  # "emulated" is a pass without a real GPU.
    criterion: str
    cases: int
    buckets: int
    max_error: float  # Errors are in units of each output's spread.
    mean_error: float
    agreement: float | None  # The share of decisions that are the original's, or too close to call.
    task_errors: dict[str, TaskError]  # Empty unless the task's errors are the criterion.
    failures: tuple[Failure, ...]
    bucket_errors: dict[str, float]  # Each bucket's largest error.
    case_errors: tuple[float, ...] = field(repr=False)  # Each case's largest error, as `predict` runs it.
    unreached: tuple[str, ...] = ()  # If the weights are not checked: the labels and feature columns that no case has.
    weights: WeightCheck | None = None  # None if the bundle is older than that check.

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def require(self, consequence: str) -> Self:
        """Raise CheckFailed unless parity held."""
        if self.status == "failed":
            raise CheckFailed(self.complaint(consequence))
        return self

    @property
    def anonymous_reason(self) -> str:
        """Why the check failed, in words that reveal nothing about any one case."""
        whole = (failure.message for failure in self.failures if failure.case is None)
        return next(whole, f"errors of up to {self.max_error:.2g} standard deviations") if self.failures else ""

    def complaint(self, consequence: str) -> str:
        shown = "".join(f"\n  {failure}" for failure in self.failures[:5])
        return f"parity failed in {self.precision} on {self.backend}, {consequence}:{shown}"


def check_parity(
    backend: Backend,
    cases: Sequence[Case],
    spread: np.ndarray | None = None,
    budget: float | None = None,
    fingerprints: Fingerprints | None = None,
    *,
    every_bucket: bool = True,
) -> ParityReport:
    """Run the cases as `predict` would, together and some alone; then every bucket on the cases that fill it best."""
    codec, manifest, precision = backend.bundle.codec, backend.bundle.manifest, backend.precision
    spread = np.array(manifest.spread) if spread is None else spread
    budget = manifest.budget if budget is None else budget
    require(0 <= budget < math.inf, "the budget", budget, "a share, such as 0.02")
    if budget < manifest.budget and as_at_export(precision, [case for case in cases if not case.edge]):
        raise InputError(
            f"{precision} was exported with a budget of {manifest.budget:g}, and the bundle's invented cases have no "
            "labels to check a smaller one on; pass --data too"
        )
    weights, cases = weights_of(backend) if every_bucket else None, backend.fitting(cases)
    items = [_encoded(backend, case) for case in cases]
    routed = deviations(backend, cases, spread)
    alone = [deviation for case in cases[::-_ONE_ALONE_IN] for deviation in deviations(backend, [case], spread)]
    real = [k for k, case in enumerate(cases) if not case.edge]
    verdict = judge(codec, precision, [routed[k] for k in real], [_size(items[k]) for k in real], budget)
    failures = list(weights.failures[: _MOST_FAILURES // 2] if weights else ())
    failures += [] if real else [Failure("there are no typical cases, so nothing was compared")]
    failures += map(Failure, [*verdict.complaints, *backend.complaints[:3]])
    failures += _misnamed(codec, cases)

    bucket_errors, blocks, homes = {}, dict[str | None, str | None](), dict[int, str]()
    if isinstance(backend, StaticBackend):
        choices = [backend.router.choose(item, alone=False) for item in items]
        homes = {id(d): single.name for d, (single, _) in zip(alone, choices[::-_ONE_ALONE_IN], strict=True)}
        for _, run in groupby(range(len(cases)), lambda k: type(cases[k].item)):
            own = list(run)
            runs = backend.router.runs([choices[k] for k in own])
            homes |= {id(routed[own[k]]): bucket.name for bucket, positions in runs for k in positions}
        # A case that failed runs again in its own bucket, where its blocks can be seen.
        failed = {id(wrong) for wrong in wrong_cases(precision, routed, one_bucket=False)}
        suspects = {homes[id(deviation)]: [[k]] for k, deviation in enumerate(routed) if id(deviation) in failed}
        for bucket in (each for each in backend.buckets if every_bucket or each.name in suspects):
            backend.forget()  # Or all buckets' memory would be held at once.
            batches = [*_batches(bucket, items if every_bucket else []), *suspects.get(bucket.name, ())]
            bucket_errors[bucket.name], found = _check_bucket(
                backend, bucket, batches, cases, items, spread, fingerprints
            )
            blocks[bucket.name] = next((failure.block for failure in found if failure.block), None)
            failures += found
        backend.forget()
    for group in (routed, alone):
        for wrong in wrong_cases(precision, group, one_bucket=not bucket_errors or group is alone):
            failures.append(_failure(wrong, home := homes.get(id(wrong)), blocks.get(home)))
    case_errors = tuple(deviation.worst for deviation in routed)

    return ParityReport(
        backend=backend.name,
        precision=precision,
        status="failed" if failures else "emulated" if backend.emulated else "passed",
        criterion=verdict.criterion,
        cases=len(cases),
        buckets=len(bucket_errors),
        max_error=max([*case_errors, *(d.worst for d in alone), *bucket_errors.values()]) if cases else math.nan,
        mean_error=mean_error([routed[k] for k in real]),
        agreement=agreement([routed[k] for k in real]),
        task_errors=verdict.task_errors,
        failures=tuple(dict.fromkeys(failures))[:_MOST_FAILURES],
        bucket_errors=bucket_errors,
        case_errors=case_errors,
        weights=weights,
        unreached=() if weights or not every_bucket else tuple(unreached(codec, items)),
    )


def deviations(backend: Backend, cases: Sequence[Case], spread: np.ndarray) -> list[Deviation]:
    """Run the cases as `predict` would, and compare each with the original."""
    # Each type runs by itself, since a batch that holds a OneRound cannot take a decoder's fast path.
    runs = groupby((case.item for case in cases), type)
    outputs: list[Any] = [output for _, items in runs for output in backend.answer(list(items))]
    return [compare(backend.codec, spread, case, output) for case, output in zip(cases, outputs, strict=True)]


def _check_bucket(
    backend: StaticBackend,
    bucket: Bucket,
    batches: Sequence[list[int]],
    cases: Sequence[Case],
    items: Sequence[Forms],
    spread: np.ndarray,
    fingerprints: Fingerprints | None,
) -> tuple[float, list[Failure]]:
    """The bucket's largest error, and its failures."""
    codec = backend.bundle.codec
    if not batches:
        return 0.0, [Failure("no case fits it, so it was not checked", bucket=bucket.name)]
    probe, found, failures = backend.probe(bucket), list[Deviation](), list[Failure]()
    runs: list[tuple[list[int], Tensors, str | None]] = []
    for batch in batches:
        blocks, case = probe([items[k][bucket.form][0] for k in batch]), cases[batch[0]]
        for k, row in zip(batch, blocks.pop(OUTPUT), strict=False):
            dims = items[k][bucket.form][1]
            outputs = codec.finish(codec.accept(cases[k].item), dims, codec.output.unpadded(row, bucket.dims, dims))
            found.append(compare(codec, spread, cases[k], outputs))
        # A user's blocks may hold infinity, and an empty slot anything.
        if submodules := backend.bundle.manifest.submodules:
            finite = (np.nan_to_num(x[: len(batch)], posinf=0, neginf=0) for x in blocks.values())
            blocks = dict(zip(submodules, finite, strict=False))
        # A max can drop a NaN, so finite outputs do not show that the inside of the network is finite.
        broken = next((name for name, value in blocks.items() if not np.isfinite(value).all()), None)
        if broken and not failures:
            failures.append(
                Failure(f"{broken} holds NaN or infinity", case.name, bucket.name, None, broken, item=case.item)
            )
        runs.append((batch, blocks, broken))
    wrong, diverging = list(wrong_cases(backend.precision, found, one_bucket=True)), dict[int, str | None]()
    for batch, blocks, broken in runs if wrong or (fingerprints and fingerprints.recording) else ():
        moved = fingerprints.first_to_diverge(backend.precision, bucket, batch, blocks) if fingerprints else None
        diverging |= {id(cases[k]): moved or broken or diverging.get(id(cases[k])) for k in batch}
    usual = next(filter(None, diverging.values()), None)  # For a case of which export has no fingerprint.
    failures += [_failure(each, bucket.name, diverging[id(each.case)] or usual) for each in wrong]
    return max(deviation.worst for deviation in found), failures


def _failure(wrong: Deviation, bucket: str | None, block: str | None) -> Failure:
    return Failure(wrong.describe(), wrong.case.name, bucket, wrong.where, block, item=wrong.case.item)


def _misnamed(codec: Codec, cases: Sequence[Case]) -> list[Failure]:
    """Check the names in the answers, since swapped classes or targets leave every number right."""
    for case in cases:
        if case.names is not None and (ours := names_in_answer(codec, case.expected)) != case.names:
            message = f"the same outputs are answered as {ours[:200]}, and by the original as {case.names[:200]}"
            return [Failure(message, case.name, item=case.item)]
    return []


def _size(item: Forms) -> int:
    return sum(tensor.size for tensor in item[item.first][0].values())


def _encoded(backend: Backend, case: Case) -> Forms:
    with located(case.name):
        return Forms(backend.codec, backend.encode(backend.codec.accept(case.item))[0])


def _batches(bucket: Bucket, items: Sequence[Forms]) -> Iterator[list[int]]:
    """Batches of cases for a bucket: the fullest case, one that reaches each of its limits, and the emptiest."""
    sizes = {k: item[bucket.form][1] for k, item in enumerate(items) if item.fits(bucket)}
    if not sizes:
        return
    fullest = sorted(sizes, key=lambda k: -sum(size / bucket.dims[axis] for axis, size in sizes[k].items()))
    chosen = [fullest[0]]
    for axis, limit in bucket.dims.items():
        chosen.append(next((k for k in (*chosen, *fullest) if sizes[k][axis] == limit), chosen[0]))
    chosen = list(dict.fromkeys([*chosen, fullest[-1]]))
    chosen += [k for k in fullest if k not in chosen][: -len(chosen) % bucket.batch]
    for start in range(0, len(chosen), bucket.batch):
        yield chosen[start : start + bucket.batch]
