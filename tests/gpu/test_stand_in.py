"""The GPU runners against the stand-in device."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("cuda.bindings.driver")

from graphkiln.export import build
from graphkiln.runtime import BackendUnavailable, GraphkilnWarning, InputError, Model, load, verify
from graphkiln.runtime.backends import backend_class
from graphkiln.runtime.backends.cuda.lane import Lane
from graphkiln.runtime.backends.inductor.cuda import InductorCuda
from graphkiln.runtime.backends.onnxruntime import cuda as onnxruntime_cuda
from graphkiln.runtime.parity.check import check_parity
from graphkiln.runtime.store.bundle import open_bundle
from stand_in.frameworks import InferenceSession, OrtValue, Stream, install_torch_cuda
from support import ring


@pytest.fixture
def engines(driver, decoder_bundle, copy, tmp_path):
    build(bundle := copy(decoder_bundle), "tensorrt", engine_dir=tmp_path)
    return {"path": bundle, "backend": "tensorrt", "engine_dir": tmp_path}


@pytest.fixture(params=["tensorrt", "tensorrt-rtx", "onnxruntime-cuda", "inductor-cuda"])
def model(request, driver, graph_bundle, tmp_path, monkeypatch):
    if request.param == "inductor-cuda":
        package, bundle = install_torch_cuda(driver, monkeypatch), open_bundle(graph_bundle)
        monkeypatch.setattr(InductorCuda, "device", "cpu")
        backend = InductorCuda(bundle, "fp32", None)
        backend._packages.update({form: package(bundle, form) for form in bundle.codec.forms})
        opened = Model(backend)
    else:
        if request.param.startswith("tensorrt"):
            assert build(graph_bundle, request.param, engine_dir=tmp_path).parity.passed
        opened = load(graph_bundle, request.param, engine_dir=tmp_path)
    with opened:
        yield opened
    opened._backend = backend = None  # PyTorch's stream goes only with the backend.
    gc.collect()
    assert not driver.leaks()


def passes(model):
    return check_parity(model._backend, model._backend.bundle.cases()).passed


def test_every_bucket_passes_and_threads_get_their_own_answers_to_keep(model):
    assert passes(model)
    cases = [case for case in model._backend.bundle.cases() if not case.edge] * 2
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda case: model.predict([case.item])[0], cases))
    model.close()
    np.testing.assert_allclose(answers, [case.expected for case in cases], rtol=1e-3, atol=1e-5)
    with pytest.raises(InputError, match="closed"):
        model.predict([cases[0].item])


def test_a_missing_synchronisation_is_caught(model, monkeypatch):
    model.warmup()
    monkeypatch.setattr(OrtValue, "update_inplace", lambda self, array: None)  # Its copy is its synchronisation.
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "synchronize", lambda self: None)
        patch.setattr(Lane, "synchronise", lambda self: None)
        assert not passes(model)
        model.close()


def test_after_warmup_a_call_is_one_launch_and_one_wait(driver, engines):
    [case, *_] = open_bundle(engines["path"]).cases()
    with load(**engines) as model:
        model.warmup()
        assert (driver.alive["device"], driver.alive["pinned"]) == (2, 1)
        assert driver.nodes == [3, 3], "copy in, compute, copy out"
        driver.clear_log()
        model.predict([case.item])
        assert [call for call in driver.calls if not call.startswith("cuCtx")] == [
            "cuGraphLaunch",
            "cuStreamSynchronize",
        ]


def test_stale_input_under_graph_replay_is_caught(driver, engines, monkeypatch):
    honest = Lane.upload

    def left_out_of_the_graph(lane, target, source):
        if not driver.is_capturing(lane.stream):
            honest(lane, target, source)

    assert verify(**engines).passed
    monkeypatch.setattr(Lane, "upload", left_out_of_the_graph)
    assert not verify(**engines).passed


def test_an_onnxruntime_buffer_that_moves_is_caught(driver, decoder_bundle, monkeypatch):
    honest = InferenceSession.run_with_iobinding

    def rebind(self, binding):
        binding.inputs["llr"] = OrtValue.ortvalue_from_numpy(binding.inputs["llr"].array, "cuda", 0)
        honest(self, binding)

    monkeypatch.setattr(InferenceSession, "run_with_iobinding", rebind)
    with pytest.raises(BackendUnavailable, match="moved"):
        verify(decoder_bundle, "onnxruntime-cuda")


def test_a_leak_is_caught_and_a_dropped_model_leaves_none(driver, engines, monkeypatch):
    load(**engines).warmup()
    gc.collect()
    assert not driver.leaks()
    monkeypatch.setattr(Lane, "close", lambda self: None)
    verify(**engines)
    assert driver.leaks() == ["device", "pinned", "streams", "executables"]


def test_short_and_misaligned_buffers_are_caught(driver, engines, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Lane, "allocate", lambda lane, size, honest=Lane.allocate: honest(lane, size - 1))
        with pytest.raises(BackendUnavailable, match="LAUNCH_FAILED"):
            verify(**engines)
    assert "freed or out of bounds" in driver.fault
    monkeypatch.setattr("graphkiln.runtime.backends.staging.ALIGNMENT", 4)
    with pytest.raises(BackendUnavailable, match="LAUNCH_FAILED"):
        verify(**engines)
    assert "misaligned" in driver.fault


@pytest.mark.parametrize("name", ["onnxruntime-cuda", "tensorrt-rtx"])
def test_a_gpu_that_has_not_been_checked_answers_golden_cases_first(
    driver, decoder_bundle, tmp_path, monkeypatch, name
):
    if name == "tensorrt-rtx":
        monkeypatch.setattr("graphkiln.export.engines.building.time_backends", lambda backend: {})
        build(decoder_bundle, name, engine_dir=tmp_path)
    driver.settings.name = b"Another GPU"
    with monkeypatch.context() as patch:
        kind = backend_class(name)
        patch.setattr(kind, "answer", lambda self, items, honest=kind.answer: [-x for x in honest(self, items)])
        with pytest.warns(GraphkilnWarning, match="is passed over: it answers golden cases wrongly .* kind of GPU"):
            assert load(decoder_bundle, engine_dir=tmp_path).backend != name
    assert load(decoder_bundle, engine_dir=tmp_path).backend == name


def test_every_driver_status_is_checked(driver, engines):
    [case, *_] = open_bundle(engines["path"]).cases()
    driver.clear_log()
    with load(**engines) as model:
        model.predict([case.item])
        calls = list(driver.calls)
    for index, name in enumerate(calls):
        if name in ("cuStreamIsCapturing", "cuLaunchHostFunc"):  # TensorRT's own.
            continue
        driver.plug_in()
        driver.pose_as_a_gpu((8, 9))
        driver.settings.failing_call = index + 1
        with (
            pytest.raises(
                BackendUnavailable,
                match=f"{name.removesuffix('WithFlags')} failed with CUDA_ERROR_OUT_OF_MEMORY|CUDA error 2",
            ),
            load(**engines) as model,
        ):
            model.predict([case.item])
        if name in ("cuMemAlloc", "cuMemHostAlloc", "cuGraphInstantiateWithFlags", "cuMemcpyDtoHAsync"):
            assert not driver.leaks(), name


@pytest.mark.parametrize("change", ["library", "device", "bundle"])
def test_stale_engines_are_never_loaded(driver, engines, graph_bundle, change):
    if change == "library":
        sys.modules["tensorrt"].__version__ = "11.1.0"
    elif change == "device":
        driver.settings.name = b"Another"
    else:
        engines["path"] = graph_bundle
    with pytest.raises(
        BackendUnavailable, match=f"stale: they were built for {change} .* `graphkiln build .*--engine-dir"
    ):
        load(**engines)


def test_the_timing_cache_outlives_a_build(engines):
    build(engines["path"], "tensorrt", engine_dir=engines["engine_dir"])
    assert sys.modules["tensorrt"].caches_read == [b"", b"timings"]


def test_a_build_that_breaks_off_is_no_failed_check(cli, driver, decoder_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["tensorrt"].Builder, "build_serialized_network", lambda *_: None)
    result = cli("build", decoder_bundle, "--backend", "tensorrt", "--engine-dir", tmp_path)
    assert (result.status, "cannot build" in result.err) == (5, True)


def test_auto_goes_by_what_is_built_and_how_fast_it_was(driver, decoder_bundle, tmp_path, monkeypatch):
    assert load(decoder_bundle, engine_dir=tmp_path).backend == "onnxruntime-cuda"
    for on_the_cpu, chosen in ((0.1, "tensorrt"), (10, "native-cpu")):
        speeds = {"tensorrt": 1.0, "onnxruntime-cpu": float(on_the_cpu)}
        monkeypatch.setattr("graphkiln.export.engines.building.time_backends", lambda backend, speeds=speeds: speeds)
        build(decoder_bundle, "tensorrt", engine_dir=tmp_path)
        with load(decoder_bundle, engine_dir=tmp_path) as model:
            assert model.backend == chosen


def test_a_session_that_fell_to_the_cpu_is_refused(driver, decoder_bundle, monkeypatch):
    monkeypatch.setattr(onnxruntime_cuda.ort.InferenceSession, "get_providers", lambda self: ["CPUExecutionProvider"])
    with pytest.raises(BackendUnavailable, match="does not load"):
        load(decoder_bundle, "onnxruntime-cuda")


@pytest.mark.parametrize("fails", ["run", "run_with_iobinding"])
def test_a_library_that_is_missing_only_at_the_first_run_is_explained(driver, decoder_bundle, monkeypatch, fails):
    def no_cudnn(*arguments):
        raise RuntimeError("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setattr(InferenceSession, fails, no_cudnn)
    assert load(decoder_bundle).backend == "native-cpu"
    result = verify(decoder_bundle)
    assert result.passed
    assert "libcudnn" in next(each.reason for each in result.results if each.backend == "onnxruntime-cuda")


def test_an_old_driver_is_named(driver, engines, monkeypatch):
    def refuse(logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(sys.modules["tensorrt"], "Runtime", refuse)
    with pytest.raises(BackendUnavailable, match=r"does not start .* check the driver"):
        load(**engines)
    driver.settings.version = 12040
    with pytest.raises(BackendUnavailable, match=r"driver is for CUDA 12\.4, .* upgrade the driver"):
        load(**engines)


def test_tensorrt_rtx_keeps_to_its_support_matrix_and_keeps_its_compiled_kernels(driver, decoder_bundle, tmp_path):
    trt = sys.modules["tensorrt_rtx"]
    build(decoder_bundle, "tensorrt-rtx", engine_dir=tmp_path)
    load(decoder_bundle, "tensorrt-rtx", engine_dir=tmp_path).close()
    assert (trt.flags, trt.caches_read) == ({"REQUIRE_USER_ALLOCATION"}, [b"kernels"])
    for driver.settings.major, driver.settings.minor in ((7, 5), (9, 0), (10, 0)):
        with pytest.raises(BackendUnavailable, match="does not support it on A GPU"):
            load(decoder_bundle, "tensorrt-rtx", engine_dir=tmp_path)


def test_a_gpu_backend_builds_only_the_form_that_it_routes_to(driver, graph_bundle, tmp_path):
    built = build(graph_bundle, "tensorrt", engine_dir=tmp_path)
    assert {name.partition("-")[0] for name in built.layers} == {"dense"}
    assert built.engines == len(built.layers) < len(open_bundle(graph_bundle).manifest.buckets)


def test_the_next_batch_is_encoded_while_one_runs(driver, graph_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("graphkiln.export.engines.building.time_buckets", lambda backend: {})
    build(graph_bundle, "tensorrt", engine_dir=tmp_path)
    with load(graph_bundle, "tensorrt", engine_dir=tmp_path) as model:
        graphs = [ring(6, [k % 3] * 6) for k in range(12)]
        expected = np.concatenate([model.predict([graph]) for graph in graphs])
        model.predict(graphs)
        driver.clear_log()
        np.testing.assert_allclose(model.predict(graphs), expected, rtol=1e-4)
    order = "".join({"cuGraphLaunch": "L", "cuStreamSynchronize": "w"}.get(call, "") for call in driver.calls)
    assert order.startswith("LLwLww")


@pytest.mark.parametrize("dropped", ["tensorrt", "onnxruntime-cuda"])
def test_a_model_that_is_collected_during_a_capture_is_freed_after_it(driver, engines, monkeypatch, dropped):
    [case, *_] = open_bundle(engines["path"]).cases()
    garbage, honest, during = [load(**engines | {"backend": dropped})], Lane.download, []
    garbage[0].warmup()

    def collecting(lane, *arguments):
        if driver.is_capturing(lane.stream):
            before = driver.alive
            garbage.clear()
            gc.collect()
            during.append(driver.alive == before)
        honest(lane, *arguments)

    monkeypatch.setattr(Lane, "download", collecting)
    with load(**engines) as model:
        np.testing.assert_allclose(model.predict([case.item])[0], case.expected, rtol=1e-3, atol=1e-5)
    assert (during, driver.leaks()) == ([True], [])


def test_no_other_model_breaks_a_capture_of_onnxruntime(model, decoder_bundle, monkeypatch):
    item, answers = model._backend.bundle.cases()[0].item, []
    model.predict([item])
    other = threading.Thread(target=lambda: answers.append(model.predict([item])))

    def meanwhile(session):
        if other.ident is None:
            other.start()
            other.join(0.5)  # Another model of ONNX Runtime's has to wait.

    monkeypatch.setattr(InferenceSession, "_while_capturing", meanwhile)
    load(decoder_bundle, "onnxruntime-cuda").close()
    other.join()
    assert len(answers) == 1
