"""`predict --on-error skip` keeps every answer in its row."""

import csv
import io
import json

import numpy as np
import pytest

from graphkiln.runtime import Graph, load

GOOD = [{"num_nodes": n, "edges": [[0, 1]], "node_labels": [1] * n} for n in (2, 3)]


def test_bad_graphs_keep_their_rows_in_every_format(cli, graph_bundle, tmp_path):
    too_large = {"num_nodes": 99, "node_labels": [0] * 99}
    rows = [GOOD[0] | {"node_labels": [7, 7], "id": "=A1"}, GOOD[0], too_large, GOOD[1]]
    (tmp_path / "in.jsonl").write_text("\n".join(["{oops", *map(json.dumps, rows)]))
    expected = load(graph_bundle).predict([Graph(**each) for each in GOOD])
    assert cli("predict", graph_bundle, tmp_path / "in.jsonl").status == 2

    def run(*flags):
        return cli("predict", graph_bundle, tmp_path / "in.jsonl", "--on-error", "skip", *flags)

    result = run()
    assert result.status == 0
    assert [f"line {k}:" in result.err for k in range(1, 6)] == [True, True, False, True, False]
    table = list(csv.DictReader(io.StringIO(result.out)))
    assert [row["id"] for row in table] == ["0", "'=A1", "2", "3", "4"]
    assert all(bool(row["error"]) != bool(row["class"]) for row in table)
    np.testing.assert_allclose([float(table[k]["logit_1"]) for k in (2, 4)], expected[:, 1], rtol=1e-5)
    assert ["error" in json.loads(line) for line in run("--json").out.splitlines()] == [True, True, False, True, False]
    assert run("--out", tmp_path / "out.npy", "--json").json["skipped"] == 3
    found = np.load(tmp_path / "out.npy")
    assert np.isnan(found[[0, 1, 3]]).all()
    np.testing.assert_allclose(found[[2, 4]], expected, rtol=1e-5)


def test_a_bad_graph_of_a_text_file_does_not_shift_the_next(cli, graph_bundle, tmp_path):
    (tmp_path / "in.txt").write_text("2\n2 1\n0 1 5\n0 0\n1 1\n2 0\n")
    bad, good = map(
        json.loads, cli("predict", graph_bundle, tmp_path / "in.txt", "--on-error", "skip", "--json").out.splitlines()
    )
    assert bad["error"].startswith(f"{tmp_path / 'in.txt'}, line 3: the neighbour 5")
    assert list(good["logit"].values()) == pytest.approx(load(graph_bundle).predict([Graph(1, node_labels=[2])])[0])


def test_bad_words_are_no_bits_and_a_file_with_no_good_row_fails(cli, decoder_bundle, tmp_path):
    flags = "predict", decoder_bundle, tmp_path / "in.csv", "--llr", "--on-error", "skip", "--out", tmp_path / "out.npy"
    (tmp_path / "in.csv").write_text("1,2,3\n-9,-9,NA,-9,-9,-9,-9\n")
    assert cli(*flags).status == 2
    assert not (tmp_path / "out.npy").exists()
    (tmp_path / "in.csv").write_text("1,2,3\n-9,-9,NA,-9,-9,-9,-9\n-9,-9,-9,-9,-9,-9,-9\n")
    assert cli(*flags).status == 0
    assert np.load(tmp_path / "out.npy").tolist() == [[255] * 7, [255] * 7, [0] * 7]


def test_no_id_breaks_a_row_or_commands_the_terminal(cli, graph_bundle, tmp_path):
    ids = ["a\rb", "c\ud800", "\x1b[31m", "d\ne\tf\N{NO-BREAK SPACE}", float("nan")]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(GOOD[0] | {"id": each}) for each in ids))
    table = csv.DictReader(io.StringIO(cli("predict", graph_bundle, tmp_path / "in.jsonl").out))
    assert [row["id"] for row in table] == ["a\\rb", "c\\ud800", "\\x1b[31m", ids[3], ""]
    lines = cli("predict", graph_bundle, tmp_path / "in.jsonl", "--json").out.splitlines()
    assert [json.loads(line)["id"] for line in lines] == [*ids[:4], None]
