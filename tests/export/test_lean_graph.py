"""The ONNX graph that is written from the list of steps."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from graphkiln.export import build, export
from graphkiln.export.onnx.lean import lean_graph
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import cover, dims_of, pad
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.original import Original
from support import AWKWARD_PPGNS, awkward_ppgn, random_classifier, random_graph, steps_of


@pytest.mark.parametrize(
    ("config", "form"),
    [(config, form) for config in AWKWARD_PPGNS for form in ("dense", "colour")[: 2 - ("radial_basis" in config)]],
)
def test_it_answers_as_the_original_in_a_padded_batch(config, form):
    checkpoint, graphs = awkward_ppgn(config, (12, 1, 2, 3, 7))
    codec, layout = checkpoint.task.codec, checkpoint.task.codec.forms[form]
    items = [codec.convert(codec.encode(graph), form) for graph in graphs]
    bucket = Bucket(form, 6, {axis: n + 3 for axis, n in cover([dims_of(layout, item) for item in items]).items()}, 0)
    model = ir.to_proto(lean_graph(steps_of(checkpoint), layout, bucket, "fp32"))
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    [found] = session.run(None, pad(layout, items, bucket.dims, 6))
    expected = np.array(list(map(Original(checkpoint), graphs)))
    np.testing.assert_allclose(found[:5], expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert np.isfinite(found).all()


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
