"""Each backend passes or fails a precision by itself, and on one kind of device."""

import numpy as np
import pytest

from graphkiln.export import build, export
from graphkiln.runtime import BackendUnavailable, CheckFailed, GraphkilnWarning, load, verify
from graphkiln.runtime.backends.native.cpu.backend import NativeCpu
from graphkiln.runtime.backends.onnxruntime.emulation import Emulation
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store import notes
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.tasks.graphs.generated import write_graph_text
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


def test_a_failure_on_the_data_is_not_blamed_on_the_bundles_age(exported, monkeypatch, cli, tmp_path):
    spoil(monkeypatch, Emulation, "bf16")
    rings = [Record(ring(n, [k] * n), (-1) ** k) for n in range(4, 10) for k in range(3)]
    write_graph_text(data := tmp_path / "rings.txt", rings)
    flags = "--data", data, "--out", tmp_path / "b", "--precision=bf16", "--buckets=1"
    shown = cli("export", tmp_path / "c", *flags).out
    assert ("parity failed: emulation" in shown, "older" in shown) == (True, False)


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


def on_another_cpu(monkeypatch):
    monkeypatch.setattr("graphkiln.runtime.parity.serving.cpu_kind", lambda: "abacus")


@pytest.fixture
def read_only(monkeypatch):
    """Permissions would not hold for root."""
    honest = notes.publish

    def publish(file, **options):
        if file.name == ".verdicts.json":
            raise PermissionError
        return honest(file, **options)

    monkeypatch.setattr(notes, "publish", publish)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_another_kind_of_cpu_answers_golden_cases_once_before_it_serves(exported, monkeypatch, precision, read_only):
    bundle = exported(precision)
    assert chosen(bundle) == ("native-cpu", precision)
    on_another_cpu(monkeypatch)
    with monkeypatch.context() as broken:
        spoil(broken, NativeCpu, precision)
        with pytest.raises(
            BackendUnavailable, match=f"answers golden cases wrongly in {precision} on this kind of CPU"
        ):
            load(bundle, "native-cpu")
    assert chosen(bundle) == ("native-cpu", precision)
    monkeypatch.setattr(Bundle, "cases", lambda *_: pytest.fail("it has passed here"))
    assert chosen(bundle) == ("native-cpu", precision)
    monkeypatch.setattr(NativeCpu, "identify", classmethod(lambda cls: ("newer kernels", "")))
    with pytest.raises(pytest.fail.Exception):
        load(bundle)


@pytest.mark.parametrize("kept_in", ["the cache", "the bundle"])
def test_what_fails_verify_is_refused_until_it_passes(exported, monkeypatch, request, tmp_path, kept_in):
    bundle = exported("fp32")
    if kept_in == "the cache":
        request.getfixturevalue("read_only")
    with monkeypatch.context() as broken:
        spoil(broken, NativeCpu, "fp32")
        assert not verify(bundle).passed
    if kept_in == "the bundle":
        monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "another user's"))
    with pytest.warns(GraphkilnWarning, match="native-cpu is passed over"):
        assert chosen(bundle) == ("onnxruntime-cpu", "fp32")
    with pytest.raises(BackendUnavailable, match=r"verify failed it in fp32 on this kind of CPU \(.+\)"):
        load(bundle, "native-cpu")
    with monkeypatch.context() as elsewhere:
        on_another_cpu(elsewhere)
        assert chosen(bundle) == ("native-cpu", "fp32")
    assert verify(bundle, "native-cpu").passed
    assert chosen(bundle) == ("native-cpu", "fp32")


@pytest.mark.parametrize("budget", [0.001, 0.02, 0.5])
def test_a_wrong_answer_is_a_failure_under_any_budget(exported, monkeypatch, budget):
    bundle = exported("fp32")
    with monkeypatch.context() as broken:
        spoil(broken, NativeCpu, "fp32")
        assert not verify(bundle, budget=budget).passed
    with pytest.raises(BackendUnavailable, match="verify failed it"):
        load(bundle, "native-cpu")


def test_invented_cases_are_held_as_tightly_as_real_ones(tmp_path, monkeypatch):
    """Its outputs hardly vary, so all are many spreads from 0."""
    checkpoint = random_classifier(GRAPHS, width=4, blocks=1)
    [*checkpoint.network.parameters()][-1].data += 50
    write_checkpoint(checkpoint, tmp_path / "c", force=False)
    export(tmp_path / "c", GRAPHS, out=tmp_path / "b", buckets=1, batch=1)
    bundle, honest = open_bundle(tmp_path / "b"), NativeCpu.answer
    typical, spread = [case for case in bundle.cases() if not case.edge], np.array(bundle.manifest.spread)
    assert min(np.abs(case.expected / spread).max() for case in typical) > 10
    monkeypatch.setattr(NativeCpu, "answer", lambda self, items: [x + 2e-4 * spread for x in honest(self, items)])
    assert not verify(tmp_path / "b", "native-cpu").passed


def test_a_failure_on_the_data_is_kept_without_its_ids_until_data_passes(exported, monkeypatch, cli, tmp_path, cache):
    bundle = exported("fp32")
    (file := tmp_path / "a.jsonl").write_text(
        '{"id": "SECRET", "num_nodes": 2, "edges": [[0, 1]], "node_labels": [0, 1]}'
    )
    with monkeypatch.context() as broken:
        spoil(broken, NativeCpu, "fp32")
        assert "SECRET" in cli("verify", bundle, "--data", file).out
    kept = [bundle / ".verdicts.json", *cache.rglob("*.json")]
    assert ["SECRET" in each.read_text() for each in kept] == [False, False]
    assert verify(bundle).passed
    assert "verify --data again" in cli("predict", bundle, file, "--backend", "native-cpu").err
    assert cli("verify", bundle, "--data", file).status == 0
    assert chosen(bundle) == ("native-cpu", "fp32")


def test_a_bundle_without_verdicts_is_tried_like_any_other(exported, monkeypatch):
    edit_manifest(bundle := exported("bf16", "fp32"), lambda manifest: manifest.pop("verdicts"))
    spoil(monkeypatch, NativeCpu, "bf16")
    with pytest.warns(GraphkilnWarning, match="answers golden cases wrongly in bf16"):
        assert chosen(bundle) == ("native-cpu", "fp32")
