"""What a release has offered keeps working. Add to promises.json, but take nothing away."""

import dataclasses
import importlib
import inspect
import json

import numpy as np
import pytest
import torch
import typer

from graphkiln.tools.cli import app
from graphkiln.train.checkpoint import read_checkpoint
from support import ROOT, authors_weights, edit_manifest, random_model, uai_text

PROMISED = json.loads((ROOT / "tests/promises.json").read_text())


def arguments(function):
    """In order; one that may be left out ends in =, and one that must be named starts with *."""
    found = inspect.signature(function).parameters.values()
    return " ".join("*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty) for p in found)


def fields(value, path=""):
    """The keys of the top three levels, less those that name the user's things or this machine's."""
    if isinstance(value, list):
        return {field for entry in value for field in fields(entry, path)}
    open_ended = "task", "training", "versions", "machine", "layers", "bucket_errors", "case_errors", "dims", "speeds"
    if not isinstance(value, dict) or path.count(".") == 3 or path.rstrip(".").rpartition(".")[2] in open_ended:
        return set()
    return {field for key, entry in value.items() for field in (path + key, *fields(entry, f"{path}{key}."))}


def test_the_public_names_and_their_arguments():
    found = {}
    for package in ("runtime", "train", "export"):
        module = importlib.import_module(f"graphkiln.{package}")
        for name in module.__all__:
            own = getattr(module, name)
            raised = isinstance(own, type) and issubclass(own, Exception)
            found[f"{package}.{name}"] = own.__base__.__name__ if raised else arguments(own)
            if isinstance(own, type) and not dataclasses.is_dataclass(own):
                methods = {key: m for key, m in vars(own).items() if inspect.isfunction(m) and key[0] != "_"}
                found |= {f"{package}.{name}.{key}": arguments(method) for key, method in methods.items()}
    assert found == PROMISED["python"]


def test_the_commands_and_their_flags():
    commands = typer.main.get_command(app).commands.items()
    found = {name: " ".join(sorted(flag for p in each.params for flag in p.opts)) for name, each in commands}
    assert found == PROMISED["flags"]


@pytest.mark.never_skipped
def test_the_json_fields(cli, graph_file, graph_bundle, decoder_bundle, copy, tmp_path):
    tiny = "--set", "width=2", "--set", "blocks=1", "--set", "epochs=1"
    torch.save(authors_weights(4, (2,), 1, [(2, 4)]), tmp_path / "theirs.pt")
    (tmp_path / "model.uai").write_text(uai_text(random_model(np.random.default_rng(0))))
    edit_manifest(wrong := copy(graph_bundle), lambda manifest: manifest["codec"]["classes"].reverse())
    runs = {
        "train": ["graph-classification", "--data", graph_file, "--out", tmp_path / "c", *tiny],
        "import": [tmp_path / "theirs.pt", "--out", tmp_path / "imported"],
        "export": [tmp_path / "c", "--data", graph_file, "--out", tmp_path / "b", "--buckets", 1, "--batch", 1],
        "compare": [graph_bundle, wrong, "--data", graph_file],
        "verify": [wrong, "--save-inputs", tmp_path],
        "predict": [graph_bundle, graph_file, "--out", tmp_path / "answers.csv"],
        "evaluate": [graph_bundle, "--data", graph_file, "--min", "accuracy=0"],
        "bench": [graph_bundle, "--data", graph_file, "--peers", "eager", "--quick", "--items", 2, "--repeats", 1],
        "inspect": [graph_bundle],
        "doctor": [],
        "distinguish": [graph_file, "--test", "1-wl"],
        "solve": [tmp_path / "model.uai"],
        "triton": [graph_bundle, "--out", tmp_path / "repository"],
        "pack": [decoder_bundle, "--out", tmp_path / "decoder.gk"],
        "onnx": [decoder_bundle, "--out", tmp_path / "decoder.onnx"],
    }
    found = {name: fields(cli(name, *words, "--json").json) for name, words in runs.items()}
    assert set(PROMISED["fields"]) == {*runs, "build"}
    for name in runs:
        assert set(PROMISED["fields"][name].split()) <= found[name], name


def test_the_json_fields_of_a_build(cli, decoder_bundle, tmp_path):
    """Apart from the other commands, because TensorRT-RTX does not exist for every system."""
    pytest.importorskip("tensorrt_rtx")
    built = cli("build", decoder_bundle, "--backend", "tensorrt-rtx", "--engine-dir", tmp_path / "engines", "--json")
    assert set(PROMISED["fields"]["build"].split()) <= fields(built.json)


def test_the_shipped_checkpoints_open_and_stay_small():
    manifests = list(ROOT.glob("artifacts/*/manifest.json"))
    assert {"mutag", "ldpc", "qm9", "brec", "map", "motion"} <= {file.parent.name for file in manifests}
    assert all(read_checkpoint(file.parent).training["scores"] for file in manifests)
    assert sum(file.stat().st_size for file in ROOT.glob("artifacts/*/*")) < 15e6
