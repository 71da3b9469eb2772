"""How many layers TensorRT makes of a file, and the rewrites that make them fewer."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from graphkiln.export.builders.tensorrt_builder import TensorRtBuilder
from graphkiln.export.onnx.fusion import merge_products, unroll_maxima
from graphkiln.export.onnx.graph import Graph, described
from graphkiln.export.onnx.weights import SharedWeights
from graphkiln.export.onnx.writers import writer
from graphkiln.runtime.progress import silent
from graphkiln.runtime.store.bundle import Bucket, onnx_name
from graphkiln.runtime.store.engines import EngineKey
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.tasks.decoding.task import ChannelData, DecodingTask
from support import random_classifier, randomised, ring


def layers(checkpoint, buckets, precision, folder):
    """The weights lie in their shared file, as in a bundle: TensorRT fuses less when it sees one weight used again."""
    pytest.importorskip("tensorrt_rtx")
    weights, write = SharedWeights(folder), writer(checkpoint, buckets[0].form, precision, {}).write
    files = {bucket.name: folder / onnx_name(bucket, precision) for bucket in buckets}
    for bucket in buckets:
        weights.save(write(bucket), files[bucket.name])
    bundle = SimpleNamespace(
        codec=checkpoint.task.codec,
        manifest=SimpleNamespace(buckets=buckets),
        onnx_file=lambda bucket, precision: files[bucket.name],
    )
    builder = TensorRtBuilder(bundle, EngineKey("tensorrt-rtx", "", "", precision, ""))
    return list(builder.build(folder, folder, silent).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "precision", "batch", "nodes"),
    [({}, "fp32", 1, 28), ({"head": "mlp", "pooling": "mean"}, "bf16", 16, 128)],  # The second has the most of all.
)
def test_a_normalised_ppgn_has_at_most_40_layers(config, precision, batch, nodes, tmp_path):
    checkpoint = random_classifier([ring(5)], width=400, relu_after_m4=True, normalise=True, **config)
    [count] = layers(checkpoint, [Bucket("dense", batch, {"rows0": 8, "nodes": nodes}, 0)], precision, tmp_path)
    assert 10 < count <= 40


@pytest.mark.slow
def test_a_round_of_the_fgnn_decoder_has_13_layers_or_14_in_a_batch(tmp_path):
    config = FGNNConfig(layers=1, repeats=3, aggregate="sum", node_mlp=True, reinject=True)
    task = DecodingTask(config, ChannelData())
    word = Bucket("word", 1, {}, 0)
    buckets = [word, dataclasses.replace(word, batch=16)]
    one, batched = layers(Checkpoint(task, randomised(task.network())), buckets, "fp32", tmp_path)
    assert 10 < one <= 7 + 13 * config.rounds
    assert 10 < batched <= 11 + 14 * config.rounds


def rewritten(rewrite, graph, y, x, shape):
    """The operators after the rewrite, which must leave the answer as it was."""
    graph.renamed(y, "y")
    model, answers = graph.model("test", [described("x", x.dtype, x.shape)], described("y", x.dtype, shape)), []
    for change in (lambda graph: None, rewrite):
        change(model.graph)
        session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), None, ["CPUExecutionProvider"])
        answers += session.run(None, {"x": x})
    np.testing.assert_allclose(*answers, rtol=1e-6)
    return [node.op_type for node in model.graph]


@pytest.mark.parametrize(("used_alone", "products"), [(True, 2), (False, 3)])
def test_products_of_one_input_are_merged_if_a_weight_is_also_used_alone(used_alone, products):
    rng, graph = np.random.default_rng(0), Graph()
    square, narrow, other = (graph.constant(rng.random((4, width))) for width in (4, 3, 4))
    h = graph.op("MatMul", "x", square if used_alone else other)
    y = graph.op("Concat", graph.op("MatMul", h, narrow), graph.op("MatMul", h, square), axis=2)
    assert rewritten(merge_products, graph, y, rng.random((2, 5, 4), np.float32), (2, 5, 7)).count("MatMul") == products


@pytest.mark.parametrize(
    ("shape", "axis", "keepdims", "unrolled"),
    [
        ((2, 7, 3), 1, 0, True),
        ((2, 5), 1, 0, True),
        ((2, 7, 3), 1, 1, False),
        ((2, 7, 6), 2, 0, False),
        ((2, 9, 3), 1, 0, False),
        ((16, 6, 48, 32), 1, 0, False),
    ],
)
def test_only_a_small_maximum_over_a_few_rows_is_unrolled(shape, axis, keepdims, unrolled):
    graph, x = Graph(), -np.random.default_rng(0).random(shape, np.float32)
    x[0, 1] = -np.inf
    y = graph.op("ReduceMax", "x", graph.constant([axis]), keepdims=keepdims)
    assert ("Max" in rewritten(unroll_maxima, graph, y, x, x.max(axis, keepdims=bool(keepdims)).shape)) == unrolled
