"""`make gpu-check`: parity, repeated and interleaved calls, and the benchmark, on every backend that is present.

It writes one JSON report. It imports neither Typer nor Rich, so it runs from a checkout on a bare PyTorch image.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.export.building import build
from graphkiln.export.exporter import export
from graphkiln.runtime.backends import BACKENDS, open_backend
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.graphs.encoding import GraphEncoding
from graphkiln.runtime.model import Model
from graphkiln.runtime.parity import check_parity
from graphkiln.runtime.progress import silent
from graphkiln.runtime.readers.graphs import read_graphs
from graphkiln.runtime.records import ReadOptions
from graphkiln.tools.bench.run import benchmark
from graphkiln.tools.diagnosis import BackendState, diagnose
from graphkiln.tools.plain import to_json
from graphkiln.train.generated import molecule_like_graphs, write_graph_text
from graphkiln.train.networks.ppgn import PPGN
from graphkiln.train.networks.ppgn_config import PPGNConfig
from graphkiln.train.own_loop import save_checkpoint

_STARTED = time.monotonic()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--decoder", type=Path, default=Path("artifacts/ldpc"), help="a decoder's checkpoint")
    parser.add_argument("--backend", action="append", choices=list(BACKENDS), help="only these; repeatable")
    arguments = parser.parse_args()

    diagnosis = diagnose()
    states = [state for state in diagnosis.backends if state.name in (arguments.backend or BACKENDS)]
    report: dict[str, Any] = {"machine": diagnosis, "work": {}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        graphs = _real("graphs/benchmark/MUTAG.zip") or folder / "generated-molecules.txt"
        if not graphs.exists():
            write_graph_text(graphs, molecule_like_graphs(188))
        work = {
            f"PPGN 3 x 400, untrained, on {graphs.name}": (_wide_ppgn(graphs, folder / "ppgn"), graphs, ["fp32"]),
            "decoder": (arguments.decoder, _real("ldpc/96.3.963.alist"), ["fp32", "bf16"]),
        }
        for k, (name, (checkpoint, data, precisions)) in enumerate(work.items()):
            _note(f"exporting {name}")
            export(checkpoint, data, out=folder / f"{k}.kiln", precision=precisions, buckets=4)
            report["work"][name] = check_bundle(folder / f"{k}.kiln", data, states)
            arguments.out.write_text(json.dumps(to_json(report), indent=2))

    results = [result for work in report["work"].values() for result in work["backends"]]
    failed = any(r["status"] == "failed" for r in results) or any("error" in w for w in report["work"].values())
    on_gpu = any(result["status"] == "passed" and BACKENDS[result["backend"]].gpu for result in results)
    _note(f"wrote {arguments.out}: {'FAILED' if failed else 'passed' if on_gpu else 'no GPU backend ran'}")
    return 1 if failed else 0 if on_gpu else 3


def check_bundle(path: Path, data: Path | None, states: list[BackendState]) -> dict[str, Any]:
    """One backend's failure is recorded, and the others still run."""
    bundle, results, sound = open_bundle(path), [], []
    with ExitStack() as stack:
        for precision in bundle.manifest.precisions:
            for state in states:
                result: dict[str, Any] = {"backend": state.name, "precision": precision}
                reason = state.problem or state.precisions[precision]
                if not reason and precision != "fp32" and not BACKENDS[state.name].gpu:
                    reason = "lower precisions are checked on the GPU only"
                try:
                    if not reason:
                        if BACKENDS[state.name].builder:
                            result["layers"] = build(path, state.name, precision=precision).layers
                        backend = stack.enter_context(closing(open_backend(bundle, state.name, precision, None)))
                        result["parity"] = check_parity(backend, bundle.cases()).require("on a second load")
                        result["repeated_calls"] = _repeat_and_interleave(backend)
                        sound.append(backend)
                    result |= {"status": "not run" if reason else "passed", "reason": reason}
                except Exception as error:
                    result |= {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
                _note(f"{state.name}, {precision}: {result['status']}; {result['reason'] or ''}".rstrip("; "))
                results.append(result)
        if not sound:
            return {"backends": results}
        try:
            peers = ["compile"] if torch.cuda.is_available() else []
            timed = benchmark(sound, data, ReadOptions(), items=100, repeats=3, peers=peers, quick=True, report=silent)
        except Exception as error:
            _note(f"the benchmark failed: {error}")
            return {"backends": results, "error": f"{type(error).__name__}: {error}"}
    for row in timed.results:
        _note(f"{row.name}, {row.precision}: {1000 * row.network_p50_ms:.0f} µs; {1000 * row.p50_ms:.0f} with encoding")
    return {"backends": results, "benchmark": timed}


def _repeat_and_interleave(backend: Backend) -> int:
    """An item's answer must not depend on what ran before it, or beside it in another thread."""
    model, items = Model(backend), [case.item for case in backend.bundle.cases()[:40]]
    model.warmup()
    first = [model.predict([item]) for item in items]
    order = np.random.default_rng(0).integers(len(items), size=400).repeat(np.tile([1, 2], 200)).tolist()
    with ThreadPoolExecutor(4) as pool:
        for run in (map, pool.map):
            for k, answer in zip(order, run(lambda k: model.predict([items[k]]), order), strict=True):
                if not np.abs(answer - first[k]).max() <= 1e-5 * np.abs(first[k]).max():
                    raise CheckFailed(f"item {k} got {first[k]} at first, and {answer} later")
    return 2 * len(order)


def _wide_ppgn(graphs: Path, out: Path) -> Path:
    records = list(read_graphs(graphs, ReadOptions()))
    encoding = GraphEncoding.fit([record.item for record in records], "authors")
    torch.manual_seed(0)
    save_checkpoint(PPGN(PPGNConfig(width=400), encoding.channels, 2), out, encoding=encoding, classes=[0, 1])
    return out


def _real(name: str) -> Path | None:
    path = Path(os.environ.get("GRAPHKILN_DATA", "."), name)
    return path if path.exists() else None


def _note(text: str) -> None:
    print(f"[{time.monotonic() - _STARTED:4.0f} s] {text}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
