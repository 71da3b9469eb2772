"""What a release has offered or stored keeps working. Entries here may be added, but never changed or removed."""

import importlib

import numpy as np
import pytest
import typer

from graphkiln.runtime import verify
from graphkiln.runtime.bundle import open_bundle
from graphkiln.runtime.manifest import VERSIONS
from graphkiln.tools.cli import app
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original
from support import ROOT

NAMES = {
    "runtime": "BackendUnavailable CheckFailed Clip FactorGraph Graph GraphkilnError GraphkilnWarning InputError "
    "Model ParityReport Verification Word load verify",
    "train": "PPGN GraphEncoding PPGNConfig Target collate import_checkpoint save_checkpoint train",
    "export": "build export",
}
COMMANDS = "demo train import export build verify predict evaluate bench inspect doctor distinguish solve triton"


@pytest.mark.parametrize("package", NAMES)
def test_the_public_names_are_these(package):
    module = importlib.import_module(f"graphkiln.{package}")
    assert set(module.__all__) == set(NAMES[package].split())
    assert all(callable(getattr(module, name)) for name in module.__all__)


def test_every_command_is_there_and_takes_json():
    commands = typer.main.get_command(app).commands
    assert set(commands) == set(COMMANDS.split())
    assert all(any("--json" in option.opts for option in command.params) for command in commands.values())


@pytest.mark.parametrize("name", ["ppgn", "decoder"])
@pytest.mark.parametrize("version", range(1, VERSIONS["bundle"] + 1))
def test_a_stored_bundle_and_its_checkpoint_give_the_answers_they_were_stored_with(name, version):
    folder = ROOT / f"tests/formats/{version}/{name}.kiln"
    assert verify(folder, "onnxruntime-cpu", threads=1).passed
    original = Original(read_checkpoint(folder))
    for case in open_bundle(folder).cases():
        np.testing.assert_allclose(original(case.item), case.expected, rtol=1e-9, atol=1e-12)


def test_the_shipped_checkpoints_open_and_stay_small():
    manifests = list(ROOT.glob("artifacts/*/manifest.json"))
    assert {"mutag", "ldpc", "qm9", "brec"} <= {file.parent.name for file in manifests}
    assert all(read_checkpoint(file.parent).training["scores"] for file in manifests)
    assert sum(file.stat().st_size for file in ROOT.glob("artifacts/*/*")) < 15e6
