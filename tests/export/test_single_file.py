"""`graphkiln onnx`: one file that answers as the bundle does, with none of our code."""

import contextlib
import dataclasses
import hashlib
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy

import own_modules as own
from graphkiln.export import export
from graphkiln.export.onnx import plain_inputs
from graphkiln.export.single_file import write_single_file
from graphkiln.runtime import Graph, Word, load, verify
from graphkiln.runtime.backends.tensorrt.library import shared_logger
from graphkiln.train import PPGN, GraphEncoding, PPGNConfig, Target
from support import LONG, RELEASE, ROOT, edit_manifest, long_only, random_graph, randomised

pytestmark = pytest.mark.slow

# Anything else, ours included, cannot be imported.
ALONE = """
import sys
class Only:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "onnxruntime"} and name[0] != "_":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Only())
"""


def exported(graphs, out, network=None, encoding=None, **more):
    encoding = encoding or GraphEncoding.fit(graphs)
    network = network or PPGN(PPGNConfig(width=6, blocks=2, sum_scale=0.3, pooling="sum"), encoding.channels, 2)
    names = {} if "targets" in more else {"classes": ["a", "b"]}
    export(randomised(network), graphs, out=out, encoding=encoding, buckets=1, batch=1, **names, **more)
    return out


def run(file, feeds):
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, feeds)


def require_tensorrt_builds(file):
    trt = pytest.importorskip("tensorrt_rtx")
    builder = trt.Builder(shared_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, shared_logger(trt))
    assert parser.parse(file.read_bytes()), parser.get_error(0)
    assert builder.build_serialized_network(network, builder.create_builder_config()), shared_logger(trt).cause()


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n, density=0.4) for n in range(3, 11)]
    graphs = [dataclasses.replace(g, edge_labels=rng.integers(0, 2, len(g.edges))) for g in graphs]
    return exported(graphs, tmp_path_factory.mktemp("single") / "b")


def test_the_manuals_example_runs_on_onnxruntime_alone_and_tensorrt_builds_its_files(
    cli, labelled, decoder_bundle, tmp_path
):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.DOTALL)
    program = f"""{ALONE}{example}
decoder = onnxruntime.InferenceSession("decoder.onnx", providers=["CPUExecutionProvider"])
llr = np.float32([[1, -4, -4, -4, -4, -4, -4]])
print(json.dumps([logits.tolist(), llr[0].tolist(), decoder.run(["output"], dict(llr=llr))[0].tolist()]))"""
    with contextlib.chdir(tmp_path):
        assert cli("onnx", labelled, "--out", "mutag.onnx", "--nodes", 12).status == 0
        assert cli("onnx", decoder_bundle, "--out", "decoder.onnx").status == 0
        ran = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    logits, llr, posterior = json.loads(ran.stdout.splitlines()[-1])
    path = Graph(3, [(0, 1), (1, 2)], [0, 2, 1], edge_labels=[0, 1])
    for bundle, item, found in ((labelled, path, logits), (decoder_bundle, Word(llr), posterior)):
        with load(bundle) as model:
            np.testing.assert_allclose(found, model.predict([item]), rtol=1e-4, atol=1e-5)
    assert {file.name for file in tmp_path.iterdir()} == {"mutag.onnx", "decoder.onnx"}
    for file in tmp_path.iterdir():
        require_tensorrt_builds(file)


def test_an_invalid_graph_gets_nan_and_spoils_no_other(cli, labelled, tmp_path):
    assert cli("onnx", labelled, "--out", tmp_path / "m.onnx", "--nodes", 2, "--batch", 7).status == 0
    mask, labels = np.ones((7, 2), np.float32), np.zeros((7, 2), np.int32)
    adjacency, kinds = np.tile(1 - np.eye(2, dtype=np.float32), (7, 1, 1)), np.zeros((7, 2, 2), np.int32)
    labels[1, 0], kinds[2], kinds[3, 0, 1], adjacency[4, 0, 1], mask[6, 0] = 3, -1, 1, 0, 0
    adjacency[5] *= 0.5
    feeds = {"node_mask": mask, "adjacency": adjacency, "node_labels": labels, "edge_labels": kinds}
    [output] = run(tmp_path / "m.onnx", feeds)
    assert np.isnan(output).tolist() == [[False] * 2] + [[True] * 2] * 6


