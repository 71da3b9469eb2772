import contextlib
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from onnx import numpy_helper

from graphkiln.runtime import verify
from graphkiln.tools.cli import main
from graphkiln.train.checkpoint import write_checkpoint
from support import ROOT, edit_manifest, edit_onnx, labelled_records, random_classifier, weight_of

HOSTILE = '<script>alert("&")</script>\x1b[2J=1+1'


@pytest.fixture
def broken(decoder_bundle, tmp_path):
    """Its ONNX files add a subtraction in place of one sum; its name and its cases' names are hostile."""
    folder = shutil.copytree(decoder_bundle, tmp_path / HOSTILE.replace("/", ""))

    def subtract(graph):
        [node for node in graph.node if node.op_type == "Add"][-1].op_type = "Sub"

    edit_onnx(folder, "*", subtract)
    golden = gzip.decompress((folder / "golden.jsonl.gz").read_bytes()).decode()
    (folder / "golden.jsonl.gz").write_bytes(gzip.compress(golden.replace('"item ', json.dumps(HOSTILE)[:-1]).encode()))
    edit_manifest(folder)
    return folder


def test_all_three_reports_agree_and_users_text_stays_text(cli, broken, tmp_path):
    files = [tmp_path / f"report.{suffix}" for suffix in ("json", "xml", "html")]
    flags = [part for file in files for part in ("--report", file)]
    result = cli("verify", broken, *flags, "--save-inputs", tmp_path, "--require", "inductor-cpu")
    assert result.status == 1
    assert "\x1b" not in result.out

    found = json.loads(files[0].read_text())
    statuses = {f"{each['backend']}-fp32": each["status"] for each in found["results"]}
    assert (statuses["onnxruntime-cpu-fp32"], statuses["native-cpu-fp32"]) == ("failed", "passed")
    [failure, *_] = next(each["failures"] for each in found["results"] if each["status"] == "failed")
    assert failure["case"].startswith(HOSTILE)
    assert cli("predict", broken, failure["input"]).status == 0

    suite = ElementTree.parse(files[1]).find("testsuite")
    outcomes = {"failure": "failed", "skipped": "not run", "system-out": "passed"}
    assert {case.get("name"): outcomes[case[0].tag] for case in suite} == statuses | {"requirement-1": "failed"}
    assert suite.get("failures") == "2"

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), texts.append
    parser.feed(files[2].read_text())
    assert not {"script", "img", "link"} & set(tags)
    assert tags.count("circle") == sum(each.get("cases", 0) + each.get("buckets", 0) for each in found["results"])
    assert any(text.startswith('<script>alert("&")</script>') for text in texts)

    assert "pass --force" in cli("verify", broken, *flags).err
    assert "part of the bundle" in cli("verify", broken, "--report", broken / "manifest.json", "--force").err


def test_a_check_that_cannot_run_leaves_no_green_report(cli, decoder_bundle, copy, tmp_path):
    folder, files = copy(decoder_bundle), [tmp_path / f"report.{suffix}" for suffix in ("json", "xml", "html")]
    flags = [part for file in files for part in ("--report", file)]
    assert cli("verify", folder, *flags).status == 0
    (folder / "onnx/weights.bin").unlink()
    assert cli("verify", folder, *flags, "--force").status == 2
    assert all("weights.bin is missing" in file.read_text() for file in files)
    assert ElementTree.parse(files[1]).find("testsuite").get("failures") == "1"


def test_a_report_never_replaces_a_file_of_a_damaged_bundle(cli, tmp_path):
    (file := tmp_path / "manifest.json").write_text("{")
    assert "part of the bundle" in cli("verify", tmp_path, "--report", file, "--force").err
    assert file.read_text() == "{"


def test_against_names_the_diverging_block(cli, graph_bundle, copy, tmp_path):
    def transpose(graph):
        weight = weight_of(graph, [96, 96])
        weight.raw_data = numpy_helper.to_array(weight).T.tobytes()

    edit_onnx(broken := copy(graph_bundle), "*", transpose)
    edit_manifest(broken)
    flags = "--backend", "onnxruntime-cpu", "--save-inputs", tmp_path, "--json"
    found = [cli("verify", broken, *more, *flags).json["results"][0] for more in ([], ["--against", graph_bundle])]
    assert found[0]["failures"][0]["block"] == found[1]["failures"][0]["block"] == "block1"


