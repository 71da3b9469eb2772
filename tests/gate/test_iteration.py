"""The parity of an iteration, on the shipped decoder: which rule holds which word, and the faults that they catch."""

import dataclasses
import re
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

from graphkiln.export.cases.choice import make_cases
from graphkiln.export.cases.steadiness import steady
from graphkiln.runtime import verify
from graphkiln.runtime.backends.native.cpu.decoder import Decoder
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.items.word import OneRound
from graphkiln.runtime.parity.comparison import compare
from graphkiln.runtime.parity.criteria import judge, wrong_cases
from graphkiln.runtime.progress import silent
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.bundle import PROGRAM, open_bundle
from graphkiln.train.checkpoint import read_checkpoint
from support import edit_manifest, edit_onnx, weight_of

pytestmark = pytest.mark.slow


def failures(folder, backend):
    edit_manifest(folder / "checkpoint")
    edit_manifest(folder)
    result = verify(folder, backend, threads=1)
    assert result.status == "failed"
    return result.failures


def change(tensor, function):
    tensor.CopyFrom(numpy_helper.from_array(function(numpy_helper.to_array(tensor)), tensor.name))


def test_most_words_keep_the_tolerance_and_the_report_names_the_rule(cli, shipped_decoder):
    cases = open_bundle(shipped_decoder).cases()
    held = Counter(case.held for case in cases if not case.edge)
    assert held["outputs"] > 64 and held["decisions"] and held["errors"]
    singles = [case for case in cases if isinstance(case.item, OneRound)]
    assert ({case.held for case in singles}, max(case.item.number for case in singles)) == ({"outputs"}, 50)
    for flags in ([], ["--against", shipped_decoder / "checkpoint"]):
        [result] = cli("verify", shipped_decoder, "--backend", "native-cpu", "--json", *flags).json["results"]
        assert (result["status"], result["max_error"] < 1e-4) == ("passed", True)
        assert re.match(f"iteration: .* {held['outputs']} items .* {held['decisions']} more", result["criterion"])


def test_each_rule_fails_by_itself(shipped_decoder):
    bundle = open_bundle(shipped_decoder)
    real, spread = [case for case in bundle.cases() if not case.edge], np.array(bundle.manifest.spread)

    def judged(held, fault):
        found = [compare(bundle.codec, spread, c, fault(c.expected) if c.held == held else c.expected) for c in real]
        return bool([*wrong_cases("fp32", found, one_bucket=True)]), bool(
            judge(bundle.codec, "fp32", found, [], 0.02).complaints
        )

    def flipped(x):
        return np.where(np.abs(x) == np.abs(x).max(), -x, x)

    assert [judged(held, lambda x: 1.01 * x)[0] for held in ("outputs", "decisions", "errors")] == [True, False, False]
    assert [judged(held, flipped)[0] for held in ("decisions", "errors")] == [True, False]
    assert [judged("errors", fault) for fault in (np.negative, lambda x: np.nan * x)] == [(False, True), (True, True)]
    unlabelled = [compare(bundle.codec, spread, dataclasses.replace(c, target=None), c.expected) for c in real]
    assert "no labels" in judge(bundle.codec, "fp32", unlabelled, [], 0.02).criterion


def test_a_transposed_weight_is_traced_to_the_priors(shipped_decoder, copy):
    edit_onnx(folder := copy(shipped_decoder), "*", lambda graph: change(weight_of(graph, [32, 32]), np.transpose))
    assert "block0" in {failure.block for failure in failures(folder, "onnxruntime-cpu")}


def test_a_correction_that_is_off_by_a_hundredth_in_one_bucket(shipped_decoder, copy):
    edit_onnx(
        folder := copy(shipped_decoder), "*b1*", lambda graph: change(weight_of(graph, [2, 8]), lambda w: 1.01 * w)
    )
    assert {failure.bucket for failure in failures(folder, "onnxruntime-cpu")} == {"word-b1"}