@pytest.mark.parametrize(("style", "precision"), [pytest.param("paper", "fp16", marks=long_only), ("authors", "fp32")])
def test_every_part_of_the_encoding_and_the_scaling_is_inside(cli, style, precision, tmp_path):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n, loops=True, features=True) for n in range(2, 9)]
    graphs = [dataclasses.replace(g, positions=rng.normal(size=(g.num_nodes, 3))) for g in graphs]
    encoding = dataclasses.replace(GraphEncoding.fit(graphs, style), degrees=3)
    targets = [Target("gap", 5, 2, "eV"), Target("energy", -1, 0.1, "eV", (-1e3, -2e3, -3e3))]
    bundle = exported(graphs, tmp_path / "b", encoding=encoding, targets=targets, precision=precision)
    result = cli("onnx", bundle, "--out", tmp_path / "m.onnx", "--batch", 3, "--json")
    assert (result.json["parity"]["status"], len(result.json["inputs"])) == ("passed", 7)
    assert ("float32 rounds them" in result.err) == (precision == "fp32")
    about = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert (about["targets"][1], about["edge_labels"]) == ({"name": "energy", "unit": "eV"}, [1, 2])
    assert (
        about["source_sha256"]
        == json.loads((bundle / "checkpoint/manifest.json").read_text())["files"]["weights.safetensors"]
    )


def test_the_shipped_decoder_answers_as_predict_and_gives_nan_for_a_nan(cli, shipped_decoder, tmp_path):
    assert cli("onnx", shipped_decoder, "--out", tmp_path / "m.onnx", "--batch", 4).status == 0
    llr = np.random.default_rng(0).normal(-4, 2, (4, 96)).astype(np.float32)
    llr[1, 5], llr[3, 5] = -np.inf, np.nan
    [output] = run(tmp_path / "m.onnx", {"llr": llr})
    with load(shipped_decoder) as model:
        np.testing.assert_allclose(output[:3], model.predict([*map(Word, llr[:3])]), atol=1e-3)
    assert np.isnan(output[3]).all()
    if LONG:
        require_tensorrt_builds(tmp_path / "m.onnx")


def test_a_users_module_takes_any_size_within_its_bundles(cli, tmp_path):
    graphs = [random_graph(np.random.default_rng(n), n) for n in range(3, 9)]
    bundle = exported(graphs, tmp_path / "b", own.PerNode(GraphEncoding.fit(graphs), leaks=False))
    assert cli("onnx", bundle, "--out", tmp_path / "m.onnx", "--nodes", 6, "--batch", 2, "--json").json["output"] == [
        2,
        6,
        2,
    ]
    assert "from 1 to 10" in cli("onnx", bundle, "--out", tmp_path / "n.onnx", "--nodes", 11).err


@pytest.mark.parametrize("task", ["factor-graph", pytest.param("map", marks=long_only), "motion"])
def test_the_other_tasks(cli, task, tmp_path):
    result = cli("onnx", RELEASE / task / "model.kiln", "--out", tmp_path / "m.onnx", "--json")
    assert result.json["parity"]["status"] == "passed"
    feeds = {name: np.zeros(each["shape"], each["type"]) for name, each in result.json["inputs"].items()}
    for name in (name for name, x in feeds.items() if x.dtype == np.float32):
        (spoilt := feeds[name].copy()).flat[0] = np.inf
        assert np.isnan(run(tmp_path / "m.onnx", feeds | {name: spoilt})[0]).all()
    if task == "map":
        require_tensorrt_builds(tmp_path / "m.onnx")


def test_llrs_far_off_their_scale_and_bits_are_read_as_predict_reads_them(cli, decoder_bundle, tmp_path):
    assert cli("onnx", decoder_bundle, "--out", tmp_path / "m.onnx", "--batch", 4).status == 0
    llr = np.random.default_rng(0).normal(-3, 2, 7)
    words = np.array([llr, 1000 * llr, np.append(3e4 * llr[1:], -np.inf), np.arange(7) % 2], np.float32)
    [output] = run(tmp_path / "m.onnx", {"llr": words})
    np.testing.assert_allclose(output[:3], load(decoder_bundle).predict([*map(Word, words[:3])]), atol=1e-4)
    assert np.isnan(output[3]).all()


