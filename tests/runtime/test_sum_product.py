"""The decoder that contains sum-product: against independent references, and in each of its forms."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
import torch

from graphkiln.export.capture.raising import raise_program
from graphkiln.export.onnx.decoder import decoder_graph
from graphkiln.export.static import StaticNetwork, capture
from graphkiln.runtime import Word
from graphkiln.runtime.backends.native.cpu.decoder import Decoder
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.runtime.tasks.tensors import pad
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.decoding.baselines import sum_product
from graphkiln.train.tasks.decoding.channel import transmit
from graphkiln.train.tasks.decoding.codes import seeded_code, varied_code
from graphkiln.train.tasks.decoding.objective import MixedData
from graphkiln.train.tasks.decoding.receivers import in_levels, varied
from graphkiln.train.tasks.decoding.sum_product_task import SumProductTask
from support import awkward_decoder, randomised


def untrained(code, rounds):
    task = SumProductTask(DecoderConfig(rounds), MixedData(), code)
    return Checkpoint(task, task.network())


def rounds_of(checkpoint):
    return Rounds.of(raise_program(checkpoint.task, checkpoint.network), checkpoint.task.codec)


def assert_as_the_original(outputs, checkpoint, words):
    np.testing.assert_allclose(outputs, list(map(Original(checkpoint), words)), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("seed", range(4))
def test_before_training_it_is_sum_product_and_stops_where_that_does(seed):
    code = varied_code(rng := np.random.default_rng(seed))
    llr = transmit(code, 8, np.linspace(0, 5, 8)[:, None], 0, rng)[1].astype(np.float32).astype(float)
    found = list(map(Original(untrained(code, 3)), map(Word, llr)))
    np.testing.assert_allclose(found, sum_product(code, llr, 3), atol=1e-5)


def test_on_a_tree_it_gives_the_exact_posteriors():
    code, llr = Code(6, ((0, 1, 2), (2, 3, 4, 5))), np.array([0.5, -0.5, -0.625, 0.375, -0.25, -0.75])
    words = np.array([word for word in itertools.product((0, 1), repeat=6) if not code.syndrome(np.array(word)).any()])
    weights = np.exp(words @ llr)
    exact = np.log(weights @ words / (weights @ (1 - words)))
    np.testing.assert_allclose(Original(untrained(code, 5))(Word(llr)), exact, atol=1e-9)


def test_its_answer_does_not_depend_on_the_codeword():
    checkpoint = untrained(code := seeded_code(), 6)
    original = Original(Checkpoint(checkpoint.task, randomised(checkpoint.network)))
    [sent], [llr] = transmit(code, 1, 1, 3, np.random.default_rng(0))
    signs = 1 - 2.0 * sent
    np.testing.assert_allclose(original(Word(llr)), signs * original(Word(signs * llr)), atol=1e-9)


def test_one_heavy_check_and_one_heavy_bit_do_not_swell_the_tables():
    code = Code(4000, (tuple(range(4000)), *((0, k, k + 1) for k in range(1, 3999))))
    edges = sum(map(len, code.checks))
    assert edges <= code.tanner.slots < 2 * edges
    assert edges <= sum(table.size for table in code.tanner.bits) < 2 * edges


def test_a_staircases_message_bits_are_found_without_elimination():
    rng = np.random.default_rng(0)
    code = Code(30, tuple((*sorted(rng.permutation(19)[:3].tolist()), 19 + k, 20 + k) for k in range(10)))
    assert code.message_bits.tolist() == list(range(20))
    assert "_reduced" not in vars(code)
    assert not code.syndrome(code.encode(rng.integers(0, 2, (5, 20)))).any()


def test_the_true_llrs_of_every_channel_in_training_are_calibrated():
    for seed in range(12):
        _, true = varied(np.full((200, 1), 1.2), 500, np.random.default_rng(seed))
        assert np.mean(1 / (1 + np.exp(np.abs(true)))) == pytest.approx(np.mean(true > 0), rel=0.04)


@pytest.mark.parametrize("levels", [1, 2, 4])
def test_each_of_a_few_levels_is_the_true_llr_of_its_range(levels):
    llr = (rng := np.random.default_rng(0)).normal(-2, 2, (1, 200_000))
    [read] = in_levels(llr, llr, levels, rng)
    assert len(sizes := np.unique(np.abs(read))) == levels
    assert [np.log(np.sum(read == -size) / np.sum(read == size)) for size in sizes] == pytest.approx(sizes, abs=0.1)


@pytest.mark.kernels
def test_the_cpu_kernels_answer_as_the_original(kernels):
    checkpoint, words = awkward_decoder()
    decoder = Decoder(kernels, rounds_of(checkpoint), 1)
    assert_as_the_original(decoder.run_encoded(list(map(checkpoint.task.codec.encode, words))), checkpoint, words)


@pytest.mark.kernels
def test_batches_and_threads_change_no_bit_and_a_word_stops_when_its_checks_hold(kernels):
    step = rounds_of(untrained(code := seeded_code(), 50))
    words = list(map(Word, transmit(code, 70, np.linspace(0, 12, 70)[:, None], 0, np.random.default_rng(0))[1]))
    alone, together = Decoder(kernels, step, 1), Decoder(kernels, step, 3)
    np.testing.assert_array_equal(together.answer(words), [alone.answer([word])[0] for word in words])
    assert step.operations(70, 50 * 288) < together.operations == alone.operations < step.operations(70, 70 * 12 * 288)
    assert [alone.answer(items) for items in ([], [Word(np.ones(95))], [np.ones(96)])] == [None] * 3


def test_the_onnx_graph_answers_as_the_original():
    checkpoint, words = awkward_decoder()
    codec = checkpoint.task.codec
    model = decoder_graph(rounds_of(checkpoint), Bucket("word", len(words), {}, 0))
    feeds = pad(codec.forms["word"], list(map(codec.encode, words)), {}, len(words))
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    assert_as_the_original(session.run(None, feeds)[0], checkpoint, words)


@pytest.mark.slow
def test_a_trace_has_every_round_although_its_example_needs_none():
    checkpoint, words = awkward_decoder(rounds=2)
    layout = checkpoint.task.codec.forms["word"]
    traced = capture(StaticNetwork(checkpoint, "word"), layout).module()
    feeds = pad(layout, list(map(checkpoint.task.codec.encode, words)), {}, len(words))
    assert_as_the_original(traced(*map(torch.from_numpy, feeds.values()))[0], checkpoint, words)