def test_evaluate_does_not_score_a_bundle_by_classes_that_it_does_not_serve(cli, graph_bundle, graph_file, copy):
    edit_manifest(swapped := copy(graph_bundle), lambda manifest: manifest["codec"]["classes"].reverse())
    result = cli("evaluate", swapped, "--data", graph_file)
    assert (result.status, "unlike its checkpoint" in result.err) == (1, True)


def test_a_required_backend_must_have_run(cli, decoder_bundle):
    assert verify(decoder_bundle, require="onnxruntime-cpu").passed
    assert "no fp32 engines" in verify(decoder_bundle, require=["inductor-cpu"]).problems[0]
    assert not verify(decoder_bundle, "native-cpu", require="onnxruntime-cpu").passed
    assert cli("verify", decoder_bundle, "--require", "tensorrt").status == 1
    assert "did you mean 'tensorrt'" in cli("verify", decoder_bundle, "--require", "tensorRT").err


def test_against_compares_with_a_bundle_or_a_checkpoint(
    cli, graph_bundle, graph_checkpoint, decoder_bundle, copy, tmp_path
):
    def status(other):
        return cli(
            "verify", graph_bundle, "--against", other, "--backend", "native-cpu", "--save-inputs", tmp_path
        ).status

    retrained = random_classifier([record.item for record in labelled_records()], seed=1, width=4)
    write_checkpoint(retrained, tmp_path / "retrained", force=False)
    edit_manifest(renamed := copy(graph_bundle), lambda manifest: manifest["codec"]["classes"].reverse())
    others = graph_checkpoint, graph_bundle, tmp_path / "retrained", renamed, decoder_bundle
    assert list(map(status, others)) == [0, 0, 1, 1, 2]


def test_no_input_is_left_anywhere_unasked(cli, broken, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    assert cli("verify", broken).status == 1
    assert not list(temporary.iterdir())


def test_evaluate_exits_1_past_a_threshold(cli, graph_bundle, graph_file):
    def run(*flags):
        return cli("evaluate", graph_bundle, "--data", graph_file, "--json", *flags)

    accuracy = run().json["scores"][0]["metrics"]["accuracy"]
    assert run("--min", f"accuracy={accuracy}", "--max", "Error Rate=1.", "--min", "accuracy=.0").status == 0
    missed = run("--min", f"accuracy={accuracy + 0.01}", "--max", "error_rate=1")
    assert (missed.status, [each["met"] for each in missed.json["thresholds"]]) == (1, [False, True])
    assert run("--max", f"accuracy={accuracy - 0.01}").status == 1
    assert [run("--min", typed).status for typed in ("acuracy=0.5", "accuracy=85%", "accuracy=nan")] == [2, 2, 2]


@pytest.mark.slow
def test_the_example_project_gets_a_test_for_each_backend_and_they_can_fail(decoder_bundle, broken, tmp_path):
    project = shutil.copytree(ROOT / "examples/gate", tmp_path / "project")

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "--junitxml", tmp_path / "junit.xml", *arguments]
        done = subprocess.run(command, cwd=project, capture_output=True, env=os.environ | {"TMPDIR": str(tmp_path)})
        cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
        return done.returncode, {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}

    assert run()[0] == 1  # Its bundle is not exported yet.
    workflow = (project / ".github/workflows/parity.yml").read_text()
    commands = re.findall(r"run: graphkiln ((?:export|compare) .*)", workflow)
    shutil.copytree(decoder_bundle / "checkpoint", project / "checkpoint")
    shutil.copytree(project, project / "released", ignore=shutil.ignore_patterns("*.py", "*.toml"))
    with contextlib.chdir(project):
        assert [main(command.split()) for command in commands] == [0, 0, 0]
    assert "| frame_error_rate | passed |" in (project / "reports/compare.md").read_text()
    status, outcomes = run()
    assert (status, outcomes["onnxruntime-cpu-fp32"], outcomes["inductor-cpu-fp32"]) == (0, "passed", "skipped")
    assert outcomes["test_a_clean_word_is_left_alone"] == "passed"
    (project / "tests").mkdir()
    assert run("tests", "--graphkiln-require", "inductor-cpu")[1]["inductor-cpu-fp32"] == "failure"
    assert run("--graphkiln-bundle", broken)[1]["onnxruntime-cpu-fp32"] == "failure"
    assert not list(tmp_path.glob("failed-inputs*"))
