"""What the benchmark reports, and what it refuses to time. Nothing here asserts a speed."""

import json
from dataclasses import asdict
from importlib.util import find_spec

import numpy as np
import pytest

from figures import speed as suite
from figures.speed_page import write_page
from graphkiln.runtime import CheckFailed
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools.bench.arithmetic import Counter
from graphkiln.tools.bench.contenders import EAGER, PlainOnnx
from graphkiln.tools.bench.pytorch import PyTorch
from graphkiln.tools.bench.run import Timing
from graphkiln.train.checkpoint import read_checkpoint
from support import RELEASE


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/speed.md").write_text("above\n<!-- make bench -->\nold\n<!-- end -->\nbelow")
    return tmp_path


@pytest.mark.slow
def test_every_backend_and_peer_gets_every_figure(cli, graph_bundle, graph_file, pages):
    flags = "--data", graph_file, "--items", 5, "--repeats", 1, "--threads", 1, "--peers", "onnx", "--json"
    run = cli("bench", graph_bundle, *flags).json
    rows = {row["name"]: row for row in run["results"]}
    assert set(rows) >= {"native-cpu", "onnxruntime-cpu", "eager PyTorch", "plain ONNX"}
    assert "inductor-cpu" in {each["backend"] for each in run["not_run"]}
    for row in rows.values():
        assert None not in row.values()
        assert row["speedup"] == pytest.approx(rows["eager PyTorch"]["mean_ms"] / row["mean_ms"])
        assert row["network_p50_ms"] < row["p50_ms"] <= row["p99_ms"] <= row["max_ms"]
    assert rows["native-cpu"]["gflop_an_item"] < rows["eager PyTorch"]["gflop_an_item"]
    assert rows["native-cpu"]["peak_mb"] < rows["eager PyTorch"]["peak_mb"]

    table = write_page({"rings": run | {"auto": "native-cpu"}}, pages)
    assert f"| {rows['native-cpu']['speedup']:.1f} |" in table
    text = (pages / "docs/speed.md").read_text()
    assert text.startswith(f"above\n<!-- make bench -->\n{table}\n") and text.endswith("<!-- end -->\nbelow")
    assert (pages / "docs/speed.png").stat().st_size > 1000


@pytest.mark.parametrize("name", ["decoder", "rings"])
@pytest.mark.parametrize("refused", [[], ["int8"]])
@pytest.mark.parametrize("unit", ["", "words"])
def test_the_headline_goes_by_what_a_run_recorded_and_not_by_its_name(pages, name, refused, unit):
    rows = [
        asdict(Timing(who, "fp32", 4 / ms, ms, ms, ms, ms, 0, ms, 0, items_per_second=1000 / ms, batch=1))
        for who, ms in (("native-cpu", 1), ("onnxruntime-cpu", 2), (EAGER, 4))
    ]
    run = {"results": rows, "auto": "native-cpu", "threads": 1, "machine": {"cpu": "abacus"}, "peak_gflops": {}}
    table = write_page({name: run | {"refused": refused, "batch_unit": unit}}, pages)
    assert f"| {name} | 1.00 ms | 2.00 ms | 4.0 |  |  |  | {'int8 refused' if refused else ''} |" in table
    assert (f"| {name}, each side's best batch | 1,000 {unit}/s | 500 {unit}/s | 4.0 |" in table) == bool(unit)


@pytest.mark.slow
def test_the_suite_goes_on_without_a_refused_precision_and_resumes(graph_checkpoint, graph_file, pages, monkeypatch):
    def export(checkpoint, data, *, precision, **options):
        exports.append(list(precision))
        if "int8" in precision:
            raise CheckFailed("parity failed in int8 on native-cpu")
        honest(checkpoint, data, precision=precision, buckets=1, batch=1, **options)

    def run(*flags):
        common = f"--data={graph_file.parent}", "--cache=cache", "--no-inductor"
        monkeypatch.setattr("sys.argv", ["suite", *common, *flags])
        suite.main()
        return json.loads((pages / "cache/rings/figures.json").read_text())

    exports, honest = [], suite.export
    work = suite.Work(graph_file.name, str(graph_checkpoint), None, 3, ("int8",), (), scaled=True)
    monkeypatch.setattr(suite, "export", export)
    monkeypatch.setattr(suite, "WORK", {"rings": work})
    monkeypatch.chdir(pages)
    figures = run()
    assert figures["refused"] == ["int8"]
    assert {(row["name"], row["items"]) for row in figures["scaled"]} >= {("native-cpu", 3), ("native-cpu", 30)}
    assert "| rings | native-cpu | 30 | " in (pages / "docs/speed.md").read_text()
    assert run("--resume") == figures
    assert exports == [["fp32", "int8"], ["fp32"]]


@pytest.mark.slow
def test_openvino_is_timed_in_fp32_or_said_to_be_missing(cli, graph_bundle, graph_file):
    run = cli(
        "bench", graph_bundle, "--data", graph_file, "--items", 3, "--peers", "openvino", "--quick", "--json"
    ).json
    if find_spec("openvino"):
        assert next(row for row in run["results"] if row["name"] == "OpenVINO")["max_error"] < 1e-4
    else:
        assert "pip install openvino" in next(
            each["reason"] for each in run["not_run"] if each["backend"] == "OpenVINO"
        )


def test_a_peer_with_wrong_answers_is_not_timed(cli, decoder_bundle, monkeypatch):
    monkeypatch.setattr("graphkiln.tools.bench.run.export_plainly", lambda checkpoint, folder, batches: None)
    monkeypatch.setattr(PlainOnnx, "run", lambda self, feeds, padded: np.zeros((1, 7)))
    result = cli("bench", decoder_bundle, "--items", 2, "--peers", "onnx", "--quick")
    assert (result.status, result.out) == (1, "")
    assert "plain ONNX is not timed" in result.err


def test_a_network_that_expands_a_weight_has_its_arithmetic_counted():
    bundle = open_bundle(RELEASE / "motion/model.kiln")
    checkpoint = read_checkpoint(bundle.path)
    counter = Counter(checkpoint, [bundle.cases()[0].item])
    assert counter.mean(PyTorch(checkpoint, "cpu", compiled=False)) > 0
