import csv
import io
import json

import numpy as np
import pytest

from graphkiln.runtime import Word, load
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.graphs.classification import ClassificationCodec
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.tools.answers import write_csv
from graphkiln.tools.formatting import shown
from graphkiln.tools.options import parse_settings
from graphkiln.train.tasks.graphs.generated import write_graph_text
from support import labelled_records, ring


def test_predict_writes_the_same_answers_in_every_format(cli, graph_bundle, graph_file, tmp_path):
    logits = load(graph_bundle).predict(record.item for record in labelled_records())
    rows = list(csv.DictReader(io.StringIO(cli("predict", graph_bundle, graph_file).out)))
    assert [int(row["id"]) for row in rows] == list(range(40))
    assert [[float(row["logit_-1"]), float(row["logit_1"])] for row in rows] == logits.tolist()
    assert [int(row["class"]) for row in rows] == [(-1, 1)[k] for k in logits.argmax(axis=1)]

    for name in ("a.npy", "a.jsonl"):
        assert cli("predict", graph_bundle, graph_file, "--out", tmp_path / name).status == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), logits)
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    assert [list(json.loads(line)["logit"].values()) for line in lines] == logits.tolist()


def test_a_decoder_maps_channel_values_or_llrs_to_bits(cli, decoder_bundle, tmp_path):
    received = np.random.default_rng(0).normal(size=(1100, 7))
    np.save(tmp_path / "y.npy", received)
    np.savetxt(tmp_path / "llr.csv", 2 * 10**0.1 * received, delimiter=",")
    bits = load(decoder_bundle).predict(Word.received(row, 2) for row in received) > 0
    for name, *flags in (("y.npy", "--snr-db", 2), ("llr.csv", "--llr")):
        assert (
            cli("predict", decoder_bundle, tmp_path / name, *flags, "--out", tmp_path / "b.npy", "--force").status == 0
        )
        np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), bits)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (np.zeros((2, 7)), [], "pass --snr-db"),
        (np.zeros((2, 8)), ["--llr"], "row 0: the word has 8 values, but the code has 7 bits"),
        (np.zeros((0, 7)), ["--llr"], "holds no items"),
        (np.vstack([np.zeros((600, 7)), np.full(7, np.nan)]), ["--llr"], "row 600: the word[0] is nan"),
        (np.zeros((2, 7)), ["--llr", "--label-map", "0=1"], "--label-map does not apply"),
    ],
)
def test_bad_words_exit_2_with_one_message_and_no_output(cli, decoder_bundle, tmp_path, rows, flags, message):
    np.save(tmp_path / "y.npy", rows)
    for out in ([], ["--out", tmp_path / "b.csv"]):
        result = cli("predict", decoder_bundle, tmp_path / "y.npy", *flags, *out)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
        assert message in result.err
    assert [file.name for file in tmp_path.iterdir()] == ["y.npy"]


@pytest.mark.parametrize(
    ("graph", "message"), [(ring(3, [0, 9, 0]), "unknown node label 9"), (ring(31, [0] * 31), "--max-nodes")]
)
def test_a_graph_that_the_bundle_cannot_take_is_named_by_line(cli, graph_bundle, tmp_path, graph, message):
    write_graph_text(tmp_path / "g.txt", [Record(ring(3, [0] * 3), 1), Record(graph, 1)])
    result = cli("predict", graph_bundle, tmp_path / "g.txt")
    assert (result.status, result.out) == (2, "")
    assert "g.txt, line 6 (graph 1)" in result.err
    assert message in result.err


