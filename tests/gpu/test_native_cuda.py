"""The real kernels, in Triton's interpreter and through its compiler; and their launcher, on the stand-in device."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")


from graphkiln.export import build, export
from graphkiln.export.builders import triton_builder
from graphkiln.runtime import BackendUnavailable, GraphkilnWarning, load, verify
from graphkiln.runtime.backends.native.cuda import backend, interpreter, kernels, launches
from graphkiln.runtime.backends.native.cuda.launches import Plan, Program
from graphkiln.runtime.backends.native.cuda.packing import Capacity
from graphkiln.runtime.text.records import ReadOptions
from graphkiln.train import train
from graphkiln.train.checkpoint import read_checkpoint, write_checkpoint
from graphkiln.train.original import Original
from support import AWKWARD_PPGNS, ROOT, awkward_ppgn, random_classifier, random_graph, real_data, ring, steps_of


def interpreted(checkpoint, precision="fp32"):
    largest, network = checkpoint.task.largest({"nodes": 20}, None), steps_of(checkpoint)
    bundle = SimpleNamespace(codec=checkpoint.task.codec, largest=largest, network=lambda: network)
    return interpreter.Interpreted(bundle, precision, None)


def assert_as_the_original(outputs, checkpoint, graphs, tolerance=1e-5):
    expected = np.array(list(map(Original(checkpoint), graphs)))
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def tiny_bundle(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tiny"), np.random.default_rng(0)
    graphs = [random_graph(rng, n) for n in (3, 5, 5)]
    write_checkpoint(random_classifier(graphs, width=37, blocks=1, depth=1), folder / "ppgn", force=False)
    export(folder / "ppgn", graphs, out=folder / "ppgn.kiln", buckets=1, max_nodes=6)
    return folder / "ppgn.kiln"


@pytest.mark.parametrize("config", AWKWARD_PPGNS)
@pytest.mark.parametrize("few_rows", [pytest.param(0, marks=pytest.mark.slow), 2048])
def test_packed_graphs_are_answered_as_by_the_original_with_either_tiling(config, few_rows, monkeypatch):
    monkeypatch.setattr(launches, "_FEW_ROWS", few_rows)
    checkpoint, graphs = awkward_ppgn(config, (11, 1, 2, 5))
    assert_as_the_original(interpreted(checkpoint).answer(graphs), checkpoint, graphs)


@pytest.mark.slow
def test_widths_of_several_tiles_in_both_precisions():
    checkpoint, graphs = awkward_ppgn({"width": 150, "blocks": 2, "head": "mlp", "head_widths": (140, 70)}, (9,))
    exact, rounded = (interpreted(checkpoint, precision).answer(graphs) for precision in ("fp32", "bf16"))
    assert_as_the_original(exact, checkpoint, graphs)
    assert_as_the_original(rounded, checkpoint, graphs, 2**-6)
    assert np.abs(exact[0] - rounded[0]).max() > 1e-5 * np.abs(exact[0]).max()


def test_batch_mates_and_the_encoder_change_no_bit_and_a_nan_reaches_the_output(monkeypatch):
    checkpoint, graphs = awkward_ppgn({"width": 4, "blocks": 1, "depth": 1, "relu_after_m4": True}, (5, 3, 6, 1))
    alone = [interpreted(checkpoint).answer([graph])[0] for graph in graphs]
    monkeypatch.setattr(backend, "BATCH_ROWS", 36)  # Three runs, on two workers.
    np.testing.assert_array_equal(interpreted(checkpoint).answer(graphs), alone)
    np.testing.assert_array_equal(
        interpreted(checkpoint).run_encoded(list(map(checkpoint.task.codec.encode, graphs))), alone
    )
    checkpoint.network.blocks[0].m1[0].bias.data[3] = np.nan
    assert np.isnan(interpreted(checkpoint).answer(graphs[:1])).all()


def test_emulation_is_never_called_a_pass_and_meets_no_requirement(cli, tiny_bundle, tmp_path):
    command = "verify", tiny_bundle, "--backend", "native-cuda", "--emulate", "--json"
    result = cli(*command, "--report", tmp_path / "a.xml", "--report", tmp_path / "a.html")
    assert (result.status, result.json["status"], result.json["results"][0]["status"]) == (0, "emulated", "emulated")
    assert ("<skipped" in (tmp_path / "a.xml").read_text(), "emulated" in (tmp_path / "a.html").read_text()) == (1, 1)
    result = cli(*command, "--require", "native-cuda")
    assert (result.status, "only emulated" in result.json["problems"][0]) == (1, True)
    assert cli("verify", tiny_bundle, "--emulate").status == 2


@pytest.mark.parametrize(
    ("sound", "planted"),
    [
        pytest.param("* n * (2 * WIDTH), k + ahead < n, 0.0)", "* n * (2 * WIDTH), k + ahead < n - 1, 0.0)", id="mask"),
        pytest.param("y = tl.where(k < count, y, NOTHING)", "y = y + 0.0", id="pool's mask"),
        pytest.param("real = column < WIDTH", "real = column < WIDTH // COLUMNS * COLUMNS", id="tile's edge"),
        pytest.param("(i < n) & (j < n))", "(i < n) & (j <= n))", id="tile's overhang"),
    ],
)
def test_a_fault_in_a_kernel_is_caught(cli, tiny_bundle, tmp_path, plant, sound, planted):
    plant(kernels, sound, planted)
    result = cli("verify", tiny_bundle, "--backend", "native-cuda", "--emulate", "--json", "--save-inputs", tmp_path)
    assert (result.status, result.json["status"]) == (1, "failed")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MUTAG", "PTC", "QM9"])
def test_emulation_agrees_on_real_data(name, tmp_path):
    data = real_data("graphs/qm9/qm9_12k.zip" if name == "QM9" else f"graphs/benchmark/{name}.zip")
    checkpoint = ROOT / "artifacts" / name.lower()
    if name == "PTC":
        train("small-ptc", data, out=(checkpoint := tmp_path / "ptc"), settings={"epochs": 1})
    graphs = [record.item for record in read_checkpoint(checkpoint).task.examples(data, ReadOptions(), 0)[:60]]
    export(checkpoint, sorted(graphs, key=lambda graph: graph.num_nodes)[5:20:5], out=tmp_path / "a.kiln", buckets=1)
    assert verify(tmp_path / "a.kiln", "native-cuda", emulate=True).status == "emulated"


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 89, 90, 120])
def test_the_papers_network_is_14_launches_that_fit_and_on_sm_90_do_not_spill(arch, compiled_usage):
    steps = steps_of(random_classifier([ring(5)], width=400, head="mlp", relu_after_m4=True)).steps
    for precision in ("fp32", "bf16"):
        plans = [Plan(Program(steps, precision), Capacity(rows, 1)) for rows in (512, 8192)]
        assert [len(plan.launches) for plan in plans] == [14, 14]
        for launch in {launch.binary: launch for plan in plans for launch in plan.launches}.values():
            usage = compiled_usage(launch, arch)
            assert arch != 90 or re.search(r"STACK:0 .*LOCAL:0", usage), launch


@pytest.mark.slow
def test_the_kernel_that_normalises_compiles_too():
    program = Program(steps_of(random_classifier([ring(5)], width=20, normalise=True)).steps, "bf16")
    launch = next(each for each in Plan(program, Capacity(512, 1)).launches if each.kernel == "standardise")
    assert triton_builder.compile_kernel(launch, 90).asm["cubin"].startswith(b"\x7fELF")


def test_it_builds_with_no_gpu_and_its_engines_hold_no_weights(cli, tiny_bundle, decoder_bundle, tmp_path, monkeypatch):
    command = "build", tiny_bundle, "--backend", "native-cuda", "--engine-dir", tmp_path, "--json"
    built = cli(*command, "--arch", "SM120").json
    assert (built["key"]["device"], built["parity"]["status"], set(built["layers"].values())) == (
        "sm_120",
        "not run",
        {5},
    )
    assert {file.suffix for file in Path(built["folder"]).iterdir()} == {".cubin", ".json"}
    index = json.loads(Path(built["folder"], "kernels.json").read_text())
    assert {kernel["parameters"] for name, kernel in index.items() if name.startswith("linear")} == {7 + 2}

    assert "choose from sm_80" in cli(*command, "--arch", "hopper").err
    assert "--arch is for native-cuda" in cli("build", tiny_bundle, "--backend", "tensorrt", "--arch", "sm_90").err
    assert "only for a graph's PPGN" in cli("build", decoder_bundle, *command[2:], "--arch", "sm_90").err
    monkeypatch.setitem(triton_builder.SHARED_MEMORY, 120, 1)
    refused = cli(*command, "--arch", "sm_120")
    assert (refused.status, "of shared memory, and sm_120 has 1 KB" in refused.err) == (3, True)


@pytest.mark.slow
def test_auto_takes_it_only_where_it_has_passed_and_a_call_is_one_launch(driver, tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("graphkiln.export.building.time_backends", lambda backend: {})
    assert build(tiny_bundle, "native-cuda", engine_dir=tmp_path).parity.passed
    assert not driver.leaks()
    with load(tiny_bundle, engine_dir=tmp_path) as model:
        graph = ring(5, [0] * 5)
        first = model.predict([graph])
        driver.calls.clear()
        np.testing.assert_array_equal(model.predict([graph]), first)
        assert [call for call in driver.calls if "Ctx" not in call] == ["cuGraphLaunch", "cuStreamSynchronize"]
        assert (model.backend, [len(graph) for graph in driver.executables.values()]) == ("native-cuda", [1 + 5])

    driver.uuid = b"another GPU"
    with pytest.warns(GraphkilnWarning, match="has not passed on this GPU yet; run `graphkiln verify"):
        assert load(tiny_bundle, engine_dir=tmp_path).backend != "native-cuda"
    assert verify(tiny_bundle, "native-cuda", engine_dir=tmp_path).passed
    assert load(tiny_bundle, engine_dir=tmp_path).backend == "native-cuda"
    with monkeypatch.context() as patch:
        patch.setattr(launches, "_bias", lambda layer: np.ones(len(layer.weight), np.float32))
        assert not verify(tiny_bundle, "native-cuda", engine_dir=tmp_path).passed
    with pytest.warns(GraphkilnWarning, match="has not passed"):
        assert load(tiny_bundle, engine_dir=tmp_path).backend != "native-cuda"

    driver.capability = (12, 0)
    with pytest.raises(BackendUnavailable, match="built for device sm_89, not sm_120"):
        load(tiny_bundle, "native-cuda", engine_dir=tmp_path)
