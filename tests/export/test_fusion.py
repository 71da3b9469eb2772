"""How many layers TensorRT makes of a file, and the rewrites that make them fewer."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from graphkiln.export import build, export
from graphkiln.export.capture.raising import raise_program
from graphkiln.export.engines.fusion import fusible
from graphkiln.export.engines.tensorrt_builder import TensorRtBuilder
from graphkiln.export.onnx.traced import to_onnx
from graphkiln.export.onnx.weights import SharedWeights
from graphkiln.export.onnx.writers import lean_writer, traced_writer
from graphkiln.runtime.progress import silent
from graphkiln.runtime.store.bundle import Bucket, onnx_name
from graphkiln.runtime.store.engines import EngineKey
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.tasks.decoding.task import ChannelData, DecodingTask
from support import ROOT, random_classifier, random_graph, randomised, ring


def layers(checkpoint, buckets, precision, folder):
    """The weights lie in their shared file, as in a bundle: TensorRT fuses less when it sees one weight used again."""
    pytest.importorskip("tensorrt_rtx")
    program, weights = raise_program(checkpoint.task, checkpoint.network), SharedWeights(folder)
    write = lean_writer(program, checkpoint.task.codec, buckets[0], precision).write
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


def decoder(repeats):
    config = FGNNConfig(layers=1, repeats=repeats, aggregate="sum", node_mlp=True, reinject=True)
    task = DecodingTask(config, ChannelData())
    return Checkpoint(task, randomised(task.network()))


@pytest.mark.slow
def test_a_round_of_the_fgnn_decoder_has_8_layers_or_13_in_a_batch(tmp_path):
    one, batched = layers(decoder(3), [Bucket("word", batch, {}, 0) for batch in (1, 16)], "fp32", tmp_path)
    assert 10 < one <= 6 + 8 * 3
    assert 10 < batched <= 9 + 13 * 3


def operators_after_rewriting(model, feeds, folder, tolerance=1e-5):
    """The rewrites must leave the answer as it was."""
    ir.save(model, file := folder / "model.onnx")
    rewritten = fusible(file)
    onnx.checker.check_model(rewritten, full_check=True)
    before, after = (
        onnxruntime.InferenceSession(each, None, ["CPUExecutionProvider"]).run(None, feeds)[0]
        for each in (file, rewritten)
    )
    np.testing.assert_allclose(after, before, atol=tolerance * np.abs(before).max())
    return [node.op_type for node in onnx.load_from_string(rewritten).graph.node]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_the_rewritten_decoder_answers_as_before(precision, tolerance, tmp_path):
    write, rng = traced_writer(decoder(3), "word", precision, {}).write, np.random.default_rng(0)
    for batch in (1, 16):
        model = write(Bucket("word", batch, {}, 0))
        feeds = {x.name: rng.normal(size=x.shape.numpy()).astype(np.float32) for x in model.graph.inputs}
        products = operators_after_rewriting(model, feeds, tmp_path, tolerance).count("MatMul")
        assert (products == 2) == (batch == 1)  # Those of the inputs, which are narrow.


class Branches(torch.nn.Module):
    """Products that share an input, straight after one another and after a LayerNorm that is also read by itself."""

    def __init__(self, widths, normalised):
        super().__init__()
        self.norm = torch.nn.LayerNorm(normalised)
        self.first = torch.nn.ModuleList(torch.nn.Linear(16, width, bias=False) for width in widths)
        self.second = torch.nn.ModuleList(torch.nn.Linear(widths[0], 3, bias=False) for _ in range(2))
        self.last = torch.nn.Linear(16 + sum(widths) + 6, 2, bias=False)

    def forward(self, x):
        first = [layer(normal := self.norm(x)) for layer in self.first]
        joined = torch.cat([normal, *first, *(layer(first[0]) for layer in self.second)], -1)
        return torch.cat([joined.amax(1), self.last(joined).amax(1)], -1)  # Only the second may be unrolled.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "widths", "normalised", "products", "repeats_the_norm", "unrolls"),
    [
        ((2, 7, 16), (16,), 16, 0, True, True),
        ((2, 9, 16), (17, 6), 16, 0, True, False),
        ((2, 5, 16), (4,), 16, 1, False, True),
        ((2, 5, 3, 16), (20, 2), (3, 16), 0, False, True),
        ((1, 2, 1, 1, 1, 1, 2, 16), (16,), 16, 3, False, False),
    ],
)
def test_the_rewrites_keep_the_answer_of_any_module(
    shape, widths, normalised, products, repeats_the_norm, unrolls, tmp_path
):
    x = torch.randn(shape, generator=torch.manual_seed(0))
    model = to_onnx(torch.export.export(randomised(Branches(widths, normalised)), (x,)), ["x"], ["y"])
    found = operators_after_rewriting(model, {"x": x.numpy()}, tmp_path)
    assert (found.count("MatMul"), "Expand" in found, found.count("Max")) == (products, repeats_the_norm, unrolls)


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["1/decoder.kiln", "772a917/ldpc/model.kiln", "772a917/motion/model.kiln"])
def test_the_narrow_networks_of_old_bundles_build(bundle, tmp_path):
    """In a process of its own, since nothing can interrupt a build that does not end."""
    pytest.importorskip("tensorrt_rtx")
    words = "build", ROOT / "tests/formats" / bundle, "--backend", "tensorrt-rtx", "--engine-dir", tmp_path
    subprocess.run([sys.executable, "-m", "graphkiln.tools", *words], check=True, timeout=120)
    assert list(tmp_path.rglob("*.engine"))


def test_a_build_without_onnx_ir_names_the_extra(cli, graph_bundle, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.delitem(sys.modules, fusible.__module__)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    result = cli("build", graph_bundle, "--backend", "tensorrt-rtx", "--engine-dir", tmp_path)
    assert (result.status, "pip install '.[tensorrt-rtx]'" in " ".join(result.err.split())) == (3, True)


@pytest.mark.slow
def test_tensorrt_fuses_the_papers_network_into_few_layers(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n) for n in (5, 9, 13, 13, 19)]
    write_checkpoint(random_classifier(graphs, width=400, relu_after_m4=True), tmp_path / "ppgn", force=False)
    export(tmp_path / "ppgn", graphs, out=tmp_path / "ppgn.kiln", buckets=4)
    layers = build(tmp_path / "ppgn.kiln", "tensorrt-rtx").layers
    assert 10 < max(count for name, count in layers.items() if "-b1-" in name) <= 24
    assert 10 < max(count for name, count in layers.items() if "-b1-" not in name) <= 36
