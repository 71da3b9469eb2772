"""The kernels' source in the interpreter, which `verify --emulate` runs."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("triton")

from graphkiln.export import export
from graphkiln.runtime import verify
from graphkiln.runtime.backends.native.cuda import decoder, interpreter, kernels, lowered, tiles
from graphkiln.runtime.backends.native.cuda.kernels import layers, pools, products, rounds
from graphkiln.runtime.backends.native.cuda.packing import Capacity
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.train import train
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original
from stand_in.engines import assert_as_the_original, unexported
from support import AWKWARD_PPGNS, ROOT, awkward_decoder, awkward_ppgn, random_classifier, real_data, ring


def interpreted(checkpoint, precision="fp32"):
    return interpreter.Interpreted(unexported(checkpoint), precision, None)


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Gives the interpreter a copy of a module of kernels, with one piece of its source replaced."""

    def replace(module, sound, planted):
        source = Path(module.__file__).read_text()
        assert source.count(sound) == 1
        (tmp_path / "planted.py").write_text(source.replace(sound, planted))
        spec = importlib.util.spec_from_file_location("planted", tmp_path / "planted.py")
        spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
        for name in set(kernels.__all__) & set(vars(copy)):
            monkeypatch.setattr(kernels, name, getattr(copy, name))

    return replace


@pytest.mark.parametrize("config", AWKWARD_PPGNS)
@pytest.mark.parametrize("few_rows", [0, 2048])
def test_graphs_are_answered_as_by_the_original_packed_or_alone_with_either_tiling(config, few_rows, monkeypatch):
    monkeypatch.setattr(tiles, "FEW_ROWS", few_rows)
    checkpoint, graphs = awkward_ppgn(config, (11, 1, 2, 5))
    model = interpreted(checkpoint)
    assert_as_the_original(model.answer(graphs), checkpoint, graphs)
    assert_as_the_original([model.answer([graph])[0] for graph in graphs], checkpoint, graphs)


def test_widths_of_several_tiles_in_both_precisions():
    checkpoint, graphs = awkward_ppgn({"width": 150, "blocks": 2, "head": "mlp", "head_widths": (140, 70)}, (9,))
    exact, rounded = (interpreted(checkpoint, precision).answer(graphs) for precision in ("fp32", "bf16"))
    assert_as_the_original(exact, checkpoint, graphs)
    assert_as_the_original(rounded, checkpoint, graphs, 2**-6)
    assert np.abs(exact[0] - rounded[0]).max() > 1e-5 * np.abs(exact[0]).max()


def test_batch_mates_change_no_bit_and_a_nan_reaches_the_output(monkeypatch):
    checkpoint, graphs = awkward_ppgn({"width": 4, "blocks": 1, "depth": 1, "relu_after_m4": True}, (5, 3, 6, 1))
    alone = [interpreted(checkpoint).answer([graph])[0] for graph in graphs]
    monkeypatch.setattr(lowered, "BATCH_ROWS", 36)  # Three runs.
    np.testing.assert_array_equal(interpreted(checkpoint).answer(graphs), alone)
    checkpoint.network.blocks[0].m1[0].bias.data[3] = np.nan
    assert np.isnan(interpreted(checkpoint).answer(graphs[:1])).all()


@pytest.mark.parametrize(("on_the_chip", "tile"), [(True, None), (False, None), (False, 8)])
def test_words_are_answered_as_by_the_original_on_the_chip_or_in_one_tile_or_many(on_the_chip, tile, monkeypatch):
    checkpoint, words = awkward_decoder(rounds=2)
    monkeypatch.setattr(decoder, "_ON_THE_CHIP", 4096 * on_the_chip)
    monkeypatch.setattr(decoder, "_tiled", lambda tables, own, whole=decoder._tiled: whole(tables, tile or own))
    outputs = interpreted(checkpoint).answer(words)
    np.testing.assert_allclose(outputs, list(map(Original(checkpoint), words)), rtol=1e-5, atol=5e-5)


