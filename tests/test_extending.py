"""A new task and a new backend are each one folder and one line."""

import json

import pytest

from graphkiln.runtime import load
from graphkiln.runtime.backends import BACKENDS, Entry
from graphkiln.runtime.tasks.registry import TASKS, Halves
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from support import ring
from toy_task import SeriesTask


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, "series", Halves("toy_task:SeriesCodec", "toy_task:SeriesTask"))
    monkeypatch.setitem(BACKENDS, "reference", Entry("toy_backend:Reference", speed=0.01))


def test_both_go_through_export_verify_and_predict(cli, tmp_path):
    data, bundle = tmp_path / "series.txt", tmp_path / "series.kiln"
    data.write_text("[1, 2]\n[3]\n[2, 2, 2, 2]\n")
    write_checkpoint(Checkpoint(task := SeriesTask(), task.network()), tmp_path / "series", force=False)
    assert cli("export", tmp_path / "series", "--data", data, "--out", bundle).status == 0
    results = {each["backend"]: each["status"] for each in cli("verify", bundle, "--json").json["results"]}
    assert [results[name] for name in ("reference", "onnxruntime-cpu", "native-cpu")] == ["passed"] * 3
    lines = cli("predict", bundle, data, "--backend", "reference", "--json").out.splitlines()
    assert [json.loads(line)["energy"] for line in lines] == [2.5, 4.5, 8.0]


def test_the_new_backend_gets_the_compiled_host_path_for_an_old_task(graph_bundle, monkeypatch):
    expected = load(graph_bundle).predict([graph := ring(5, [0, 1, 2, 0, 1])])
    monkeypatch.setattr("graphkiln.runtime.tasks.graphs.encoding.GraphEncoding.encode", None)
    assert load(graph_bundle, "reference").predict([graph]) == pytest.approx(expected, rel=1e-5)
