"""One loaded model under threads, after a fork, and after it is closed."""

import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from graphkiln.export.capture.raising import raise_program
from graphkiln.runtime import Graph, InputError, load
from graphkiln.runtime.store.bundle import open_bundle
from programs import on_the_cpu
from support import FORMATS, LONG, fork_while_busy, random_classifier, ring

BACKENDS = pytest.mark.parametrize("backend", ["native-cpu", "onnxruntime-cpu"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or forks")


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@pytest.mark.slow
@on_linux
@BACKENDS
def test_eight_threads_get_right_answers_and_memory_does_not_grow(graph_bundle, backend):
    bundle = open_bundle(graph_bundle)
    cases = [case for case in bundle.cases() if not case.edge]
    tolerance, calls = 1e-4 * np.array(bundle.manifest.spread), 100_000 if LONG else 1600

    def work(seed, count):
        """Single items and batches, with bad input and warm-ups between them."""
        rng = np.random.default_rng(seed)
        for kind in rng.random(count):
            chosen = [cases[k] for k in rng.integers(len(cases), size=1 if kind < 0.9 else 5)]
            if kind < 0.05:
                with pytest.raises(InputError, match="item 1"):
                    model.predict([chosen[0].item, ring(3, [9] * 3)])
            elif kind < 0.0502:
                model.warmup()
            else:
                found = model.predict([case.item for case in chosen])
                assert (np.abs(found - [case.expected for case in chosen]) <= tolerance).all()

    with load(graph_bundle, backend, threads=2) as model, ThreadPoolExecutor(8) as pool:
        model.warmup()
        list(pool.map(work, range(8), [max(100, calls // 40)] * 8))
        before = resident_mb()
        list(pool.map(work, range(8, 16), [calls // 8] * 8))
        grown = resident_mb() - before
    print(f"{backend}: {calls} calls, {grown:+.1f} MB")
    # ONNX Runtime's arenas still double when more threads than ever before meet in one bucket.
    assert grown < (8 if backend == "native-cpu" else 64)


@BACKENDS
def test_a_closed_model_says_so(graph_bundle, backend):
    with load(graph_bundle, backend) as model:
        model.predict([ring(3, [0] * 3)])
    model.close()
    for use in (lambda: model.predict([ring(3, [0] * 3)]), model.warmup):
        with pytest.raises(InputError, match="closed"):
            use()


@on_linux
@BACKENDS
def test_a_model_works_after_a_fork_made_while_other_threads_use_it(graph_bundle, backend):
    done = fork_while_busy(graph_bundle, backend)
    assert (done.returncode, done.stdout) == (0, "answered\n" * 4), done.stderr


@BACKENDS
def test_a_loaded_model_never_answers_from_a_bundle_that_replaced_its_own(graph_bundle, copy, backend):
    case, live = open_bundle(graph_bundle).cases()[0], copy(graph_bundle)
    with load(live, backend) as warm, load(live, backend) as cold:
        warm.warmup()
        live.rename(live.with_name("old"))
        copy(graph_bundle)
        np.testing.assert_allclose(warm.predict([case.item])[0], case.expected, rtol=1e-3)
        cold._backend.forget()  # As in a forked child. Until then native-cpu has all that it needs, from loading.
        with pytest.raises(InputError, match="replaced or removed"):
            cold.predict([case.item])


@BACKENDS
def test_a_warm_model_keeps_its_weights_when_its_files_are_overwritten(copy, backend):
    """As `cp` does it: the file stays, and its content changes."""
    live = copy(FORMATS / "2/ppgn.kiln")
    graphs = [case.item for case in open_bundle(live).cases()]
    with load(live, backend, threads=1) as model:
        model.warmup()
        before = model.predict(graphs)
        for file in live.glob("*/weights.*"):
            file.write_bytes(bytes(file.stat().st_size))
        np.testing.assert_array_equal(model.predict(graphs), before)


@BACKENDS
def test_a_loaded_model_outlives_its_link_and_the_working_folder(graph_bundle, tmp_path, monkeypatch, backend):
    case = open_bundle(graph_bundle).cases()[0]
    monkeypatch.chdir(tmp_path)
    Path("current").symlink_to(graph_bundle)
    with load("current", backend) as model:
        Path("current").unlink()
        monkeypatch.chdir(tmp_path.parent)
        np.testing.assert_allclose(model.predict([case.item])[0], case.expected, rtol=1e-3)


@on_linux
def test_native_cpu_keeps_no_memory_from_colouring_a_huge_graph():
    """A graph without edges has two colours, so the 100 MB that it takes are all for the colouring."""
    checkpoint = random_classifier([ring(5)], width=2, blocks=1)
    machine = on_the_cpu(raise_program(checkpoint.task, checkpoint.network), checkpoint.task.codec)
    inputs = [checkpoint.task.codec.encode(Graph(1450))]
    before = resident_mb()
    machine(inputs)
    ctypes.CDLL(None).malloc_trim(0)  # After earlier tests' large arrays, glibc keeps what is freed.
    assert resident_mb() - before < 64