def test_a_last_round_that_does_nothing_is_caught_by_that_round_alone(shipped_decoder, copy):
    def skip(graph):
        last = [node for node in graph.node if node.op_type == "Where"][-1]
        last.input[1] = last.input[2]

    edit_onnx(folder := copy(shipped_decoder), "*", skip)
    assert any(
        failure.case.startswith("round 50 of") for failure in failures(folder, "onnxruntime-cpu") if failure.case
    )


def test_words_that_do_not_stop(shipped_decoder, copy):
    def never(graph):
        graph.initializer.append(numpy_helper.from_array(np.float32(9), "nine"))
        for node in [node for node in graph.node if node.op_type == "Less"][1:]:
            node.input[1] = "nine"

    edit_onnx(folder := copy(shipped_decoder), "*", never)
    assert failures(folder, "onnxruntime-cpu")


def test_an_input_frozen_into_the_graph(shipped_decoder, copy):
    def freeze(graph):
        graph.initializer.append(numpy_helper.from_array(np.full((1, 96), -3, np.float32), "planted"))
        next(node for node in graph.node if "llr" in node.input).input[0] = "planted"

    edit_onnx(folder := copy(shipped_decoder), "*b1*", freeze)
    assert failures(folder, "onnxruntime-cpu")[0].block == "block0"


def test_batch_mates_mixed_up(shipped_decoder, copy):
    def swap(graph):
        next(node for node in graph.node if "output" in node.output).output[0] = "sound"
        graph.initializer.append(numpy_helper.from_array(np.array([0, 1, 3, 2]), "order"))
        graph.node.append(helper.make_node("Gather", ["sound", "order"], ["output"]))

    edit_onnx(folder := copy(shipped_decoder), "*b4*", swap)
    assert {failure.bucket for failure in failures(folder, "onnxruntime-cpu") if failure.case} == {"word-b4"}


def test_a_stale_output(shipped_decoder, copy, monkeypatch):
    honest = OnnxRuntimeCpu.open

    def one_call_late(self, bucket):
        run, outputs = honest(self, bucket), []
        return lambda feeds: outputs.append(run(feeds)) or outputs[max(0, len(outputs) - 2)]

    monkeypatch.setattr(OnnxRuntimeCpu, "open", one_call_late)
    assert failures(copy(shipped_decoder), "onnxruntime-cpu")


def test_another_code_than_the_original_had(shipped_decoder, copy):
    def rewire(manifest):
        checks = manifest["codec"]["code"]["checks"]
        checks[0][-1], checks[1][-1] = checks[1][-1], checks[0][-1]

    edit_manifest(folder := copy(shipped_decoder), rewire)
    assert failures(folder, "native-cpu")


def test_other_weights_or_fewer_rounds_in_the_bundle(shipped_decoder, copy):
    file = (folder := copy(shipped_decoder)) / "checkpoint/weights.safetensors"
    sound, weights = file.read_bytes(), safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(weights | {"correction.1.bias": weights["correction.1.bias"] + np.float32(0.01)}, file)
    assert failures(folder, "native-cpu")
    file.write_bytes(sound)
    (folder / PROGRAM).write_text((folder / PROGRAM).read_text().replace('"rounds": 50', '"rounds": 45'))
    assert failures(folder, "native-cpu")


def test_a_fault_in_the_path_that_serves_plain_words(shipped_decoder, copy, monkeypatch):
    honest = Decoder.answer
    monkeypatch.setattr(Decoder, "answer", lambda *given: None if (x := honest(*given)) is None else np.roll(x, 1, 0))
    assert failures(copy(shipped_decoder), "native-cpu")


def test_words_without_edge_cases_get_their_rules_too(shipped_decoder):
    """As in `bench`, which would otherwise hold a word that never settles to the tolerance."""
    stored = [case for case in open_bundle(shipped_decoder).cases() if not case.edge]
    checkpoint = read_checkpoint(shipped_decoder)
    made = make_cases(checkpoint, [Record(case.item, id=case.name) for case in stored], [], silent)
    made = steady(checkpoint, made, np.array(open_bundle(shipped_decoder).manifest.spread), extend=False)
    assert {case.held for case in made} == {"outputs", "decisions", "errors"}
