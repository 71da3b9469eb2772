"""What a release wrote still opens and gives that release's answers, and what its users wrote still runs."""

import hashlib
import json
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from graphkiln.runtime import verify
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.manifest import VERSIONS
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.original import Original
from samples import write_bvh
from support import FORMATS, RELEASE, assert_same_answers, stored_predictions

pytestmark = pytest.mark.never_skipped

BOTH = "native-cpu", "onnxruntime-cpu"
RELEASES = RELEASE, FORMATS / "9681b7c"
TASKS = [
    str(file.parent.relative_to(FORMATS)) for release in RELEASES for file in sorted(release.glob("*/predict.json"))
]
BUNDLES = [f"{task}/model.kiln" for task in TASKS]
BUNDLES += [f"{k}/{name}.kiln" for k in range(1, VERSIONS["bundle"] + 1) for name in ("ppgn", "decoder")]
NO_PYTORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnxscript", "onnx_ir", "scipy", "networkx"]))
from graphkiln.tools.cli import main
sys.exit(main(sys.argv[1:]))
"""


def assert_answers_as_the_release(bundle, folder):
    """With no PyTorch. Where the release had no kernels, ours must answer as its ONNX Runtime did."""
    stored = stored_predictions(folder.name, folder.parent)
    for backend in BOTH:
        words = "predict", bundle, folder / stored["input"], *stored["flags"], "--backend", backend, "--json"
        lines = subprocess.check_output([sys.executable, "-c", NO_PYTORCH, *words]).splitlines()
        assert_same_answers(list(map(json.loads, lines)), stored["answers"].get(backend, stored["answers"][BOTH[1]]))


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_that_the_release_wrote_has_been_edited(release):
    stated = dict(reversed(line.split()) for line in (release / "SHA256SUMS").read_text().splitlines())
    assert {"own_loop.py", "triton/stored/1/model.py"} < set(stated)
    assert {name: hashlib.sha256((release / name).read_bytes()).hexdigest() for name in stated} == stated


@pytest.mark.parametrize("name", BUNDLES)
def test_a_stored_bundle_and_its_checkpoint_give_the_answers_they_were_stored_with(name):
    folder = FORMATS / name
    verified = verify(folder, threads=1, require=BOTH)
    assert verified.passed, verified.failures
    assert all(bool(each.weights) == (name[:2] == "3/") for each in verified.results if each.status == "passed")
    original, cases = Original(read_checkpoint(folder)), open_bundle(folder).cases()
    assert cases
    for case in cases:
        np.testing.assert_allclose(original(case.item), case.expected, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_releases_bundle_gives_its_answers(task):
    assert_answers_as_the_release(FORMATS / task / "model.kiln", FORMATS / task)


@pytest.mark.slow
@pytest.mark.parametrize("task", [task for task in TASKS if "graphical-model" not in task])
def test_a_releases_bundle_runs_on_the_kernels_of_native_cuda(task):
    assert verify(FORMATS / task / "model.kiln", "native-cuda", emulate=True).status == "emulated"


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_releases_checkpoint_exports_to_a_bundle_that_gives_its_answers(cli, task, alist, tmp_path):
    folder = FORMATS / task
    data = folder / stored_predictions(folder.name, folder.parent)["input"]
    if folder.name == "motion":  # An export needs frames to predict, too.
        data = write_bvh(tmp_path / "clips/walk.bvh", 18).parent
    flags = "--data", alist if data.name == "words.csv" else data, "--out", tmp_path / "b", "--buckets", 2, "--batch", 2
    result = cli("export", folder / "model.kiln/checkpoint", *flags)
    assert result.status == 0, result.err
    assert_answers_as_the_release(tmp_path / "b", folder)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_releases_own_loop_example_runs_unchanged(release, tmp_path):
    error, trivial = runpy.run_path(str(release / "own_loop.py"))["main"](tmp_path)
    assert error < trivial / 3


def test_a_releases_triton_model_answers_under_a_stand_in_for_the_server(monkeypatch):
    """tests/tools/test_triton.py serves it from the real one, where that is installed."""
    server = SimpleNamespace(
        Logger=SimpleNamespace(log_info=print),
        get_input_tensor_by_name=lambda request, name: SimpleNamespace(as_numpy=lambda: request[name]),
        Tensor=lambda name, array: (name, array),
        InferenceResponse=lambda output_tensors: dict(output_tensors),
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", server)
    monkeypatch.setattr("graphkiln.tools.triton.served._require_sound_tensors", lambda: None)
    folder, stored = RELEASE / "triton/stored", stored_predictions("graph-classification")
    pairs = re.findall(r'key: "(\w+)" value { string_value: "(\w*)"', (folder / "config.pbtxt").read_text())
    config = {"parameters": {key: {"string_value": value} for key, value in pairs}}
    model = runpy.run_path(str(folder / "1/model.py"))["TritonPythonModel"]()
    model.initialize({"model_config": json.dumps(config), "model_repository": str(folder), "model_version": "1"})
    lines = (RELEASE / "graph-classification" / stored["input"]).read_bytes().splitlines()
    [response] = model.execute([{"item": np.array(lines, object)[:, None]}])
    model.finalize()
    found = [{"id": k} | json.loads(text) for k, [text] in enumerate(response["answer"])]
    assert_same_answers(found, stored["answers"]["native-cpu"])
