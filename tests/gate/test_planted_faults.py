"""Each fault is planted in a sound bundle, whose hashes are then made valid: the cases alone must catch it."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

from graphkiln.export import export
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.graphs import colours
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.train import PPGN, PPGNConfig, Target, save_checkpoint
from support import edit_manifest, edit_onnx, randomised, ring, weight_of, without_origins


@pytest.fixture(scope="module")
def regression_bundle(shared):
    """In fp16 and fp32, with targets in unlike units."""
    graphs = [ring(n, [k] * n) for n in range(3, 9) for k in range(3)]
    encoding = GraphEncoding.fit(graphs)
    network = randomised(PPGN(PPGNConfig(width=16, blocks=2, sum_scale=0.2), encoding.channels, 2))
    save_checkpoint(network, shared / "two", encoding=encoding, targets=[Target("a", 5, 2), Target("b", -1, 30)])
    export(shared / "two", graphs, out=shared / "two.kiln", precision=["fp32", "fp16"], buckets=1, batch=1)
    return shared / "two.kiln"


@pytest.fixture
def caught(cli, tmp_path):
    def verify(folder):
        without_origins(folder)
        edit_manifest(folder / "checkpoint")
        edit_manifest(folder)
        result = cli("verify", folder, "--json", "--threads", 1, "--save-inputs", tmp_path)
        assert (result.status, result.json["status"]) == (1, "failed")
        return [
            failure | {"on": each["backend"]} for each in result.json["results"] for failure in each.get("failures", ())
        ]

    return verify


def replace_input(graph, name, values):
    """Whatever read this input now reads `values`, broadcast to its shape."""
    [shape] = [[d.dim_value for d in each.type.tensor_type.shape.dim] for each in graph.input if each.name == name]
    graph.initializer.append(numpy_helper.from_array(np.broadcast_to(values, shape).copy(), "planted"))
    for node in graph.node:
        node.input[:] = ["planted" if each == name else each for each in node.input]


def change_weight(graph, shape, change, which=0):
    tensor = weight_of(graph, shape, which)
    tensor.raw_data = change(numpy_helper.to_array(tensor).reshape(shape)).tobytes()


def test_the_sound_bundles_pass(cli, graph_bundle, regression_bundle, copy):
    folder = copy(graph_bundle)
    edit_onnx(folder, "*", lambda graph: None)
    edit_manifest(folder)
    assert [cli("verify", each).status for each in (folder, regression_bundle)] == [0, 0]


def test_a_dropped_mask(graph_bundle, copy, caught):
    edit_onnx(folder := copy(graph_bundle), "*dense*", lambda graph: replace_input(graph, "node_mask", np.float32(1)))
    assert caught(folder)[0]["block"] == "block0"


def test_a_transposed_weight_is_traced_to_its_block_and_its_input_is_saved(graph_bundle, copy, caught, cli):
    edit_onnx(folder := copy(graph_bundle), "*", lambda graph: change_weight(graph, [96, 96], np.transpose))
    first = caught(folder)[0]
    assert (first["block"], first["output"] in ([0], [1])) == ("block1", True)
    assert first["bucket"] in {bucket.name for bucket in open_bundle(folder).manifest.buckets}
    answer = json.loads(cli("predict", graph_bundle, first["input"], "--json").out)
    expected = next(case.expected for case in open_bundle(folder).cases() if case.name == first["case"])
    np.testing.assert_allclose(list(answer["logit"].values()), expected, rtol=1e-4)


@pytest.mark.parametrize("which", [1, -1])
def test_one_wrong_bucket_among_many(graph_bundle, copy, caught, which):
    name = open_bundle(graph_bundle).manifest.buckets[which].name
    edit_onnx(
        folder := copy(graph_bundle), f"*{name}", lambda graph: change_weight(graph, [48, 48], lambda w: 1.01 * w)
    )
    assert {(failure["bucket"], failure["block"]) for failure in caught(folder)} == {(name, "block0")}


def test_a_stale_output(decoder_bundle, copy, caught, monkeypatch):
    honest = OnnxRuntimeCpu.open

    def one_call_late(self, bucket):
        run, outputs = honest(self, bucket), []
        return lambda feeds: outputs.append(run(feeds)) or outputs[max(0, len(outputs) - 2)]

    monkeypatch.setattr(OnnxRuntimeCpu, "open", one_call_late)
    assert {failure["on"] for failure in caught(copy(decoder_bundle))} == {"onnxruntime-cpu"}


def test_an_input_frozen_into_the_graph(decoder_bundle, copy, caught):
    edit_onnx(folder := copy(decoder_bundle), "*", lambda graph: replace_input(graph, "syndrome", np.float32(0)))
    assert caught(folder)[0]["block"] == "block0"


def test_batch_mates_mixed_up(decoder_bundle, copy, caught):
    def swap(graph):
        next(node for node in graph.node if "output" in node.output).output[0] = "sound"
        graph.initializer.append(numpy_helper.from_array(np.array([0, 1, 3, 2]), "order"))
        graph.node.append(helper.make_node("Gather", ["sound", "order"], ["output"]))

    edit_onnx(folder := copy(decoder_bundle), "*b4*", swap)
    assert {(failure["bucket"], failure["block"]) for failure in caught(folder)} == {("word-b4", None)}


def test_swapped_classes(graph_bundle, copy, caught):
    edit_manifest(folder := copy(graph_bundle), lambda manifest: manifest["codec"]["classes"].reverse())
    assert "answered as" in caught(folder)[0]["message"]


def test_a_reordered_label_vocabulary(graph_bundle, copy, caught):
    edit_manifest(folder := copy(graph_bundle), lambda manifest: manifest["codec"]["encoding"]["node_labels"].reverse())
    assert {failure["on"] for failure in caught(folder)} == {"onnxruntime-cpu", "native-cpu"}


@pytest.mark.parametrize("change", [{"mean": -1.5}, {"deviation": 30.1}, {"name": "c"}])
def test_wrong_target_scaling_or_naming(regression_bundle, copy, caught, change):
    edit_manifest(folder := copy(regression_bundle), lambda manifest: manifest["codec"]["targets"][1].update(change))
    assert caught(folder)[0]["output"] == (None if "name" in change else [1])


def test_an_fp16_overflow(regression_bundle, copy, caught):
    """Times 2^20 and back again changes nothing in fp32, in which ONNX Runtime would compute it."""

    def overflow(graph):
        k, node = next((k, node) for k, node in enumerate(graph.node) if "block1" in node.output)
        names = ["sound", "a", "b", "c", "d", "block1"]
        node.output[0], factors = "sound", [2.0**10, 2.0**10, 1.0, 2.0**-10, 2.0**-10]
        kind = next(value.type.tensor_type.elem_type for value in graph.value_info if value.name == "block1")
        assert kind == onnx.TensorProto.FLOAT16
        for step, factor in enumerate(factors):
            graph.initializer.append(numpy_helper.from_array(np.array(factor, np.float16), f"factor{step}"))
            graph.node.insert(k + 1 + step, helper.make_node("Mul", [names[step], f"factor{step}"], [names[step + 1]]))
            graph.value_info.append(helper.make_tensor_value_info(names[step], kind, None))

    edit_onnx(folder := copy(regression_bundle), "fp16*", overflow)
    assert ("emulation", "block1") in {(failure["on"], failure["block"]) for failure in caught(folder)}


def test_a_nan_hidden_by_a_max(graph_bundle, copy, caught):
    """The last block shows a NaN, while all that follows reads the sound values, as after a max that dropped it."""

    def hide(graph):
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = ["sound" if name == "block1" else name for name in names]
        graph.initializer.append(numpy_helper.from_array(np.array(np.nan, np.float32), "nan"))
        graph.node.append(helper.make_node("Add", ["sound", "nan"], ["block1"]))

    edit_onnx(folder := copy(graph_bundle), "*", hide)
    assert {failure["message"] for failure in caught(folder)} == {"block1 holds NaN or infinity"}


def test_a_wrong_colouring(graph_bundle, copy, caught, monkeypatch):
    honest = colours._keys
    monkeypatch.setattr(colours, "_keys", lambda bits: (honest(bits)[0], 0 * honest(bits)[1] + 1, honest(bits)[2]))
    assert all(failure["bucket"].startswith("colour") for failure in caught(copy(graph_bundle)))


def test_another_checkpoint_than_the_onnx_files_came_from(graph_bundle, copy, caught):
    file = copy(graph_bundle) / "checkpoint/weights.safetensors"
    weights = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(weights | {"blocks.1.m1.0.bias": 0 * weights["blocks.1.m1.0.bias"]}, file)
    assert {failure["on"] for failure in caught(file.parents[1])} == {"native-cpu"}


def test_another_code_than_the_onnx_files_and_the_program_hold(decoder_bundle, copy, caught):
    edit_manifest(folder := copy(decoder_bundle), lambda manifest: manifest["codec"]["code"]["checks"].reverse())
    assert {failure["on"] for failure in caught(folder)} == {"onnxruntime-cpu", "native-cpu"}
