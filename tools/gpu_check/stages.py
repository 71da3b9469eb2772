"""The checks themselves. Each returns its findings, or raises."""

import dataclasses
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.export.building import build_opened
from graphkiln.export.cases import make_cases
from graphkiln.runtime.backends import BACKENDS, open_backend
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.native.cuda.backend import NativeCuda
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.model import Model
from graphkiln.runtime.parity.check import check_parity
from graphkiln.runtime.parity.comparison import measure_spread
from graphkiln.runtime.parity.criteria import DEFAULT_BUDGET
from graphkiln.runtime.progress import silent
from graphkiln.runtime.store.bundle import Bucket, Bundle, BundleManifest, open_bundle
from graphkiln.runtime.store.engines import engine_root
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.runtime.tasks.graphs.steps import ppgn
from graphkiln.runtime.tasks.steps import Network
from graphkiln.runtime.text.records import ReadOptions, Record
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.tasks.graphs.generated import molecule_like_graphs, write_graph_text
from graphkiln.train.tasks.graphs.regression import RegressionTask

_CONFIG = PPGNConfig.preset("network-1")


@dataclasses.dataclass(frozen=True)
class _InMemory(Bundle):
    """All of a bundle that native-cuda reads, without the libraries that files need."""

    steps: Network
    golden: list[Case]

    def network(self) -> Network:
        return self.steps

    def cases(self) -> list[Case]:
        return self.golden


def _ppgn() -> tuple[Checkpoint, list[Record]]:
    records = [Record(record.item, id=k) for k, record in enumerate(molecule_like_graphs(100))]
    task = RegressionTask(_CONFIG, GraphEncoding.fit([record.item for record in records]), (Target("a"), Target("b")))
    torch.manual_seed(0)
    network = task.network().eval()
    for weight in network.parameters():
        if weight.ndim == 1:  # Zero biases would hide a missing mask.
            torch.nn.init.normal_(weight, std=0.01)
    return Checkpoint(task, network), records


def in_memory(folder: Path) -> Bundle:
    checkpoint, records = _ppgn()
    task, largest = checkpoint.task, checkpoint.task.largest({"nodes": 28}, None)
    assert isinstance(task, RegressionTask)
    edges = task.edge_cases([record.item for record in records], [largest, {"nodes": 3}, {"nodes": 16}])
    cases = make_cases(checkpoint, records, [Record(item, id=name) for name, item in edges], silent)
    spread = tuple(measure_spread(task.codec, cases).tolist())
    manifest = BundleManifest({}, ("fp32", "bf16"), (Bucket("dense", 1, largest, 0),), (), DEFAULT_BUDGET, spread)
    weights = {name: value.numpy() for name, value in checkpoint.network.state_dict().items()}
    return _InMemory(folder, manifest, task.codec, "memory", {}, ppgn(_CONFIG, weights, task.encoding, 2), cases)


def check_in_memory(folder: Path, precision: str) -> dict[str, Any]:
    bundle = in_memory(folder)
    built = build_opened(bundle, NativeCuda.name, precision, folder, None, silent, measure=False)
    return {"layers": built.layers} | _check(NativeCuda(bundle, precision, None, Path(built.folder)))


def export_work(decoder: Path | None, out: Path) -> dict[str, Any]:
    from graphkiln.export.exporter import export

    if decoder:
        export(decoder, _code(), out=out, precision=["fp32", "bf16"])
    else:
        checkpoint, records = _ppgn()
        write_checkpoint(checkpoint, out.with_suffix(""), force=True)
        write_graph_text(out.with_suffix(".txt"), (dataclasses.replace(record, target=0) for record in records))
        export(out.with_suffix(""), [record.item for record in records], out=out, buckets=4)
    return {}


def check_exported(path: Path, backend: str, precision: str) -> dict[str, Any]:
    bundle = open_bundle(path)
    return {"layers": _built(bundle, backend, precision)} | _check(open_backend(bundle, backend, precision, None))


def time_beside_pytorch(path: Path, backends: Sequence[str]) -> dict[str, Any]:
    from graphkiln.tools.bench.run import benchmark

    bundle, graphs = open_bundle(path), path.with_suffix(".txt")
    if NativeCuda.name in backends:
        _built(bundle, NativeCuda.name, "fp32")
    opened, data = (
        [open_backend(bundle, name, "fp32", None) for name in backends],
        graphs if graphs.exists() else _code(),
    )
    peers = ["compile"] if torch.cuda.is_available() else []
    return {
        "benchmark": benchmark(
            opened, data, ReadOptions(), items=100, repeats=3, peers=peers, quick=True, report=silent
        )
    }


def _built(bundle: Bundle, backend: str, precision: str) -> dict[str, int]:
    if not BACKENDS[backend].builder:
        return {}
    return build_opened(bundle, backend, precision, engine_root(bundle, None), None, silent).layers


def _check(backend: Backend) -> dict[str, Any]:
    with closing(backend):
        cases = backend.bundle.cases()
        parity = check_parity(backend, cases).require("on a second load")
        (model := Model(backend)).warmup()
        items = [case.item for case in cases if not case.edge]
        return {"parity": parity, "repeated_calls": _repeat_and_interleave(model, items[:40])} | _speed(model, items)


def _repeat_and_interleave(model: Model, items: Sequence[Any]) -> int:
    """An item's answer must not depend on what ran before it, or beside it in another thread."""
    first = [model.predict([item]) for item in items]
    order = np.random.default_rng(0).integers(len(items), size=400).repeat(np.tile([1, 2], 200)).tolist()
    with ThreadPoolExecutor(4) as pool:
        for run in (map, pool.map):
            for k, answer in zip(order, run(lambda k: model.predict([items[k]]), order), strict=True):
                if not np.abs(answer - first[k]).max() <= 1e-5 * np.abs(first[k]).max():
                    raise CheckFailed(f"item {k} got {first[k]} at first, and {answer} later")
    return 2 * len(order)


def _speed(model: Model, items: list[Any]) -> dict[str, float]:
    """One item's time includes making it."""

    def seconds(batch: list[Any]) -> float:
        started = time.perf_counter()
        model.predict([dataclasses.replace(batch[0])] if len(batch) == 1 else batch)
        return time.perf_counter() - started

    alone = [seconds([item]) for item in items[:100] * 3]
    return {"p50_us": 1e6 * float(np.median(alone)), "items_per_second": 10 * len(items) / seconds(10 * items)}


def _code() -> Path | None:
    """Without it, the decoder makes a code of its own."""
    path = Path(os.environ.get("GRAPHKILN_DATA", "."), "ldpc/96.3.963.alist")
    return path if path.exists() else None
