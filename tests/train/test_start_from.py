"""A run that starts from a checkpoint first answers as that checkpoint does, whatever the new data's vocabulary."""

import json

import numpy as np
import pytest

from graphkiln.runtime import FactorGraph, Graph, GraphkilnWarning, InputError
from graphkiln.train import train
from graphkiln.train.original import Original

STILL = {"epochs": 1, "learning_rate": 1e-12}


def write(file, elements, targets, shift=0.0, width=1):
    rng, lines = np.random.default_rng(0), []
    for k in range(24):
        parts = {
            "node_labels": rng.choice(list(elements), 5),
            "node_features": rng.normal(shift, 1 + shift, (5, width)),
        }
        line = {"num_nodes": 5, "edges": [[0, 1], [1, 2], [2, 3], [k % 3, 4]]} | {
            k: v.tolist() for k, v in parts.items()
        }
        lines.append(json.dumps(line | {name: rng.normal(shift, 1 + shift) for name in targets}) + "\n")
    file.write_text("".join(lines))
    return file


@pytest.mark.parametrize("model", [{}, {"head": "per-block", "linear": True}, {"order": 3}])
@pytest.mark.parametrize("elements", ["BNO", "BCNOS"])
def test_labels_and_targets_are_matched_by_name_and_new_ones_start_fresh(tmp_path, model, elements):
    model |= {"width": 4, "blocks": 2, "head_widths": 5}
    first = write(tmp_path / "first.jsonl", "CNO", "ab")
    old = train("graph-regression", first, out=tmp_path / "a", settings=model | {"epochs": 2, "targets": ["a", "b"]})
    second = write(tmp_path / "second.jsonl", elements, "bc", shift=0.5)
    settings = model | STILL | {"targets": ["b", "c"], "start_from": str(tmp_path / "a")}
    with pytest.warns(GraphkilnWarning, match=r"no weights for node label B, (node label S, )?target c,"):
        new = train("graph-regression", second, out=tmp_path / "b", settings=settings)
    shared = Graph(3, [(0, 1), (1, 2)], ["N", "O", "N"], [0.3, -1, 2])
    assert Original(new)(shared)[0] == pytest.approx(Original(old)(shared)[1], abs=1e-5)


@pytest.mark.parametrize(
    ("width", "change", "message"),
    [(2, {}, "takes 1 node_features"), (1, {"encoding": "authors"}, "encoding 'paper'"), (1, {"width": 5}, "another")],
)
def test_what_cannot_be_matched_is_refused(tmp_path, width, change, message):
    settings = {"width": 4, "blocks": 1, "targets": "a"} | STILL
    train("graph-regression", write(tmp_path / "first.jsonl", "CN", "a"), out=tmp_path / "a", settings=settings)
    second, settings["start_from"] = write(tmp_path / "second.jsonl", "CN", "a", width=width), str(tmp_path / "a")
    with pytest.raises(InputError, match=f"train.start_from: .*{message}"):
        train("graph-regression", second, out=tmp_path / "b", settings=settings | change)


def test_a_factor_graph_model_keeps_its_scaling(tmp_path):
    settings, found = {"width": 4, "layers": 1} | STILL, []
    for name, x in (("a", 1), ("b", 9)):
        pairs = {"scopes": [[0, 1], [1, 2]], "features": [0, x]}
        line = {"num_variables": 3, "variable_features": [0, 1, x], "factors": {"pair": pairs}, "target": [0, 1, 1]}
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(line)}\n" * 12)
        trained = train("factor-graph", tmp_path / f"{name}.jsonl", out=tmp_path / name, settings=settings)
        found.append(Original(trained)(FactorGraph(2, {"pair": {"scopes": [[0, 1]], "features": [2]}}, [1, 2])))
        settings["start_from"] = str(tmp_path / name)
    np.testing.assert_allclose(*found, atol=1e-6)


def test_a_factor_graph_model_refuses_other_classes(tmp_path):
    for name, classes in (("a", ["x", "y"]), ("b", ["w", "x"])):
        line = {"num_variables": 2, "factors": {"pair": {"scopes": [[0, 1]]}}, "target": classes}
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(line)}\n" * 12)
    settings = {"width": 4, "layers": 1} | STILL
    train("factor-graph", tmp_path / "a.jsonl", out=tmp_path / "a", settings=settings)
    settings["start_from"] = str(tmp_path / "a")
    with pytest.raises(InputError, match="factor types and classes"):
        train("factor-graph", tmp_path / "b.jsonl", out=tmp_path / "b", settings=settings)