def test_no_command_replaces_an_output_without_force(cli, graph_bundle, graph_checkpoint, graph_file, copy, tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    for command in (
        ["predict", graph_bundle, graph_file, "--out", tmp_path / "a.csv"],
        ["export", graph_checkpoint, "--data", graph_file, "--out", copy(graph_bundle)],
        ["train", "csl", "--data", graph_file, "--out", copy(graph_checkpoint)],
        ["import", graph_file, "--out", tmp_path / graph_checkpoint.name],
    ):
        result = cli(*command)
        assert result.status == 2
        assert "--force" in result.err
    assert (tmp_path / "a.csv").read_text() == "mine"


def test_labels_numbered_another_way_draw_a_warning_which_a_label_map_mends(cli, graph_bundle, tmp_path):
    write_graph_text(tmp_path / "g.txt", [Record(ring(20, [0] * 20), 1)] * 9)
    assert "--label-map" in cli("predict", graph_bundle, tmp_path / "g.txt").err
    write_graph_text(tmp_path / "g.txt", [Record(ring(21, [7, 8, 9] * 7), 1)] * 9)
    mended = cli("predict", graph_bundle, tmp_path / "g.txt", "--label-map", "7=0,8=1,9=2")
    assert mended.err.startswith("done: 9 answers")


def test_evaluate_scores_only_held_out_items_of_the_training_data(cli, graph_file, tmp_path):
    trained = cli("train", "csl", "--data", graph_file, "--out", tmp_path / "c", "--set", "epochs=2", "--json").json
    [model, baseline] = cli("evaluate", tmp_path / "c", "--data", graph_file, "--json").json["scores"]
    assert (model["condition"], model["items"], baseline["metrics"]["accuracy"]) == ({"split": "test"}, 4, 0.5)
    assert model["metrics"]["error_rate"] == trained["training"]["scores"]["test"]["error_rate"]
    write_graph_text(tmp_path / "new.txt", labelled_records(10, seed=1))
    [model, _] = cli("evaluate", tmp_path / "c", "--data", tmp_path / "new.txt", "--json").json["scores"]
    assert (model["items"], model["condition"]) == (9, {"split": "unseen", "left_out": 1})  # One ring was drawn twice.


def test_a_decoders_bundle_scores_as_its_checkpoint(cli, decoder_bundle, decoder_checkpoint, alist):
    flags = "--data", alist, "--set", "snr_db=1,3", "--set", "burst=5", "--set", "words=100", "--json"
    assert (
        cli("evaluate", decoder_bundle, *flags).json["scores"]
        == cli("evaluate", decoder_checkpoint, *flags).json["scores"]
    )


def test_verify_bench_and_inspect_report_as_json_and_as_text(cli, graph_bundle, graph_file):
    bench = "bench", graph_bundle, "--data", graph_file, "--items", 3, "--peers", "eager", "--quick"
    assert cli("verify", graph_bundle, "--data", graph_file, "--json").json["status"] == "passed"
    assert {row["name"] for row in cli(*bench, "--json").json["results"]} >= {"onnxruntime-cpu", "eager PyTorch"}
    assert cli("inspect", graph_bundle, "--json").json["task"]["classes"] == [-1, 1]
    assert "eager PyTorch" in cli(*bench).out
    assert "colour" in cli("inspect", graph_bundle).out


def test_usage_errors_exit_2(cli, graph_bundle, graph_checkpoint):
    assert cli("verify").status == 2
    assert "did you mean 'onnxruntime-cpu'" in cli("verify", graph_bundle, "--backend", "onnxruntime_cpu").err
    assert "is a checkpoint, not a bundle" in cli("verify", graph_checkpoint).err


def test_settings_are_read_as_people_type_them():
    typed = ["a=1e-3", "b=4,8", "c=[4, 8]", "d=per-block", "e=True", "f=edge-labels,node-labels"]
    assert list(parse_settings(typed).values()) == [
        1e-3,
        [4, 8],
        [4, 8],
        "per-block",
        True,
        ["edge-labels", "node-labels"],
    ]


def test_users_text_stays_text_in_a_spreadsheet_and_a_terminal():
    codec, stream = ClassificationCodec(GraphEncoding(), 1, ("=cmd()", "-1")), io.BytesIO()
    answers = [(Record(None, id='@a,"b"'), np.array([1.0, 0])), (Record(None), np.array([0, 1.0]))]
    write_csv(stream, codec, iter(answers), error_column=False, keep=False)
    rows = list(csv.reader(io.StringIO(stream.getvalue().decode())))
    assert [row[:2] for row in rows[1:]] == [['\'@a,"b"', "'=cmd()"], ["0", "-1"]]
    assert shown("\x1b[2J[bold]") == "\\x1b[2J[bold]"


def test_answers_never_replace_a_file_of_the_bundle(cli, graph_bundle, graph_file, copy):
    folder = copy(graph_bundle)
    assert (
        "part of the bundle" in cli("predict", folder, graph_file, "--out", folder / "onnx/weights.bin", "--force").err
    )


def test_force_never_destroys_an_input_that_lies_inside_the_output(cli, graph_checkpoint, graph_file, copy):
    out = copy(graph_checkpoint)
    (out / "data.txt").write_bytes(graph_file.read_bytes())
    for command in (["train", "csl", "--data"], ["export", graph_checkpoint, "--data"], ["import"]):
        assert "would destroy the input" in cli(*command, out / "data.txt", "--out", out, "--force").err
    assert (out / "data.txt").exists()


@pytest.mark.parametrize("setting", ["snr_db=9999", "burst=-5", "words=1000000000000", f"seed={10**30}"])
def test_a_setting_out_of_range_is_refused(cli, decoder_checkpoint, setting):
    result = cli("evaluate", decoder_checkpoint, "--set", setting)
    assert (result.status, result.err.split()[1]) == (2, setting.partition("=")[0])


@pytest.mark.slow
def test_the_demo_shows_networks_that_beat_their_baselines(cli):
    found = cli("demo", "--json").json
    ppgn, fgnn = ({s["method"]: s["metrics"] for s in found[name]["quality"]["scores"]} for name in ("ppgn", "fgnn"))
    assert (ppgn["model"]["accuracy"] > 0.95, ppgn["commonest class"]["accuracy"]) == (True, 0.5)
    assert fgnn["model"]["frame_error_rate"] < fgnn["sum-product"]["frame_error_rate"] / 5


def test_a_common_mistake_is_blamed_on_its_true_cause(cli, graph_bundle, graph_file, tmp_path):
    (weights := tmp_path / "model.pt").touch()
    out = "--out", tmp_path / "out"
    mistakes = {
        "data.validation is 20": ["train", "graph-classification", "--data", graph_file, "--set=validation=20", *out],
        "fp32, fp16, bf16": ["verify", graph_bundle, "--precision", "float32"],
        "export your own module from Python": ["export", weights, *out],
    }
    for message, words in mistakes.items():
        assert ((done := cli(*words)).status, message in done.err) == (2, True), done.err
