"""Each backend passes or fails a lower precision by itself, and on one kind of CPU."""

import warnings

import numpy as np
import pytest

from graphkiln.export import build, export
from graphkiln.runtime import BackendUnavailable, CheckFailed, GraphkilnWarning, load, verify
from graphkiln.runtime.backends.native.cpu.backend import NativeCpu
from graphkiln.runtime.backends.onnxruntime.emulation import Emulation
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.train.checkpoint import write_checkpoint
from support import edit_manifest, random_classifier, ring

GRAPHS = [ring(n, [k] * n) for n in range(4, 10) for k in range(3)]

pytestmark = pytest.mark.filterwarnings("ignore:native-cpu only emulates")


@pytest.fixture
def exported(tmp_path):
    write_checkpoint(random_classifier(GRAPHS, width=16, blocks=1), tmp_path / "c", force=False)

    def run(*precisions):
        export(tmp_path / "c", GRAPHS, out=tmp_path / "b", precision=precisions, buckets=1, batch=1)
        return tmp_path / "b"

    return run


def spoil(monkeypatch, kind, precision):
    honest = kind.answer

    def answer(self, items):
        return [-3 * row if self.precision == precision else row for row in honest(self, items)]

    monkeypatch.setattr(kind, "answer", answer, raising=False)


def chosen(bundle, **options):
    with load(bundle, **options) as model:
        assert np.isfinite(model.predict(GRAPHS)).all()
        return model.backend, model.precision


def test_files_that_fail_are_refused_to_all_that_run_them(exported, monkeypatch, cli):
    spoil(monkeypatch, Emulation, "bf16")
    with pytest.warns(GraphkilnWarning, match="bf16 will not be served from the ONNX files"):
        bundle = exported("bf16")
    verdicts = cli("inspect", bundle, "--json").json["verdicts"]
    assert [(each["backend"], each["passed"]) for each in verdicts] == [("emulation", False), ("native-cpu", True)]
    assert chosen(bundle) == ("native-cpu", "bf16")
    with pytest.raises(BackendUnavailable, match=r"export refused the ONNX files in bf16 .*; use native-cpu"):
        build(bundle, "tensorrt-rtx")
    result = verify(bundle)
    assert result.passed
    assert "export refused" in next(each.reason for each in result.results if each.backend == "emulation")


def test_no_single_file_is_made_of_files_that_were_refused(exported, monkeypatch, cli, tmp_path):
    """Its own check may lack the cases that failed: they were private, or are larger than the file."""
    spoil(monkeypatch, Emulation, "bf16")
    with pytest.warns(GraphkilnWarning, match="will not be served from the ONNX files"):
        bundle = exported("bf16")
    result = cli("onnx", bundle, "--out", tmp_path / "a.onnx")
    assert result.status == 3
    assert "export refused the ONNX files in bf16" in result.err
    assert not (tmp_path / "a.onnx").exists()


def test_auto_passes_over_kernels_that_failed(exported, monkeypatch):
    spoil(monkeypatch, NativeCpu, "bf16")
    with pytest.warns(GraphkilnWarning, match="bf16 will not be served from native-cpu"):
        bundle = exported("bf16", "fp32")
    assert chosen(bundle) == ("native-cpu", "fp32")
    with pytest.raises(BackendUnavailable, match="export refused it in bf16"):
        load(bundle, "native-cpu")


def test_fp32_must_pass_everywhere(exported, monkeypatch):
    spoil(monkeypatch, NativeCpu, "fp32")
    with pytest.raises(CheckFailed, match="fp32 on native-cpu, so no bundle was written"):
        exported("fp32")


def test_another_kind_of_cpu_must_verify_for_itself(exported, monkeypatch):
    bundle = exported("bf16", "fp32")
    assert chosen(bundle) == ("native-cpu", "bf16")
    monkeypatch.setattr("graphkiln.runtime.backends.gating.cpu_kind", lambda: "abacus")
    assert verify(bundle, budget=0.5).passed  # Another budget than the bundle's settles nothing.
    with pytest.warns(GraphkilnWarning, match="auto takes native-cpu in fp32, since native-cpu has not passed in bf16"):
        assert chosen(bundle) == ("native-cpu", "fp32")
    for options in ({"precision": "bf16"}, {"backend": "native-cpu"}):
        with pytest.warns(GraphkilnWarning, match="not passed in bf16 on this kind of CPU; run graphkiln verify"):
            assert chosen(bundle, **options) == ("native-cpu", "bf16")

    assert verify(bundle).passed
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has not passed")
        assert chosen(bundle) == ("native-cpu", "bf16")
    spoil(monkeypatch, NativeCpu, "bf16")
    assert not verify(bundle).passed
    with pytest.warns(GraphkilnWarning, match="has failed"):
        assert chosen(bundle) == ("native-cpu", "fp32")


def test_what_fails_verify_on_another_kind_of_cpu_is_refused_until_it_passes(exported, monkeypatch):
    bundle = exported("bf16")
    monkeypatch.setattr("graphkiln.runtime.backends.gating.cpu_kind", lambda: "abacus")
    with monkeypatch.context() as broken:
        spoil(broken, NativeCpu, "bf16")
        assert not verify(bundle, "native-cpu").passed
    for backend in ("auto", "native-cpu"):
        with pytest.raises(BackendUnavailable, match=r"verify failed it in bf16 on this kind of CPU \(.+\)"):
            load(bundle, backend)
    assert verify(bundle, "native-cpu").passed
    assert chosen(bundle) == ("native-cpu", "bf16")


def test_predict_warns_of_what_has_not_passed_on_this_kind_of_cpu(exported, monkeypatch, cli, tmp_path):
    bundle = exported("bf16")
    (file := tmp_path / "a.jsonl").write_text('{"num_nodes": 2, "edges": [[0, 1]], "node_labels": [0, 1]}')
    assert "has not passed" not in cli("predict", bundle, file).err
    monkeypatch.setattr("graphkiln.runtime.backends.gating.cpu_kind", lambda: "abacus")
    result = cli("predict", bundle, file)
    assert result.status == 0
    assert "native-cpu has not passed in bf16 on this kind of CPU" in result.err


def test_a_bundle_without_verdicts_allows_every_backend_on_any_cpu(exported, monkeypatch):
    edit_manifest(bundle := exported("bf16", "fp32"), lambda manifest: manifest.pop("verdicts"))
    monkeypatch.setattr("graphkiln.runtime.backends.gating.cpu_kind", lambda: "abacus")
    assert open_bundle(bundle).manifest.verdicts == ()
    assert chosen(bundle) == ("native-cpu", "bf16")
