"""The decoder's kernel, in Triton's interpreter and through its compiler; and its launch, on the stand-in device."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")


from graphkiln.export import build, export
from graphkiln.runtime import load, verify
from graphkiln.runtime.backends.native.cuda import decoder, decoder_kernel, interpreter
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.decoding.lessons import MixedData
from graphkiln.train.tasks.decoding.sum_product_task import SumProductTask
from support import awkward_decoder, randomised, steps_of


@pytest.fixture(scope="module")
def tiny_bundle(tmp_path_factory):
    folder, task = tmp_path_factory.mktemp("tiny"), SumProductTask(DecoderConfig(2, 4, 1), MixedData())
    write_checkpoint(Checkpoint(task, randomised(task.network())), folder / "c", force=False)
    export(folder / "c", [record.item for record in task.draw(2, np.random.default_rng(0))], out=folder / "b", batch=1)
    return folder / "b"


@pytest.mark.parametrize("tile", [8, None])
def test_words_are_answered_as_by_the_original_in_one_tile_or_many(tile, monkeypatch):
    checkpoint, words = awkward_decoder(rounds=2)
    if tile:
        words, whole = words[-3:], decoder._tables
        monkeypatch.setattr(decoder, "_tables", lambda tables, _: whole(tables, tile))
    bundle = SimpleNamespace(codec=checkpoint.task.codec, largest={}, network=lambda: steps_of(checkpoint))
    outputs = interpreter.Interpreted(bundle, "fp32", None).answer(words)
    np.testing.assert_allclose(outputs, list(map(Original(checkpoint), words)), rtol=1e-5, atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sound", "planted", "status"),
    [
        pytest.param("import triton\n", "import triton\n", "emulated", id="none"),
        pytest.param("halves = tl.where(real, halves, 0.0)", "halves = halves + 0.0", "failed", id="mask"),
        pytest.param("(row < DEGREE)", "(row < DEGREE - 1)", "failed", id="tile's edge"),
        pytest.param("1, ROUNDS)", "1, ROUNDS - 1)", "failed", id="a round short"),
    ],
)
def test_a_fault_in_the_kernel_is_caught(tiny_bundle, plant, sound, planted, status):
    plant(decoder_kernel, sound, planted)
    assert verify(tiny_bundle, "native-cuda", emulate=True).status == status


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 89, 90, 120])
def test_it_is_one_launch_that_fits_and_does_not_spill(arch, shipped_decoder, compiled_usage):
    program = decoder.DecoderProgram(open_bundle(shipped_decoder).network().steps[0])
    [launch] = {each.binary: each for size in program.capacities for each in program.plan(size).launches}.values()
    usage = compiled_usage(launch, arch)
    assert re.search(r"STACK:0 .*LOCAL:0", usage), usage


@pytest.mark.slow
def test_a_call_is_one_copy_and_one_launch(driver, tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("graphkiln.export.building.time_backends", lambda backend: {})
    assert build(tiny_bundle, "native-cuda", engine_dir=tmp_path).parity.passed
    with load(tiny_bundle, "native-cuda", engine_dir=tmp_path) as model:
        cases = open_bundle(tiny_bundle).cases()[:3]
        np.testing.assert_allclose(model.predict([c.item for c in cases]), [c.expected for c in cases], atol=1e-4)
        assert [len(graph) for graph in driver.executables.values()] == [1 + 1]
    assert not driver.leaks()


@pytest.mark.slow
def test_tensorrt_builds_its_onnx_file(tiny_bundle, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert build(tiny_bundle, "tensorrt-rtx", engine_dir=tmp_path).engines
