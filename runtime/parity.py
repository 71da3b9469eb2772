"""The parity check: does a backend answer as the PyTorch original did? It needs no PyTorch."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from graphkiln.runtime.backends import open_backend
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import Bucket, open_bundle
from graphkiln.runtime.comparison import FP32_TOLERANCE, Deviation, compare
from graphkiln.runtime.errors import CheckFailed, located
from graphkiln.runtime.golden import Case
from graphkiln.runtime.model import run_bucket, run_routed
from graphkiln.runtime.routing import Encoded, Router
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


def verify(
    path: str | os.PathLike[str],
    backend: str = "auto",
    *,
    threads: int | None = None,
    precision: str | None = None,
) -> ParityReport:
    """Check a bundle against its golden cases."""
    bundle = open_bundle(path)
    opened = open_backend(bundle, backend, precision, threads)
    return check_parity(opened, bundle.cases())


def check_parity(backend: Backend, cases: Sequence[Case], spread: np.ndarray | None = None) -> ParityReport:
    """Run the cases as `predict` would, and then every bucket on the cases that fill it best."""
    codec = backend.bundle.codec
    spread = np.array(backend.bundle.manifest.spread) if spread is None else spread
    router = Router(codec, backend.buckets, backend.call_cost)
    items = [_encode_all_forms(router, case) for case in cases]
    failures = [] if cases else [Failure("there are no cases, so nothing was compared")]

    outputs = run_routed(backend, router, items)
    routed = [compare(codec, spread, case, output) for case, output in zip(cases, outputs, strict=True)]
    failures += [failure for d, e in zip(routed, items, strict=True) for failure in _judge(d, e.bucket)]
    deviations = list(routed)

    for bucket in backend.buckets:
        backend.release()  # Or all buckets' memory would be held at once.
        batches = list(_batches(bucket, items))
        if not batches:
            failures.append(Failure("no case fits it, so it was not checked", bucket=bucket.name))
            continue
        for batch in batches:
            outputs = run_bucket(backend, bucket, [items[k] for k in batch])
            found = [compare(codec, spread, cases[k], out) for k, out in zip(batch, outputs, strict=True)]
            failures += [failure for deviation in found for failure in _judge(deviation, bucket)]
            deviations += found
        failures += _inspect_blocks(backend, bucket, [items[k] for k in batches[0]], cases[batches[0][0]])
    backend.release()

    decisions = sum(deviation.decisions for deviation in routed)
    return ParityReport(
        backend=backend.name,
        precision=backend.precision,
        status="failed" if failures else "passed",
        criterion=f"every error within {FP32_TOLERANCE:g} of the spread, and equal decisions",
        cases=len(cases),
        buckets=len(backend.buckets),
        max_error=max((deviation.worst for deviation in deviations), default=math.nan),
        mean_error=float(np.mean([d.errors.mean() for d in routed])) if routed else math.nan,
        agreement=1 - sum(d.flipped for d in routed) / decisions if decisions else None,
        failures=tuple(dict.fromkeys(failures))[:_MOST_FAILURES],
    )


def _encode_all_forms(router: Router, case: Case) -> Encoded:
    with located(case.name):
        encoded = router.encode(case.item)
    base = next(iter(encoded.tensors.values()))
    for form, layout in router.codec.forms.items():
        if form not in encoded.tensors and router.singles[form]:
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


def _judge(deviation: Deviation, bucket: Bucket) -> Iterator[Failure]:
    if deviation.worst > FP32_TOLERANCE or deviation.flipped:
        yield Failure(deviation.describe(), deviation.case.name, bucket.name)


def _inspect_blocks(backend: Backend, bucket: Bucket, items: list[Encoded], case: Case) -> list[Failure]:
    """A max can drop a NaN, so finite outputs do not show that the inside of the network is finite."""
    layout = backend.bundle.codec.forms[bucket.form]
    feeds = pad(layout, [item.tensors[bucket.form] for item in items], bucket.dims, bucket.batch)
    broken = [name for name, value in backend.probe(bucket, feeds).items() if not np.isfinite(value).all()]
    return [Failure(f"{name} holds NaN or infinity", case.name, bucket.name) for name in broken[:1]]
