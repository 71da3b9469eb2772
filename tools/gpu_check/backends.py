"""The stages for graphkiln's backends. Each returns its findings, or raises."""

import dataclasses
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from graphkiln.export.engines import building
from graphkiln.export.engines.timing import time_buckets
from graphkiln.runtime.backends import BACKENDS, backend_class, ready_class, resolve
from graphkiln.runtime.backends.native.cuda.backend import CALL
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.model import Model, load
from graphkiln.runtime.parity.check import check_parity
from graphkiln.runtime.progress import silent
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools.gpu_check.plan import OURS, Check, Setting
from graphkiln.tools.gpu_check.processes import outcome
from graphkiln.tools.gpu_check.timing import latency, throughput, timed_cases


def build(setting: Setting, check: Check) -> dict[str, Any]:
    """Call the builder directly, since `graphkiln build` would discard engines that fail."""
    if not BACKENDS[check.backend].builder:
        return {}
    (folder := setting.engines(check)).mkdir(parents=True)
    return {"layers": _builder(setting, check).build(folder, folder.parent, silent)}


def measure(setting: Setting, check: Check) -> dict[str, Any]:
    """Check parity, and repeated and interleaved calls. Then time the backend, even if it has failed."""
    bundle = open_bundle(setting.bundle(check.network))
    items = [case.item for case in bundle.cases() if not case.edge]
    many = pickle.loads(file.read_bytes()) if (file := setting.many_items(check.network)).exists() else items
    with closing(backend_class(check.backend)(bundle, check.precision, None, setting.engines(check))) as backend:
        parity = check_parity(backend, bundle.cases())
        problems = [f"parity failed: {failure}" for failure in parity.failures[:1]]
        backend.route_by(time_buckets(backend))
        (model := Model(backend)).warmup()
        try:
            singles, copies, calls = (
                (3, 1, 4) if setting.rehearsal else (40, 25, 400)
            )  # One list takes several batches.
            _repeat_and_interleave(model, [*([item] for item in items[:singles]), copies * items[:singles]], calls)
        except CheckFailed as error:
            problems.append(str(error))
        timed, seconds = [case.item for case in timed_cases(bundle)], setting.timing_seconds
        made = latency(lambda one: model.predict([dataclasses.replace(one[0])]), timed, seconds)
        timing = latency(model.predict, timed, seconds) | {"p50_us_with_making_the_item": made["p50_us"]}
        timing |= throughput(model.predict, many, seconds)
    found = {"parity": parity, "timing": timing}
    if problems:
        return found | outcome("failed", "; ".join(problems))
    if check.backend == OURS and not CALL:
        return found | outcome("not run", "its compiled call is missing, so its time is too long; use `make gpu-check`")
    return found


def tune(setting: Setting, check: Check) -> dict[str, Any]:
    """Times the tiles, and then builds with the best."""
    (root := setting.engines(check).parent).mkdir(parents=True)
    return {"trials": _builder(setting, check).tune(root, silent)} | build(setting, check)


def serve(setting: Setting, check: Check) -> dict[str, Any]:
    """As a user would: `build`, `load` and `predict`."""
    path, root = setting.bundle(check.network), setting.engines(check)
    built = building.build(path, check.backend, precision=check.precision, engine_dir=root)
    with load(path, check.backend, precision=check.precision, engine_dir=root) as model:
        model.predict([timed_cases(open_bundle(path))[0].item])
    return {"speeds": built.speeds}


def _builder(setting: Setting, check: Check) -> Any:
    bundle = open_bundle(setting.bundle(check.network))
    kind = resolve(BACKENDS[check.backend].builder, "graphkiln.export.engines")
    return kind(bundle, ready_class(check.backend).engine_key(bundle, check.precision))


def _repeat_and_interleave(model: Model, lists: Sequence[list[Any]], calls: int) -> None:
    """An answer must not depend on what ran before it, or beside it in another thread."""
    first = list(map(model.predict, lists))
    drawn = np.random.default_rng(0).permutation(calls) % len(lists)
    order = drawn.repeat(np.tile([1, 2], calls // 2)).tolist()
    with ThreadPoolExecutor(4) as pool:
        for run in (map, pool.map):
            for k, answer in zip(order, run(lambda k: model.predict(lists[k]), order), strict=True):
                if not (change := np.abs(answer - first[k]).max()) <= 1e-5 * np.abs(first[k]).max():
                    raise CheckFailed(
                        f"the answer for a list of {len(lists[k])} changed by {change:.3g} from one call to another"
                    )