def test_emulation_is_never_called_a_pass_and_meets_no_requirement(cli, tiny_bundle, tmp_path):
    command = "verify", tiny_bundle, "--backend", "native-cuda", "--emulate", "--json"
    result = cli(*command, "--report", tmp_path / "a.xml", "--report", tmp_path / "a.html")
    assert (result.status, result.json["status"], result.json["results"][0]["status"]) == (0, "emulated", "emulated")
    assert ("<skipped" in (tmp_path / "a.xml").read_text(), "emulated" in (tmp_path / "a.html").read_text()) == (1, 1)
    result = cli(*command, "--require", "native-cuda")
    assert (result.status, "only emulated" in result.json["problems"][0]) == (1, True)
    assert cli("verify", tiny_bundle, "--emulate").status == 2


@pytest.mark.parametrize(
    ("module", "sound", "planted"),
    [
        pytest.param(products, "STRIDES[1], k + ahead < n,", "STRIDES[1], k + ahead < n - 1,", id="mask"),
        pytest.param(pools, "tl.where(k < count, y.to(tl.float32), NOTHING)", "y.to(tl.float32)", id="pool's mask"),
        pytest.param(
            layers, "(column < LAYER.width)", "(column < LAYER.width // TILE.columns * TILE.columns)", id="tile's edge"
        ),
        pytest.param(products, "(i < n) & (j < n))", "(i < n) & (j <= n))", id="tile's overhang"),
    ],
)
def test_a_fault_in_a_kernel_is_caught(cli, tiny_bundle, tmp_path, plant, module, sound, planted):
    plant(module, sound, planted)
    result = cli("verify", tiny_bundle, "--backend", "native-cuda", "--emulate", "--json", "--save-inputs", tmp_path)
    assert (result.status, result.json["status"]) == (1, "failed")


@pytest.mark.parametrize(
    ("sound", "planted", "status"),
    [
        pytest.param("import triton\n", "import triton\n", "emulated", id="none"),
        pytest.param("_looked_up(messages, own, 0.0)", "_looked_up(messages, own, 1.0)", "failed", id="mask"),
        pytest.param("tl.static_range(LEVELS)", "tl.static_range(LEVELS - 1)", "failed", id="tile's edge"),
        pytest.param("1, CODE.rounds)", "1, CODE.rounds - 1)", "failed", id="a round short"),
    ],
)
def test_a_fault_in_the_decoders_kernel_is_caught(tiny_decoder, plant, sound, planted, status):
    plant(rounds, sound, planted)
    assert verify(tiny_decoder, "native-cuda", emulate=True).status == status


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PTC", "QM9"])
def test_emulation_agrees_on_real_data(name, tmp_path):
    data = real_data("graphs/qm9/qm9_12k.zip" if name == "QM9" else f"graphs/benchmark/{name}.zip")
    checkpoint = ROOT / "artifacts" / name.lower()
    if name == "PTC":
        train("graph-classification", data, out=(checkpoint := tmp_path / "ptc"), settings={"epochs": 1})
    graphs = [record.item for record in read_checkpoint(checkpoint).task.examples(data, ReadOptions(), 0)[:60]]
    export(checkpoint, sorted(graphs, key=lambda graph: graph.num_nodes)[5:20:5], out=tmp_path / "a.kiln", buckets=1)
    assert verify(tmp_path / "a.kiln", "native-cuda", emulate=True).status == "emulated"


@pytest.mark.parametrize("head", ["per-block", "mlp"])
@pytest.mark.parametrize(("normalise", "launches"), [(False, [11, 13]), (True, [18, 19])])
def test_the_launches_for_one_graph_and_for_a_batch(head, normalise, launches):
    program = interpreted(random_classifier([ring(5)], width=400, head=head, normalise=normalise)).program
    assert [len(program.plan(Capacity.holding(k, 324 * k, 0)).launches) for k in (1, 16)] == launches
