"""The real GPU backends: what they do where there is a GPU, and what they say where there is none."""

import numpy as np
import onnxruntime
import pytest

from graphkiln.export import build
from graphkiln.runtime import BackendUnavailable, verify
from graphkiln.runtime.backends import BACKENDS, ready_class
from graphkiln.runtime.backends.cuda.presence import gpu_problem
from graphkiln.runtime.backends.onnxruntime import cuda as onnxruntime_cuda

GPU_BACKENDS = pytest.mark.parametrize("backend", [name for name, entry in BACKENDS.items() if entry.gpu])
without_a_gpu = pytest.mark.skipif(not gpu_problem(), reason="there is a GPU")


@GPU_BACKENDS
def test_parity_on_a_real_gpu(request, backend, tmp_path):
    try:
        ready_class(backend)
    except BackendUnavailable as error:
        pytest.skip(str(error))
    for bundle in map(request.getfixturevalue, ("graph_bundle", "decoder_bundle")[: 2 - (backend == "native-cuda")]):
        if BACKENDS[backend].builder:
            build(bundle, backend, engine_dir=tmp_path)
        assert verify(bundle, backend, engine_dir=tmp_path).passed


@without_a_gpu
@GPU_BACKENDS
def test_asking_for_a_gpu_exits_3_with_the_cause(cli, backend, decoder_bundle, tmp_path):
    np.save(tmp_path / "llr.npy", np.ones((1, 7)))
    for command in (["verify"], ["evaluate"], ["bench"], ["predict", tmp_path / "llr.npy", "--llr"]):
        result = cli(command[0], decoder_bundle, *command[1:], "--backend", backend, "--json")
        assert (result.status, result.out) == (3, "")
        assert f"{backend} cannot run: {gpu_problem()}" in result.err


@without_a_gpu
def test_tensorrt_rtx_builds_but_is_reported_as_not_run(cli, decoder_bundle, copy):
    pytest.importorskip("tensorrt_rtx")
    folder = copy(decoder_bundle)
    built = cli("build", folder, "--backend", "tensorrt-rtx", "--json")
    assert (built.status, built.json["parity"]["status"], built.json["parity"]["reason"]) == (
        0,
        "not run",
        gpu_problem(),
    )
    assert cli("verify", folder, "--backend", "tensorrt-rtx").status == 3
    results = {each["backend"]: each["status"] for each in cli("verify", folder, "--json").json["results"]}
    assert (results["tensorrt-rtx"], results["onnxruntime-cpu"]) == ("not run", "passed")
    assert [cli("build", folder, "--backend", name).status for name in ("tensorrt", "inductor-cuda")] == [3, 3]


@without_a_gpu
def test_the_real_onnxruntime_cannot_fall_to_the_cpu(decoder_bundle, monkeypatch):
    session = onnxruntime.InferenceSession(onnxruntime_cuda.TRIAL, providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.float32([-1, 3])}) == [3]
    monkeypatch.setattr("graphkiln.runtime.backends.cuda.presence.gpu_problem", lambda: None)
    with pytest.raises(BackendUnavailable, match="onnxruntime-gpu"):
        verify(decoder_bundle, "onnxruntime-cuda")


def test_doctor_lists_every_backend_and_finds_onnxruntime_installed_over_its_gpu_build(cli, monkeypatch):
    both = {"onnxruntime": "1", "onnxruntime-gpu": "1"}
    monkeypatch.setattr("graphkiln.tools.diagnosis.versions", lambda: both)
    monkeypatch.setattr(onnxruntime_cuda, "installed_packages", lambda: both)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    found = cli("doctor", "--json").json
    assert [backend["name"] for backend in found["backends"]] == list(BACKENDS)
    assert all(bool(backend["problem"]) != backend["ready"] for backend in found["backends"])
    assert "installed over onnxruntime-gpu" in found["warnings"][0]
    assert "pip uninstall" in cli("doctor").out
