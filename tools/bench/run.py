"""Latency and throughput beside the peers: the same weights, items and threads, interleaved in one run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.export.cases import make_cases, sample
from graphkiln.runtime.backends.base import Backend, GpuBackend
from graphkiln.runtime.comparison import compare, measure_spread
from graphkiln.runtime.cpu import usable_cores
from graphkiln.runtime.criteria import wrong_cases
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.golden import Case
from graphkiln.runtime.progress import Report
from graphkiln.runtime.records import ReadOptions
from graphkiln.tools.contenders import Contender, Ours, PyTorch
from graphkiln.tools.diagnosis import versions
from graphkiln.train.checkpoint import read_checkpoint

# Contenders take turns of this many items. Between turns the last one's threads are left to fall asleep.
_TURN = 25
_PAUSE_SECONDS = 0.03


@dataclass(frozen=True)
class Timing:
    name: str
    precision: str
    p50_ms: float
    p99_ms: float
    mean_ms: float
    network_p50_ms: float  # From host arrays to host arrays; the rest is encoding.
    items_per_second: float
    speedup: float  # The baseline's total time over this one's.
    max_error: float  # Against the float64 original, in units of the spread.


@dataclass(frozen=True)
class Benchmark:
    items: int
    repeats: int
    threads: int
    baseline: str
    machine: dict[str, str]
    results: tuple[Timing, ...]


def benchmark(
    backends: Sequence[Backend],
    data: Path | None,
    options: ReadOptions,
    *,
    items: int,
    repeats: int,
    compiled: bool = False,
    report: Report,
) -> Benchmark:
    """One item a call, on backends of one bundle. With a GPU backend among them, PyTorch runs on the GPU too."""
    bundle, threads = backends[0].bundle, backends[0].threads or usable_cores()
    checkpoint = read_checkpoint(bundle.path)
    cases = make_cases(checkpoint, sample(checkpoint.task.examples(data, options, items), items), [], report)
    spread = np.maximum(bundle.manifest.spread, measure_spread(bundle.codec, cases))
    device = "cuda" if torch.cuda.is_available() and any(isinstance(b, GpuBackend) for b in backends) else "cpu"

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        peers = [PyTorch(checkpoint, device, compiled=each) for each in dict.fromkeys([False, compiled])]
        contenders = [*map(Ours, backends), *peers]
        errors = [_check(contender, bundle.codec, spread, cases, report) for contender in contenders]
        times = _interleave(contenders, [case.item for case in cases] * repeats, report)
    finally:
        torch.set_num_threads(before)

    baseline = times[len(backends)][:, 0].mean()
    results = []
    for contender, error, (total, network) in zip(contenders, errors, (ms.T for ms in times), strict=True):
        p50, p99, mean = float(np.median(total)), float(np.percentile(total, 99)), float(total.mean())
        speeds = float(np.median(network)), 1000 / mean, float(baseline / mean)
        results.append(Timing(contender.name, contender.precision, p50, p99, mean, *speeds, error))
    return Benchmark(len(cases), repeats, threads, peers[0].name, versions(), tuple(results))


def _check(contender: Contender, codec: Any, spread: np.ndarray, cases: list[Case], report: Report) -> float:
    """Nothing is timed before it has answered every item rightly, which also warms it up."""
    report(f"checking {contender.name}", 0, 1)
    for _ in range(3 if "GPU" in contender.name else 1):  # CUDA graphs are recorded on a shape's second run.
        found = [compare(codec, spread, case, contender.answer(case.item)) for case in cases]
    for wrong in wrong_cases(contender.precision, found, one_bucket=True):
        raise CheckFailed(f"{contender.name} is not timed, since it is wrong on {wrong.case.name}: {wrong.describe()}")
    return max(deviation.worst for deviation in found)


def _interleave(contenders: Sequence[Contender], items: Sequence[Any], report: Report) -> list[np.ndarray]:
    """For each contender, (calls, 2) milliseconds: in all, and in the network."""
    times: list[list[tuple[float, float]]] = [[] for _ in contenders]
    for start in range(0, len(items), _TURN):
        report("timing", start, len(items))
        for contender, own in zip(contenders, times, strict=True):
            time.sleep(_PAUSE_SECONDS)
            contender.answer(items[start - 1])
            for item in items[start : start + _TURN]:
                contender.network_seconds, started = 0.0, time.perf_counter()
                contender.answer(item)
                own.append((time.perf_counter() - started, contender.network_seconds))
    return [1000 * np.array(own) for own in times]
