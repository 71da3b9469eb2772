"""The tables of docs/c.md. Run `make sdk` and `make bench ARGS="--prepare MUTAG"` first."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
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
    in_c = np.median([_numbers(folder / "time", file, folder / "graphs", 1, 1) for _ in range(_STARTS)], axis=0)
    in_python = np.median(
        [_numbers(sys.executable, "-c", _FIRST_ANSWER, _MUTAG, first) for _ in range(_STARTS)], axis=0
    )
    with load(_MUTAG, "native-cpu", threads=1) as model:
        ends = [perf_counter()]
        for _ in range(_PASSES):
            for item in items:
                model.predict([item])
            ends.append(perf_counter())
    rows: dict[str, Any] = {"C": in_c, "Python": [*in_python, np.diff(ends).min() / len(items)]}
    for name, (seconds, kilobytes, call) in rows.items():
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
            alone, batched = (_numbers(folder / "time", file, folder / "words", 1, size)[2] for size in (1, 256))
            rate = len(code.message_bits) / batched / 1e6
            print(f"| {name} | {snr_db} dB | {lost:.4f} | {1e6 * alone:.1f} µs | {rate:.1f} Mbit/s |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        link = f"-I{_SDK}/include", f"-L{_SDK}/lib", f"-Wl,-rpath,{_SDK}/lib", "-lgraphkiln"
        subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", f"{scratch}/time", *link], check=True)
        for table in (graphs, words):
            table(Path(os.environ["GRAPHKILN_DATA"]), Path(scratch))