def test_a_file_past_the_limit_of_onnx_is_refused_before_the_work(cli, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr("graphkiln.runtime.limits.ONNX_BYTES", (1 << 24) + 100)
    monkeypatch.setattr("graphkiln.export.single_file._cases", lambda *_: pytest.fail("it began"))
    result = cli("onnx", labelled, "--out", tmp_path / "m.onnx")
    assert (result.status, "one ONNX file holds under" in result.err) == (2, True)


def test_a_file_that_would_be_wrong_is_not_written(cli, labelled, tmp_path, monkeypatch):
    honest = plain_inputs._one_hot
    monkeypatch.setattr(plain_inputs, "_one_hot", lambda *arguments: honest(*arguments).flip(-1))
    result = cli("onnx", labelled, "--out", tmp_path / "m.onnx")
    assert (result.status, "no file was written" in result.err, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("max-product", [], "no plain inputs"),
        ("ldpc", ["--nodes", 4], "one size"),
        ("ldpc", ["--precision", "fp16"], "holds fp32"),
    ],
)
def test_what_cannot_be_written_is_refused(cli, task, flags, message, tmp_path):
    result = cli("onnx", RELEASE / task / "model.kiln", "--out", tmp_path / "m.onnx", *flags)
    assert (result.status, message in result.err) == (2, True)


@pytest.fixture(scope="module")
def shipped(labelled):
    write_single_file(labelled, file := labelled.with_name("shipped.onnx"), 8, 2, None, force=False)
    return file


def test_the_shipped_file_is_verified_against_its_bundle_without_pytorch(labelled, shipped, tmp_path):
    program = "import sys; sys.modules.update(torch=None, onnx_ir=None); import graphkiln.tools.__main__"
    words = "verify", shipped, "--against", labelled, "--require", "onnxruntime-cpu", "--json"
    result = json.loads(subprocess.check_output([sys.executable, "-c", program, *words]))
    [only] = result["results"]
    assert (result["bundle"], only["status"], only["weights"]["hashed"]) == (str(shipped), "passed", [])
    assert result["audit"]["file_sha256"] == hashlib.sha256(shipped.read_bytes()).hexdigest()


def test_swapped_classes_in_the_files_metadata_fail_and_do_not_bar_the_bundle(labelled, shipped, tmp_path):
    model = onnx.load(shipped)
    next(entry for entry in model.metadata_props if entry.key == "classes").value = '["b", "a"]'
    onnx.save(model, tmp_path / "m.onnx")
    [failure] = verify(tmp_path / "m.onnx", against=labelled).failures
    assert 'its metadata has the classes ["b", "a"]' in failure.message
    load(labelled, "onnxruntime-cpu").close()


def test_the_file_of_another_training_run_fails_with_the_weights_name(labelled, shipped, tmp_path):
    weights = safetensors.numpy.load_file(
        file := shutil.copytree(labelled, tmp_path / "b") / "checkpoint/weights.safetensors"
    )
    weights["blocks.1.m1.0.bias"][2] *= 1.0001
    safetensors.numpy.save_file(weights, file)
    edit_manifest(file.parent)
    edit_manifest(tmp_path / "b")
    assert {failure.weight for failure in verify(shipped, against=tmp_path / "b").failures} == {"blocks.1.m1.0.bias"}


def test_what_cannot_be_verified_says_why(cli, labelled, shipped, decoder_bundle, tmp_path):
    (junk := tmp_path / "junk.onnx").write_bytes(shipped.read_bytes()[:500])
    for words, message in [
        ([shipped], "with --against"),
        ([shipped, "--against", decoder_bundle], "not for the same task"),
        ([shipped, "--against", labelled, "--backend", "native-cpu"], "leave out --backend"),
        ([junk, "--against", labelled], "write it again"),
        ([min(labelled.glob("onnx/*.onnx")), "--against", labelled], "write it again"),
        ([tmp_path / "absent.onnx", "--against", labelled], "check the path"),
    ]:
        result = cli("verify", *words)
        assert (result.status, message in result.err) == (2, True), result.err
