"""Latency and throughput beside eager PyTorch: the same weights, items and threads, interleaved in one run."""

import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.export.cases import make_cases, sample
from graphkiln.runtime.backends.onnxruntime_cpu import ort, usable_cores
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.comparison import FP32_TOLERANCE, compare, measure_spread
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.model import load
from graphkiln.runtime.progress import Report
from graphkiln.runtime.records import ReadOptions
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original

EAGER = "eager PyTorch"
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
    items_per_second: float
    speedup: float  # Eager PyTorch's total time over this one's.
    max_error: float  # Against the float64 original, in units of the spread.


@dataclass(frozen=True)
class Benchmark:
    items: int
    repeats: int
    threads: int
    machine: dict[str, str]
    results: tuple[Timing, ...]


def benchmark(
    path: Path,
    data: Path | None,
    options: ReadOptions,
    *,
    backend: str,
    threads: int | None,
    items: int,
    repeats: int,
    report: Report,
) -> Benchmark:
    """One item a call, from the raw item to the answer. Every contender's answers are checked first."""
    bundle, checkpoint, threads = open_bundle(path), read_checkpoint(path), threads or usable_cores()
    cases = make_cases(checkpoint, sample(checkpoint.task.examples(data, options, items), items), [], report)
    spread = np.maximum(bundle.manifest.spread, measure_spread(bundle.codec, cases))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with load(path, backend, threads=threads) as model:
            contenders: dict[str, Callable[[Any], Any]] = {
                model.backend: lambda item: model.predict([item])[0],
                EAGER: Original(checkpoint, "float32"),
            }
            errors = {}
            for name, answer in contenders.items():  # This also warms every bucket that will be timed.
                errors[name] = max(compare(bundle.codec, spread, case, answer(case.item)).worst for case in cases)
            if errors[model.backend] > FP32_TOLERANCE:
                raise CheckFailed(
                    f"{model.backend} is off by {errors[model.backend]:.2g} of the spread; run `graphkiln verify`"
                )
            times = _interleave(contenders, [case.item for case in cases] * repeats, report)
    finally:
        torch.set_num_threads(before)

    results = []
    for name, ms in times.items():
        p50, p99 = np.percentile(ms, [50, 99]).tolist()
        mean = float(ms.mean())
        results.append(
            Timing(name, "fp32", p50, p99, mean, 1000 / mean, float(times[EAGER].mean()) / mean, errors[name])
        )
    return Benchmark(len(cases), repeats, threads, describe_machine(), tuple(results))


def _interleave(
    contenders: dict[str, Callable[[Any], Any]], items: Sequence[Any], report: Report
) -> dict[str, np.ndarray]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for start in range(0, len(items), _TURN):
        report("timing", start, len(items))
        for name, answer in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            answer(items[start - 1])
            for item in items[start : start + _TURN]:
                started = time.perf_counter()
                answer(item)
                times[name].append(1000 * (time.perf_counter() - started))
    return {name: np.array(values) for name, values in times.items()}


def describe_machine() -> dict[str, str]:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "cpu": cpu,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "onnxruntime": ort.__version__,
    }
