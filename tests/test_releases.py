"""What a release wrote still opens and gives that release's answers, and what its users wrote still runs."""

import hashlib
import json
import re
import runpy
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
# The backends that ran each task in that release.
BACKENDS = dict.fromkeys(["graph-classification", "graph-regression", "ldpc"], BOTH)
BACKENDS |= dict.fromkeys(["factor-graph", "map", "max-product", "motion"], ("onnxruntime-cpu",))
BUNDLES = {f"{RELEASE.name}/{task}/model.kiln": backends for task, backends in BACKENDS.items()}
BUNDLES |= {f"{k}/{name}.kiln": BOTH for k in range(1, VERSIONS["bundle"] + 1) for name in ("ppgn", "decoder")}


def assert_answers_as_the_release(cli, bundle, task):
    """Where the release had no kernels, `auto` must answer as its ONNX Runtime did, whichever backend that takes."""
    stored = stored_predictions(task)
    assert tuple(stored["answers"]) == BACKENDS[task]
    for backend, expected in (stored["answers"] | {"auto": stored["answers"]["onnxruntime-cpu"]}).items():
        flags = *stored["flags"], "--backend", backend, "--json"
        result = cli("predict", bundle, RELEASE / task / stored["input"], *flags)
        assert result.status == 0, result.err
        assert_same_answers(list(map(json.loads, result.out.splitlines())), expected)


def test_nothing_that_the_release_wrote_has_been_edited():
    stated = dict(reversed(line.split()) for line in (RELEASE / "SHA256SUMS").read_text().splitlines())
    assert {"own_loop.py", "triton/stored/1/model.py"} < set(stated)
    assert {name: hashlib.sha256((RELEASE / name).read_bytes()).hexdigest() for name in stated} == stated


@pytest.mark.parametrize("name", BUNDLES)
def test_a_stored_bundle_and_its_checkpoint_give_the_answers_they_were_stored_with(name):
    folder = FORMATS / name
    verified = verify(folder, threads=1, require=BUNDLES[name])
    assert verified.passed, verified.failures
    original, cases = Original(read_checkpoint(folder)), open_bundle(folder).cases()
    assert cases
    for case in cases:
        np.testing.assert_allclose(original(case.item), case.expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("task", BACKENDS)
def test_a_releases_bundle_gives_its_answers(cli, task):
    assert_answers_as_the_release(cli, RELEASE / task / "model.kiln", task)


@pytest.mark.slow
@pytest.mark.parametrize("task", BACKENDS)
def test_a_releases_checkpoint_exports_to_a_bundle_that_gives_its_answers(cli, task, alist, tmp_path):
    data = RELEASE / task / stored_predictions(task)["input"]
    if task == "motion":  # An export needs frames to predict, too.
        data = write_bvh(tmp_path / "clips/walk.bvh", 18).parent
    flags = "--data", alist if task == "ldpc" else data, "--out", tmp_path / "b", "--buckets", 2, "--batch", 2
    result = cli("export", RELEASE / task / "model.kiln/checkpoint", *flags)
    assert result.status == 0, result.err
    assert_answers_as_the_release(cli, tmp_path / "b", task)


@pytest.mark.slow
def test_a_releases_own_loop_example_runs_unchanged(tmp_path):
    error, trivial = runpy.run_path(str(RELEASE / "own_loop.py"))["main"](tmp_path)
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
