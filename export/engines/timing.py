"""What `build` measures, so that `auto` and the router choose by this machine's times and not by estimates."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from graphkiln.runtime.backends import BACKENDS, ready_class
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.backends.static import StaticBackend
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.model import Model
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import Tensors

_TIMED_CASES = 32
_PASSES = 3  # The best one counts. The first also opens the buckets.


def time_buckets(backend: Backend) -> dict[str, float]:
    """The seconds of a full run of each bucket, on the case that fills it best, converting to its form included."""
    if not isinstance(backend, StaticBackend):
        return {}
    codec, seconds = backend.codec, {}
    items = [Forms(codec, codec.encode(codec.accept(case.item))) for case in backend.bundle.cases()]
    for bucket in backend.buckets:
        held = [(item[bucket.form][1], item[item.first][0]) for item in items if item.fits(bucket)]
        fullest = max(held, key=lambda pair: sum(n / bucket.dims[axis] for axis, n in pair[0].items()))[1]
        seconds[bucket.name] = min(_seconds(partial(_run, backend, bucket, fullest)) for _ in range(_PASSES))
    return seconds


def time_backends(backend: Backend) -> dict[str, float]:
    """The speed, one item a call, of this backend and of its rivals that need no build."""
    bundle, precision = backend.bundle, backend.precision
    gpu = BACKENDS[backend.name].gpu
    real = [case.item for case in bundle.cases() if not case.edge]
    items = real[:: -(-len(real) // _TIMED_CASES)]
    with ExitStack() as stack:
        models = {backend.name: Model(backend)}
        for name in (name for name, entry in BACKENDS.items() if not entry.builder and entry.gpu <= gpu):
            with suppress(BackendUnavailable):
                ready_class(name).check_precision(precision)
                model = stack.enter_context(Model(ready_class(name)(bundle, precision, None)))
                model.predict(items)  # One that cannot run this network is left out.
                models[name] = model
        passes = [
            {name: sum(_seconds(partial(model.predict, [item])) for item in items) for name, model in models.items()}
            for _ in range(_PASSES)
        ]
    best = {name: min(each[name] for each in passes) for name in models}
    return {name: best[backend.name] / seconds for name, seconds in best.items()}


def _run(backend: StaticBackend, bucket: Bucket, item: Tensors) -> None:
    backend.run(bucket, [backend.codec.convert(item, bucket.form) for _ in range(bucket.batch)])


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
