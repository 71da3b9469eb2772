"""Makes the tables "From C" in docs/speed.md. Run `make sdk` and `make bench ARGS="--prepare MUTAG"` first."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from timeit import repeat
from typing import Any

import numpy as np

from graphkiln.export import export, pack
from graphkiln.runtime import Word, load, read_graphs
from graphkiln.runtime.readers.alist import read_alist
from graphkiln.train.tasks.decoding.channel import transmit

_SDK, _MUTAG = Path("build/sdk").resolve(), Path("build/bench/MUTAG/model.kiln")
_CODES = {"96.3.963": ("96.3.963.alist", 20_000), "WiMAX (576, 288)": ("WIMAX_288_576.alist", 4000)}
_STARTS, _PASSES = 9, 7
_FIRST_ANSWER = """
import sys, time
started = time.perf_counter()
from graphkiln.runtime import Graph, load
load(sys.argv[1], "native-cpu", threads=1).predict([Graph(*eval(sys.argv[2]))])
print(time.perf_counter() - started, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def _numbers(*command: object) -> np.ndarray:
    return np.array(subprocess.check_output(list(map(str, command))).split(), float)


def graphs(data: Path, folder: Path) -> None:
    items: list[Any] = list(read_graphs(data / "graphs/benchmark/MUTAG.zip"))
    parts = [[[g.num_nodes, len(g.edges)], g.node_labels, g.edges] for g in items]
    np.concatenate([x for each in parts for x in each], axis=None).astype(np.int32).tofile(folder / "graphs")
    pack(_MUTAG, out=(file := folder / "mutag.gk"))
    first = repr((items[0].num_nodes, items[0].edges.tolist(), items[0].node_labels.tolist()))
    runs: dict[str, list[Any]] = {"C": [], "Python": []}
    with load(_MUTAG, "native-cpu", threads=1) as model:
        for _ in range(_STARTS):  # In turns, since the machine's speed drifts.
            runs["C"].append(_numbers(folder / "time", file, folder / "graphs", 1, 1))
            passes = repeat(lambda: [model.predict([item]) for item in items], number=1, repeat=_PASSES)
            start = _numbers(sys.executable, "-c", _FIRST_ANSWER, _MUTAG, first)
            runs["Python"].append([*start, min(passes) / len(items)])
    for name, found in runs.items():
        seconds, kilobytes, call = np.median(found, axis=0)
        print(f"| {name} | {1e3 * seconds:.0f} ms | {kilobytes * 1024 / 1e6:.0f} MB | {1e3 * call:.2f} ms |")


def words(data: Path, folder: Path) -> None:
    for name, (alist, count) in _CODES.items():
        code, bundle = read_alist(data / "ldpc" / alist), folder / f"{alist}.kiln"
        export("artifacts/ldpc", data / "ldpc" / alist, out=bundle, batch=1)
        pack(bundle, out=(file := folder / f"{alist}.gk"))
        for snr_db in (2, 4):
            sent, llr = transmit(code, count, snr_db, 0, np.random.default_rng(0))
            llr.astype(np.float32).tofile(folder / "words")
            lost = ((load(file).predict(list(map(Word, llr))) > 0) != sent).any(axis=1).mean()
            timer = folder / "time", file, folder / "words", 1
            runs = [[_numbers(*timer, batch)[2] for batch in (1, 256)] for _ in range(_STARTS)]
            alone, batched = np.median(runs, axis=0)
            rate = len(code.message_bits) / batched / 1e6
            print(f"| {name} | {snr_db} dB | {lost:.4f} | {1e6 * alone:.1f} µs | {rate:.1f} Mbit/s |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        link = f"-I{_SDK}/include", f"-L{_SDK}/lib", f"-Wl,-rpath,{_SDK}/lib", "-lgraphkiln"
        subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", f"{scratch}/time", *link], check=True)
        for table in (graphs, words):
            table(Path(os.environ["GRAPHKILN_DATA"]), Path(scratch))
