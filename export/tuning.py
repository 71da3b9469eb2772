"""What `build` measures, so that `auto` and the router choose by this machine's times and not by estimates."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from graphkiln.runtime.backends import BACKENDS, ready_class
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import Bucket
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.model import Model
from graphkiln.runtime.tensors import Tensors, dims_of

_TIMED_CASES = 32
_PASSES = 3  # The best one counts. The first also opens the buckets.


def time_buckets(backend: Backend) -> dict[str, float]:
    """The seconds of a full run of each bucket, on the case that fills it best, converting to its form included."""
    codec, seconds = backend.bundle.codec, {}
    items = [codec.encode(codec.accept(case.item)) for case in backend.bundle.cases()]
    for form in dict.fromkeys(bucket.form for bucket in backend.serving):
        sized = [(dims_of(codec.forms[form], codec.convert(item, form)), item) for item in items]
        for bucket in (bucket for bucket in backend.serving if bucket.form == form):
            held = [(sum(n / bucket.dims[a] for a, n in dims.items()), x) for dims, x in sized if bucket.holds(dims)]
            fullest = max(held, key=lambda pair: pair[0])[1]
            seconds[bucket.name] = min(_seconds(partial(_run, backend, bucket, fullest)) for _ in range(_PASSES))
    return seconds


def time_backends(backend: Backend) -> dict[str, float]:
    """The speed, one item a call, of this backend and of those on the CPU that need no build."""
    bundle, precision = backend.bundle, backend.precision
    real = [case.item for case in bundle.cases() if not case.edge]
    items = real[:: -(-len(real) // _TIMED_CASES)]
    with ExitStack() as stack:
        models = {backend.name: Model(backend)}
        for name in (name for name, entry in BACKENDS.items() if not entry.builder and not entry.gpu):
            with suppress(BackendUnavailable):
                ready_class(name).caveat(precision)
                models[name] = stack.enter_context(Model(ready_class(name)(bundle, precision, None)))
        passes = [
            {name: sum(_seconds(partial(model.predict, [item])) for item in items) for name, model in models.items()}
            for _ in range(_PASSES)
        ]
    best = {name: min(each[name] for each in passes) for name in models}
    return {name: best[backend.name] / seconds for name, seconds in best.items()}


def _run(backend: Backend, bucket: Bucket, item: Tensors) -> None:
    items = [backend.bundle.codec.convert(item, bucket.form) for _ in range(bucket.batch)]
    backend.run(bucket, backend.feeds(bucket, items))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
