"""A network is written once: a change to the block's source, and to nothing else, reaches every backend."""

from pathlib import Path

import numpy as np
import pytest

from graphkiln.export import build, export
from graphkiln.runtime import load, verify
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.networks.ppgn import network
from graphkiln.train.original import Original
from support import random_classifier, random_graph

CHANGES = {
    "self.m4_input = nn.Linear(a, b)\n": "self.m4_input, self.norm = nn.Linear(a, b), nn.LayerNorm(b)\n",
    "return y.relu() if self.config.relu_after_m4 else y\n": "return nn.functional.gelu(self.norm(y))\n",
}


@pytest.mark.slow
def test_a_layer_norm_and_a_gelu_run_on_every_backend(gpu, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    pytest.importorskip("tensorrt_rtx")
    source, changed = Path(network.__file__).read_text(), {}
    for old, new in CHANGES.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec(source, changed)
    monkeypatch.setattr(network, "Block", changed["Block"])
    graphs = [random_graph(np.random.default_rng(n), n) for n in (1, 3, 4, 5)]
    write_checkpoint(checkpoint := random_classifier(graphs, width=20, blocks=2, depth=1), tmp_path / "c", force=False)

    export(tmp_path / "c", graphs, out=(bundle := tmp_path / "b"), buckets=1, batch=1, max_nodes=6)
    assert [op.name for op in open_bundle(bundle).program().ops].count("gelu") == 2
    assert verify(bundle, require=["native-cpu", "onnxruntime-cpu"]).passed
    assert build(bundle, "native-cuda").parity.status == "emulated"  # Its machine code, on the stand-in driver.
    for backend in ("native-cpu", "onnxruntime-cpu", "native-cuda"):
        with load(bundle, backend) as model:
            np.testing.assert_allclose(model.predict(graphs), list(map(Original(checkpoint), graphs)), atol=1e-5)
    gpu.unplug()
    assert build(bundle, "tensorrt-rtx").engines
    gpu.plug_in()
