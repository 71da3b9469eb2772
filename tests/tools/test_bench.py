"""What the benchmark reports, and what it refuses to time. Nothing here asserts a speed."""

import numpy as np
import pytest

from graphkiln.tools.bench.contenders import PlainOnnx
from graphkiln.tools.bench.page import write_page


@pytest.mark.slow
def test_every_backend_and_peer_gets_every_figure(cli, graph_bundle, graph_file, tmp_path):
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

    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/speed.md"):
        (tmp_path / name).write_text("above\n<!-- make bench -->\nold\n<!-- end -->\nbelow")
    table = write_page({"rings": run | {"auto": "native-cpu"}}, tmp_path)
    assert f"| {rows['native-cpu']['speedup']:.1f} |" in table
    assert (tmp_path / "README.md").read_text() == f"above\n<!-- make bench -->\n{table}\n<!-- end -->\nbelow"
    assert (tmp_path / "docs/speed.png").stat().st_size > 1000


def test_a_peer_with_wrong_answers_is_not_timed(cli, decoder_bundle, monkeypatch):
    monkeypatch.setattr("graphkiln.tools.bench.run.export_plainly", lambda checkpoint, folder: None)
    monkeypatch.setattr(PlainOnnx, "run", lambda self, feeds, padded: np.zeros((1, 7)))
    result = cli("bench", decoder_bundle, "--items", 2, "--peers", "onnx", "--quick")
    assert (result.status, result.out) == (1, "")
    assert "plain ONNX is not timed" in result.err
