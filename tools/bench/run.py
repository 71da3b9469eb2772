"""Latency and throughput beside the peers: the same weights, items and threads, interleaved in one run.

A peer is a rival way to run the network, such as eager PyTorch. A contender is a peer or one of our backends.

- Each contender first answers every item, which warms it up. It is timed only if its answers are right.
- A call goes from the raw item to its output, so encoding counts.
- Contenders take turns, so that a drift in the machine's speed affects all alike.
- For throughput the whole sample goes in one call, and each peer gets its best batch size.
- The first answer and the peak memory are measured in a fresh Python. torch.compile finds its cache warm there.
"""

import dataclasses
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.export.cases.choice import make_cases, sample
from graphkiln.export.cases.steadiness import steady
from graphkiln.export.reopening import original_of
from graphkiln.runtime.backends import NotRun
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import usable_cores
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed
from graphkiln.runtime.parity.comparison import compare, measure_spread
from graphkiln.runtime.parity.criteria import wrong_cases
from graphkiln.runtime.progress import Report
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.schema import unknown
from graphkiln.runtime.store.atomic import tidying_up
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.tools.bench import footprint
from graphkiln.tools.bench.arithmetic import Counter, peak
from graphkiln.tools.bench.contenders import COMPILED, EAGER, ON_PLAIN_ONNX, OPENVINO, PEERS, Contender, Ours
from graphkiln.tools.bench.own_tensors import EagerModule, PlainModule, as_given, export_module_plainly
from graphkiln.tools.bench.pytorch import PyTorch, export_plainly
from graphkiln.tools.diagnosis import versions
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.tasks.tensors.network import TensorModule

# Contenders take turns of this many items. A pause between turns lets the previous one's threads fall asleep.
_TURN = 25
_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    """One contender's figures. All are for one item a call, except `items_per_second`."""

    name: str
    precision: str
    speedup: float  # The baseline's total time over this one's.
    p50_ms: float
    p99_ms: float
    max_ms: float
    mean_ms: float
    encoding_p50_ms: float  # All that is not the network: checking, encoding, routing and padding.
    network_p50_ms: float  # From host arrays to host arrays.
    max_error: float  # Against the float64 original, in units of the spread.
    # A quick run leaves out the rest.
    items_per_second: float | None = None
    batch: int | None = None  # The batch size that gave `items_per_second`.
    gflop_an_item: float | None = None
    share_of_peak: float | None = None
    first_answer_s: float | None = None
    peak_mb: float | None = None


@dataclass(frozen=True)
class Benchmark:
    items: int
    repeats: int
    threads: int
    baseline: str
    machine: dict[str, str]
    peak_gflops: dict[str, float]
    results: tuple[Timing, ...]
    not_run: tuple[NotRun, ...]


