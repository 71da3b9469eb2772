"""native-cuda as users meet it: export, build, verify and predict, from its machine code on the stand-in driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("triton")

from graphkiln.export import build
from graphkiln.export.engines import tile_trials, triton_builder
from graphkiln.runtime import BackendUnavailable, GraphkilnWarning, load, verify
from graphkiln.runtime.backends.native.cuda import layers, tiles
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.graphs.generated import write_graph_text
from support import FORMATS, ROOT, real_data, ring

pytestmark = pytest.mark.slow


def build_verify_and_predict(cli, libcuda, bundle, *inputs):
    """Predicting is a process of its own, which finds the stand-in as the manual says."""
    built = cli("build", bundle, "--backend", "native-cuda", "--json").json
    assert (built["key"]["device"], built["parity"]["status"], built["speeds"]) == ("sm_90", "emulated", {})
    verified = cli("verify", bundle, "--backend", "native-cuda", "--require", "native-cuda", "--json").json
    assert (verified["results"][0]["status"], "only emulated" in verified["problems"][0]) == ("emulated", True)
    assert not list(bundle.rglob(".passed*"))
    with pytest.warns(GraphkilnWarning, match="the driver is the stand-in"), load(bundle) as model:
        assert model.backend != "native-cuda"
    for command in (["bench", bundle], ["build", bundle, "--tune"]):
        refused = cli(*command, "--backend", "native-cuda")
        assert (refused.status, "is the stand-in" in refused.err) == (3, True)
    assert "is the stand-in" in cli("doctor").out
    command = [
        sys.executable,
        "-m",
        "graphkiln.tools",
        "predict",
        bundle,
        *inputs,
        "--backend",
        "native-cuda",
        "--json",
    ]
    lines = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": str(libcuda.parent)})
    return list(map(json.loads, lines.splitlines()))


def test_a_ppgn_trained_on_mutag_runs_from_its_machine_code_and_leaves_no_pass(cli, gpu, libcuda, tmp_path):
    checkpoint = read_checkpoint(ROOT / "artifacts/mutag")
    records = checkpoint.task.examples(real_data("graphs/benchmark/MUTAG.zip"), ReadOptions(), 0)[::16]
    write_graph_text(data := tmp_path / "some.txt", records)
    flags = "--data", data, "--out", tmp_path / "mutag.kiln", "--buckets", 1, "--max-nodes", 28
    assert cli("export", ROOT / "artifacts/mutag", *flags).status == 0
    answers = build_verify_and_predict(cli, libcuda, tmp_path / "mutag.kiln", data)
    expected = [Original(checkpoint)(record.item) for record in records]
    np.testing.assert_allclose([list(answer["logit"].values()) for answer in answers], expected, rtol=1e-4, atol=1e-4)


def test_the_shipped_decoder_runs_from_its_machine_code_and_leaves_no_pass(
    cli, gpu, libcuda, shipped_decoder, copy, tmp_path
):
    cases = [case for case in open_bundle(shipped_decoder).cases() if case.held == "outputs" and not case.edge][:8]
    np.save(tmp_path / "llr.npy", [case.item.llr for case in cases])
    answers = build_verify_and_predict(cli, libcuda, copy(shipped_decoder), tmp_path / "llr.npy", "--llr")
    np.testing.assert_array_equal([answer["bit"] for answer in answers], [case.expected > 0 for case in cases])


def test_it_builds_with_no_gpu_and_its_engines_hold_no_weights(cli, tiny_bundle, tmp_path, monkeypatch):
    command = "build", tiny_bundle, "--backend", "native-cuda", "--engine-dir", tmp_path, "--json"
    built = cli(*command, "--arch", "SM120").json
    assert (built["key"]["device"], built["parity"]["status"], min(built["layers"].values())) == (
        "sm_120",
        "not run",
        3,
    )
    assert {file.suffix for file in Path(built["folder"]).iterdir()} == {".cubin", ".json"}
    binaries = json.loads(Path(built["folder"], "kernels.json").read_text())["binaries"]
    assert {kernel["parameters"] for name, kernel in binaries.items() if name.startswith("linear-")} == {7 + 2}

    assert "choose from sm_80" in cli(*command, "--arch", "hopper").err
    assert "--tune needs the GPU itself" in cli(*command, "--arch", "sm_120", "--tune").err
    assert "--tune is for native-cuda" in cli("build", tiny_bundle, "--backend", "tensorrt-rtx", "--tune").err
    assert "--arch is for native-cuda" in cli("build", tiny_bundle, "--backend", "tensorrt", "--arch", "sm_90").err
    any_model = FORMATS / "9681b7c/graphical-model/model.kiln"
    declined = cli("build", any_model, *command[2:], "--arch", "sm_90").err
    assert ("cannot build: there is no kernel for maxproduct" in declined, declined.count("no kernel")) == (True, 1)
    monkeypatch.setitem(triton_builder.SHARED_MEMORY, 120, 1)
    refused = cli(*command, "--arch", "sm_120")
    assert (refused.status, "of shared memory, and sm_120 has 1 KB" in refused.err) == (3, True)


def test_auto_takes_it_only_where_it_passes_and_a_call_is_one_launch(driver, tiny_bundle, copy, tmp_path, monkeypatch):
    tiny_bundle = copy(tiny_bundle)
    driver.pose_as_a_gpu((12, 0))
    monkeypatch.setattr("graphkiln.export.engines.building.time_backends", lambda backend: {})
    assert build(tiny_bundle, "native-cuda", engine_dir=tmp_path).parity.passed
    assert not driver.leaks()
    with load(tiny_bundle, engine_dir=tmp_path) as model:
        graph = ring(5, [0] * 5)
        first = model.predict([graph])
        driver.clear_log()
        np.testing.assert_array_equal(model.predict([graph]), first)
        assert [call for call in driver.calls if "Ctx" not in call] == ["cuGraphLaunch", "cuStreamSynchronize"]
        assert (model.backend, driver.nodes) == ("native-cuda", [1 + 3])
        model.warmup()
        np.testing.assert_array_equal(model.predict([graph]), first)

    driver.settings.name = b"Another GPU"
    with monkeypatch.context() as patch:
        patch.setattr(layers, "_padded", lambda *a, right=layers._padded: right(*a) + 1)
        with pytest.warns(GraphkilnWarning, match="answers golden cases wrongly in fp32 on this kind of GPU"):
            assert load(tiny_bundle, engine_dir=tmp_path).backend != "native-cuda"
        assert not verify(tiny_bundle, "native-cuda", engine_dir=tmp_path).passed
    with pytest.warns(GraphkilnWarning, match="verify failed it"):
        assert load(tiny_bundle, engine_dir=tmp_path).backend != "native-cuda"
    assert verify(tiny_bundle, "native-cuda", engine_dir=tmp_path).passed
    assert load(tiny_bundle, engine_dir=tmp_path).backend == "native-cuda"

    driver.pose_as_a_gpu((8, 9))
    with pytest.raises(BackendUnavailable, match="built for device sm_120, not sm_89"):
        load(tiny_bundle, "native-cuda", engine_dir=tmp_path)


def test_tuning_keeps_the_fastest_tiles_for_later_builds_on_that_gpu_alone(
    cli, gpu, tiny_bundle, tmp_path, monkeypatch
):
    def by_instructions(*arguments, timed=tile_trials._microseconds):
        gpu.clear_log()
        return timed(*arguments) and float(sum(launch.instructions for launch in gpu.launches))

    gpu.pose_as_a_gpu((12, 0))  # Other tests compile for it too.
    monkeypatch.setattr("graphkiln.export.engines.building.time_backends", lambda backend: {})
    monkeypatch.setitem(tiles._PRODUCT, "few", [(2, 2, 8, 4), (2, 1, 16, 4), (4, 2, 4, 4)])
    monkeypatch.setattr(tile_trials, "_workloads", lambda *a, both=tile_trials._workloads: {"few": both(*a)["few"]})
    monkeypatch.setattr(tiles, "candidates", lambda *a, every=tiles.candidates: {
        name: own if name == "product" else own[:1] for name, own in every(*a).items()})  # fmt: skip
    monkeypatch.setattr(tile_trials, "_microseconds", by_instructions)
    monkeypatch.setattr(tile_trials, "_SECONDS", 1e-9)

    def product_tile(*flags):
        built = cli("build", tiny_bundle, "--backend", "native-cuda", "--engine-dir", tmp_path, "--json", *flags).json
        assert built["parity"]["status"] != "failed"
        return built["trials"], json.loads(Path(built["folder"], "kernels.json").read_text())["tiling"]["few"][
            "product"
        ]

    trials, tuned = product_tile("--tune")
    fastest = min(trials, key=lambda trial: trial["microseconds"])
    assert [trial for trial in trials if trial["kept"]] == [fastest] != trials[:1]
    assert (tuned, product_tile()) == (fastest["tile"], ([], fastest["tile"]))
    next(tmp_path.rglob("*tiles-on*")).write_text("{")
    assert "are damaged; delete" in cli("build", tiny_bundle, "--backend", "native-cuda", "--engine-dir", tmp_path).err
    gpu.settings.name = b"Another model"
    assert product_tile() == ([], trials[0]["tile"])
    assert not gpu.leaks()


def test_tensorrt_builds_the_decoders_onnx_file(tiny_decoder, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert build(tiny_decoder, "tensorrt-rtx", engine_dir=tmp_path).engines
