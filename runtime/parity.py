"""The parity check: does a backend answer as the PyTorch original did? It needs no PyTorch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import Bucket
from graphkiln.runtime.comparison import compare
from graphkiln.runtime.criteria import TaskError, agreement, judge, mean_error, wrong_cases
from graphkiln.runtime.errors import CheckFailed, located
from graphkiln.runtime.golden import Case
from graphkiln.runtime.model import run_bucket, run_routed
from graphkiln.runtime.routing import Encoded, Router
from graphkiln.runtime.schema import require
from graphkiln.runtime.tensors import dims_of, pad

_MOST_FAILURES = 20


@dataclass(frozen=True)
class Failure:
    message: str
    case: str | None = None
    bucket: str | None = None

    def __str__(self) -> str:
        place = ", ".join(f"{k} {v}" for k, v in (("case", self.case), ("bucket", self.bucket)) if v)
        return f"{place}: {self.message}" if place else self.message


@dataclass(frozen=True)
class ParityReport:
    backend: str
    precision: str
    status: Literal["passed", "failed"]
    criterion: str
    cases: int
    buckets: int
    max_error: float  # Errors are in units of each output's spread.
    mean_error: float
    agreement: float | None  # The share of decisions that are the original's, or too close to call.
    task_errors: dict[str, TaskError]  # Where they are the criterion.
    failures: tuple[Failure, ...]

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def require(self, consequence: str) -> Self:
        """Raise CheckFailed unless parity held."""
        if not self.passed:
            shown = "".join(f"\n  {failure}" for failure in self.failures[:5])
            raise CheckFailed(f"parity failed in {self.precision} on {self.backend}, {consequence}:{shown}")
        return self


def check_parity(
    backend: Backend, cases: Sequence[Case], spread: np.ndarray | None = None, budget: float | None = None
) -> ParityReport:
    """Run the cases as `predict` would, and then every bucket on the cases that fill it best."""
    codec, manifest, precision = backend.bundle.codec, backend.bundle.manifest, backend.precision
    spread = np.array(manifest.spread) if spread is None else spread
    budget = manifest.budget if budget is None else budget
    require(0 <= budget < math.inf, "the budget", budget, "a share, such as 0.02")
    router = Router(codec, backend.serving, backend.call_cost)
    items = [_encode_all_forms(router, case, {bucket.form for bucket in backend.buckets}) for case in cases]

    outputs = run_routed(backend, router, items)
    routed = [compare(codec, spread, case, output) for case, output in zip(cases, outputs, strict=True)]
    real = [k for k, case in enumerate(cases) if not case.edge]
    verdict = judge(codec, precision, [routed[k] for k in real], [_size(items[k]) for k in real], budget)
    failures = [] if real else [Failure("there are no real cases, so nothing was compared")]
    failures += map(Failure, verdict.complaints)
    in_buckets, worst = [], [deviation.worst for deviation in routed]

    for bucket in backend.buckets:
        backend.forget()  # Or all buckets' memory would be held at once.
        batches = list(_batches(bucket, items))
        if not batches:
            in_buckets.append(Failure("no case fits it, so it was not checked", bucket=bucket.name))
            continue
        found = [
            compare(codec, spread, cases[k], output)
            for batch in batches
            for k, output in zip(batch, run_bucket(backend, bucket, [items[k] for k in batch]), strict=True)
        ]
        worst += [deviation.worst for deviation in found]
        in_buckets += _inspect_blocks(backend, bucket, [items[k] for k in batches[0]], cases[batches[0][0]])
        in_buckets += [
            Failure(d.describe(), d.case.name, bucket.name) for d in wrong_cases(precision, found, one_bucket=True)
        ]
    backend.forget()
    failures += in_buckets
    failures += [Failure(d.describe(), d.case.name) for d in wrong_cases(precision, routed, one_bucket=False)]

    return ParityReport(
        backend=backend.name,
        precision=precision,
        status="failed" if failures else "passed",
        criterion=verdict.criterion,
        cases=len(cases),
        buckets=len(backend.buckets),
        max_error=max(worst, default=math.nan),
        mean_error=mean_error([routed[k] for k in real]),
        agreement=agreement([routed[k] for k in real]),
        task_errors=verdict.task_errors,
        failures=tuple(failures[:_MOST_FAILURES]),
    )


def _size(item: Encoded) -> int:
    return sum(tensor.size for tensor in next(iter(item.tensors.values())).values())


def _encode_all_forms(router: Router, case: Case, forms: set[str]) -> Encoded:
    with located(case.name):
        encoded = router.encode(case.item)
    base = next(iter(encoded.tensors.values()))
    for form, layout in router.codec.forms.items():
        if form not in encoded.tensors and form in forms:
            encoded.tensors[form] = router.codec.convert(base, form)
            encoded.dims[form] = dims_of(layout, encoded.tensors[form])
    return encoded


def _batches(bucket: Bucket, items: Sequence[Encoded]) -> Iterator[list[int]]:
    """The cases that fill the bucket most, in all and along each dimension, and the one that fills it least."""
    sizes = {k: e.dims[bucket.form] for k, e in enumerate(items) if bucket.holds(e.dims[bucket.form])}
    if not sizes:
        return
    fullest = sorted(sizes, key=lambda k: -sum(size / bucket.dims[axis] for axis, size in sizes[k].items()))
    by_axis = [max(fullest, key=lambda k: sizes[k][axis]) for axis in bucket.dims]
    chosen = list(dict.fromkeys([fullest[0], *by_axis, fullest[-1], *fullest[: bucket.batch + 1]]))
    for start in range(0, len(chosen), bucket.batch):
        yield chosen[start : start + bucket.batch]


def _inspect_blocks(backend: Backend, bucket: Bucket, items: list[Encoded], case: Case) -> list[Failure]:
    """A max can drop a NaN, so finite outputs do not show that the inside of the network is finite."""
    layout = backend.bundle.codec.forms[bucket.form]
    feeds = pad(layout, [item.tensors[bucket.form] for item in items], bucket.dims, bucket.batch)
    broken = [name for name, value in backend.probe(bucket, feeds).items() if not np.isfinite(value).all()]
    return [Failure(f"{name} holds NaN or infinity", case.name, bucket.name) for name in broken[:1]]