def benchmark(
    opened: Sequence[Backend | NotRun],
    data: Path | None,
    options: ReadOptions,
    *,
    items: int,
    repeats: int,
    peers: Sequence[str] = (),
    quick: bool = False,
    throughput: bool = True,
    plain: Path | None = None,
    engine_dir: Path | None = None,
    module: object = None,
    report: Report,
) -> Benchmark:
    """Time one bundle's backends beside eager PyTorch and `peers`. If a backend uses a GPU, so does PyTorch.

    `plain` is a folder in which the peers' ONNX files are kept.
    """
    for peer in set(peers) - set(PEERS):
        raise unknown("peer", peer, PEERS)
    backends, not_run = [b for b in opened if isinstance(b, Backend)], [b for b in opened if isinstance(b, NotRun)]
    for backend in [each for each in backends if each.emulated]:
        backends.remove(backend)
        backend.close()
        not_run.append(NotRun(backend.name, backend.precision, "the driver is the stand-in, whose times are no GPU's"))
    if not backends:
        raise BackendUnavailable("no backend can run:" + "".join(f"\n  {n.backend}: {n.reason}" for n in not_run))
    bundle, threads = backends[0].bundle, backends[0].threads or usable_cores()
    checkpoint, codec = original_of(bundle, module), bundle.codec
    cases = make_cases(checkpoint, sample(checkpoint.task.examples(data, options, items), items), [], report)
    cases = steady(checkpoint, cases, np.array(bundle.manifest.spread), extend=False)
    judge, own = _Judge(bundle, cases, report), module is not None
    work = judge.items

    with ExitStack() as stack:
        stack.enter_context(tidying_up())
        stack.enter_context(checkpoint.network.borrowed())
        plain = plain or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        contenders: list[Contender] = [Ours(stack.enter_context(closing(backend))) for backend in backends]
        on_gpu = torch.cuda.is_available() and any(c.device == "cuda" for c in contenders) and not own
        made = _Peers(
            checkpoint, "cuda" if on_gpu else "cpu", threads, plain, cases, batches=throughput and not quick and not own
        )
        contenders.append(baseline := made.make(EAGER))
        for name in (name for peer, name in PEERS.items() if peer in peers and name != EAGER):
            if name == OPENVINO and not find_spec("openvino"):
                not_run.append(NotRun(name, "fp32", "it is not installed; run pip install openvino"))
                continue
            report(f"preparing {name}", 0, 1)
            try:
                (rival := made.make(name)).answer(work[:1])
                if own:  # A peer may well fail on someone's module, or be wrong.
                    judge.check(rival)
                contenders.append(rival)
            except Exception as error:
                if not (own or (name == COMPILED and isinstance(error, RuntimeError))):
                    raise
                not_run.append(NotRun(name, "fp32", str(error).strip().partition("\n")[0]))

        errors = [judge.check(contender) for contender in contenders]
        times = _interleave(contenders, work * repeats, report)
        unit = times[len(backends)][:, 0].mean()
        results = [_timing(*each, unit) for each in zip(contenders, times, errors, strict=True)]
        peaks: dict[str, float] = {}
        if not quick:
            file = stack.enter_context(footprint.scratch(codec, [case.item for case in cases]))
            results = _add_throughput(results, contenders, judge, repeats) if throughput else results
            results, peaks = _add_arithmetic(results, contenders, checkpoint, work, threads)
            for k, each in enumerate(contenders[: len(backends)] if own else contenders):  # No peer of a user's module.
                report(f"starting {each.name} afresh", k, len(contenders))
                path = (each.backend.bundle if isinstance(each, Ours) else bundle).path
                places = str(path), str(engine_dir) if engine_dir else None, file, str(plain)
                found = footprint.measure(footprint.Job(each.name, each.precision, each.device, threads, *places))
                results[k] = dataclasses.replace(results[k], first_answer_s=found.first_answer_s, peak_mb=found.peak_mb)
    machine = versions() | ({"openvino": version("openvino")} if "openvino" in peers and find_spec("openvino") else {})
    return Benchmark(len(cases), repeats, threads, baseline.name, machine, peaks, tuple(results), tuple(not_run))


@dataclass
class _Peers:
    checkpoint: Checkpoint
    device: str
    threads: int
    folder: Path
    cases: list[Case]
    batches: bool

    def make(self, name: str) -> Contender:
        network, codec = self.checkpoint.network, self.checkpoint.task.codec
        if name not in ON_PLAIN_ONNX:
            if isinstance(network, TensorModule):
                return EagerModule(network, compiled=name == COMPILED)
            return PyTorch(self.checkpoint, self.device, compiled=name == COMPILED)
        peer = ON_PLAIN_ONNX[name](codec, self.folder, self.threads)
        if isinstance(network, TensorModule):
            export_module_plainly(
                network,
                max((case.item for case in self.cases), key=lambda x: min(x.sizes.values(), default=0)),
                self.folder,
            )
            return PlainModule(peer, network.codec)
        export_plainly(self.checkpoint, self.folder, batches=self.batches)
        peer.batches = peer.batches if self.batches else (1,)
        return peer


