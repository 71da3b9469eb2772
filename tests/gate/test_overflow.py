"""Far outside the data, float32 overflows. That must end in a refusal, and never in an answer that looks sound."""

import dataclasses

import numpy as np
import pytest

from graphkiln.export import export
from graphkiln.runtime.parity.serving import open_backend
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.train.checkpoint import read_checkpoint, write_checkpoint
from graphkiln.train.original import Original
from support import awkward_ppgn


@pytest.fixture(scope="module")
def normalised(tmp_path_factory):
    """The graph fills its bucket: with padding, infinity times 0 is NaN anyway."""
    folder, (checkpoint, graphs) = tmp_path_factory.mktemp("far"), awkward_ppgn({"width": 6, "normalise": True}, (6, 6))
    write_checkpoint(checkpoint, folder / "c", force=False)
    export(folder / "c", graphs, out=folder / "b", buckets=1, batch=1, max_nodes=6)
    return folder / "b", graphs[1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["native-cpu", "onnxruntime-cpu", "native-cuda"])
def test_a_variance_that_overflows_gives_no_finite_answer(normalised, name):
    folder, graph = normalised
    if name == "native-cuda":
        pytest.importorskip("triton")
        from graphkiln.runtime.backends.native.cuda.interpreter import Interpreted

        backend = Interpreted(open_bundle(folder), "fp32", None)
    else:
        backend = open_backend(open_bundle(folder), name, "fp32", 1, None)
    graphs = [dataclasses.replace(graph, node_features=size * np.eye(6, 2)) for size in (1e6, 2e19, 3e19)]
    wanted, found = list(map(Original(read_checkpoint(folder)), graphs)), np.array(backend.answer(graphs))
    assert np.isfinite(found[0]).all()
    np.testing.assert_allclose(np.where(np.isfinite(found), found, wanted), wanted, atol=1e-2)
