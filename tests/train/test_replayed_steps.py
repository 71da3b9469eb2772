"""What trains on a GPU: steps on resident data in fixed shapes, and folds side by side."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from graphkiln.runtime.progress import silent
from graphkiln.train import train
from graphkiln.train.data import resident
from graphkiln.train.loop import epochs
from graphkiln.train.loop.updates import Eager, Replayed
from graphkiln.train.tasks.graphs import data as graph_data
from graphkiln.train.tasks.graphs.cross_validation import cross_validate
from support import random_graph

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
SETTINGS = {"width": 16, "blocks": 2, "epochs": 2, "batch_size": 9, "optimiser": "muon", "form": "dense"}
TARGETS = {
    "graph-classification": lambda rng, n: n % 2,
    "graph-regression": lambda rng, n: rng.normal(size=2).tolist(),
    "node-classification": lambda rng, n: rng.integers(3, size=n).tolist(),
    "pair-regression": lambda rng, n: rng.normal(size=(n, n)).tolist(),
}


def write_graphs(file, recipe):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n, density=0.3) for n in [*range(3, 21), 26, 33]]
    rows = [
        {"num_nodes": g.num_nodes, "edges": g.edges.tolist(), "target": TARGETS[recipe](rng, g.num_nodes)}
        for g in graphs
    ]
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def same(ours, theirs):
    assert len(ours) == len(theirs)
    for epoch, wanted in zip(ours, theirs, strict=True):
        assert epoch == pytest.approx(wanted, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
@pytest.mark.parametrize("recipe", TARGETS)
def test_replayed_steps_are_the_ordinary_ones(recipe, device, tmp_path, monkeypatch):
    file, made = write_graphs(tmp_path / "graphs.jsonl", recipe), []
    monkeypatch.setattr(resident, "_SAVING", 0)
    histories = []
    for kind, where in ((Eager, "cpu"), (Replayed, device)):

        def updates(experiment, state, settings, kind=kind):
            made.append(kind(experiment.task, experiment.batches, state, settings))
            return made[-1]

        monkeypatch.setattr(epochs, "_updates", updates)
        run = train(recipe, file, out=tmp_path / kind.__name__, settings=SETTINGS | {"device": where})
        histories.append(run.training["history"])
    assert len(made[1].data.shapes) > 2
    same(*histories)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def test_the_folds_read_their_data_once_and_each_is_a_run_of_its_own(device, tmp_path, monkeypatch):
    recipe, reads, read = "graph-classification", [], graph_data.read_graphs
    file, settings = write_graphs(tmp_path / "graphs.jsonl", recipe), SETTINGS | {"device": device, "epochs": 3}
    monkeypatch.setattr(graph_data, "read_graphs", lambda *given: reads.append(given) or read(*given))
    found = cross_validate(recipe, file, tmp_path / "folds", settings, resume=False, force=False, report=silent)
    assert len(reads) == 1
    for fold in (1, 7):
        alone = train(recipe, file, out=tmp_path / f"alone-{fold}", settings=settings | {"fold": fold})
        assert found.histories[fold - 1] == alone.training["history"]


_IN_THE_INTERPRETER = """
import torch
from graphkiln.train.networks.ppgn.fused import DensePairs, FusedPairs

torch.manual_seed(0)
mask = torch.arange(40) < torch.tensor([[40], [33], [1], [0]])
x, weights = torch.randn(2, 4, 1600, 12) + 2
found = []
for kind, dtype in ((FusedPairs, torch.float32), (DensePairs, torch.float64)):
    own = x.to(dtype).requires_grad_()
    pairs = kind(own.unflatten(1, (40, 40)), mask)
    y = pairs.standardise(own, 1e-2)
    pooled = pairs.pool(y.relu(), "mean", 1)
    found.append([y, pooled, *torch.autograd.grad((y * weights).sum() + 100 * pooled.sum(), own)])
torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4, check_dtype=False)
"""


@pytest.mark.slow
def test_the_fused_kernels_have_the_networks_values_and_gradients():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-c", _IN_THE_INTERPRETER], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
