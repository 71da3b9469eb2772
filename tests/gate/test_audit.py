"""A report says when it was made, of what, on what, and what it leaves open."""

import hashlib
import html
import json
from datetime import UTC, datetime

import onnxruntime
import pytest
from onnx import numpy_helper

from graphkiln.runtime import verify
from graphkiln.runtime.store.bundle import GOLDEN, open_bundle
from graphkiln.runtime.store.golden import write_cases
from support import edit_manifest, edit_onnx, weight_of, without_origins


def test_json_and_html_have_the_record(cli, graph_bundle, graph_checkpoint, tmp_path):
    before = datetime.now(UTC).replace(microsecond=0)
    reports = "--report", tmp_path / "r.json", "--report", tmp_path / "r.html"
    assert cli("verify", graph_bundle, "--threads", 1, *reports).status == 0
    audit, page = json.loads((tmp_path / "r.json").read_text())["audit"], (tmp_path / "r.html").read_text()
    assert before <= datetime.fromisoformat(audit["date"]) <= datetime.now(UTC)
    files = {"bundle": graph_bundle / "manifest.json", "source": graph_checkpoint / "weights.safetensors"}
    for name, file in files.items():
        assert audit[f"{name}_sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert audit["versions"]["onnxruntime-cpu"] == onnxruntime.__version__
    assert any(each.startswith("tensorrt in fp32: ") for each in audit["not_checked"])
    facts = [audit[key] for key in ("date", "bundle_sha256", "source_sha256", "reference")]
    assert "native-cpu in fp32: 18 of 18 weights are the checkpoint's, bit for bit" in audit["exact"]
    assert audit["tested"][0].startswith("at export: the operators")
    for fact in [
        *facts,
        *audit["exact"],
        *audit["tested"],
        *audit["versions"].values(),
        *audit["hardware"].values(),
        *audit["not_checked"],
    ]:
        assert html.escape(fact) in page


def test_a_report_on_what_cannot_be_opened_says_that_nothing_was_checked(cli, tmp_path):
    assert cli("verify", tmp_path / "absent", "--report", tmp_path / "r.json").status == 2
    audit = json.loads((tmp_path / "r.json").read_text())["audit"]
    assert (audit["bundle_sha256"], audit["not_checked"]) == (None, ["anything: no check ran"])


def test_what_an_older_bundles_cases_lack_and_what_was_not_asked_for_are_listed(graph_bundle, copy):
    bundle = open_bundle(folder := copy(graph_bundle))
    write_cases(folder / GOLDEN, bundle.codec, [case for case in bundle.cases() if 2 not in case.item.node_labels])
    without_origins(folder)
    edit_manifest(folder)
    left = "\n".join(verify(folder, "native-cpu", threads=1).audit.not_checked)
    assert "older than that check, and no case has node label 2" in left
    assert "onnxruntime-cpu in fp32: not asked for" in left


@pytest.mark.parametrize(("form", "width", "block"), [("dense", 96, "block1"), ("colour", 48, "block0")])
def test_a_failure_on_the_users_data_names_the_block(cli, graph_bundle, graph_file, copy, tmp_path, form, width, block):
    def transpose(graph):
        tensor = weight_of(graph, [width, width])
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).swapaxes(0, 1), tensor.name))

    edit_onnx(folder := copy(graph_bundle), f"*{form}*", transpose)
    edit_manifest(folder)
    flags = "--data", graph_file, "--backend", "onnxruntime-cpu", "--threads", 1, "--save-inputs", tmp_path
    result = cli("verify", folder, *flags, "--json").json
    assert {failure["block"] for failure in result["results"][0]["failures"]} == {block}
    assert str(graph_file) in result["audit"]["reference"]