class _Judge:
    """Nothing is timed before it has answered every item rightly, which also warms it up."""

    def __init__(self, bundle: Bundle, cases: list[Case], report: Report) -> None:
        self.codec, self.cases, self.report = bundle.codec, cases, report
        self.spread = np.maximum(bundle.manifest.spread, measure_spread(bundle.codec, cases))
        self.items = [as_given(self.codec, x.item) if isinstance(self.codec, TensorCodec) else x.item for x in cases]

    def check(self, contender: Contender, batch: int | None = None) -> float:
        self.report(f"checking {contender.name}", 0, 1)
        items = self.items
        for _ in range(3 if contender.device == "cuda" else 1):  # CUDA graphs are recorded on a shape's second run.
            outputs = contender.answer(items, batch) if batch else [contender.answer([item])[0] for item in items]
        if isinstance(codec := self.codec, TensorCodec):
            outputs = [codec.flattened(case.item, each) for case, each in zip(self.cases, outputs, strict=True)]
        found = [compare(self.codec, self.spread, *pair) for pair in zip(self.cases, outputs, strict=True)]
        for wrong in wrong_cases(contender.precision, found, one_bucket=True):
            raise CheckFailed(f"{contender.name} is not timed: it is wrong on {wrong.case.name}: {wrong.describe()}")
        return max(deviation.worst for deviation in found)


def _interleave(contenders: Sequence[Contender], items: Sequence[Any], report: Report) -> list[np.ndarray]:
    """For each contender, an array (calls, 2) of milliseconds: the whole call, and the network's part of it."""
    times: list[list[tuple[float, float]]] = [[] for _ in contenders]
    for start in range(0, len(items), _TURN):
        report("timing", start, len(items))
        for contender, own in zip(contenders, times, strict=True):
            time.sleep(_PAUSE_SECONDS)
            contender.answer([items[start - 1]])
            for item in items[start : start + _TURN]:
                before = contender.spent()
                own.append((_seconds(contender, [item], 1), contender.spent() - before))
    return [1000 * np.array(own) for own in times]


def _seconds(contender: Contender, items: Sequence[Any], batch: int) -> float:
    started = time.perf_counter()
    contender.answer(items, batch)
    return time.perf_counter() - started


def _timing(contender: Contender, times: np.ndarray, error: float, baseline: float) -> Timing:
    total, network = times.T
    p50, p99, most = np.percentile(total, [50, 99, 100]).tolist()
    mean, parts = float(total.mean()), (float(np.median(total - network)), float(np.median(network)))
    return Timing(contender.name, contender.precision, float(baseline) / mean, p50, p99, most, mean, *parts, error)


def _add_throughput(results: list[Timing], contenders: list[Contender], judge: _Judge, repeats: int) -> list[Timing]:
    """The whole sample in one call. Each contender's batch grows for as long as that makes it faster."""
    items, batches = judge.items, []
    for contender, result in zip(contenders, results, strict=True):
        seconds = {1: result.mean_ms / 1000 * len(items)} if 1 in contender.batches else {}
        for batch in (batch for batch in contender.batches if batch > 1):
            judge.check(contender, batch)
            seconds[batch] = _seconds(contender, items, batch)
            if batch >= len(items) or seconds[batch] > 1.1 * min(seconds.values()):
                break
        batches.append(min(seconds, key=seconds.__getitem__))
    totals = np.zeros(len(contenders))
    for k in np.tile(range(len(contenders)), repeats):
        judge.report("timing batches", k, len(contenders))
        time.sleep(_PAUSE_SECONDS)
        totals[k] += _seconds(contenders[k], items, batches[k])
    return [
        dataclasses.replace(result, items_per_second=repeats * len(items) / float(total), batch=batch)
        for result, total, batch in zip(results, totals, batches, strict=True)
    ]


def _add_arithmetic(
    results: list[Timing], contenders: list[Contender], checkpoint: Checkpoint, items: list[Any], threads: int
) -> tuple[list[Timing], dict[str, float]]:
    counter, peaks, added = Counter(checkpoint, items), {}, []
    for contender, result in zip(contenders, results, strict=True):
        operations, share = counter.mean(contender), None
        time.sleep(_PAUSE_SECONDS)
        if most := peak(contender.device, contender.precision, threads):
            peaks[f"{contender.device} {contender.precision}"] = most / 1e9
            share = operations / (result.mean_ms / 1000) / most
        added.append(dataclasses.replace(result, gflop_an_item=operations / 1e9, share_of_peak=share))
    return added, peaks
