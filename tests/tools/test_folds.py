"""The driver behind docs/ppgn-results.md trains as `graphkiln train --cross-validate` does."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from graphkiln.runtime.progress import silent
from graphkiln.runtime.text.records import Record
from graphkiln.tools.folds.training import Folds
from graphkiln.train.recipe import load_recipe
from graphkiln.train.tasks.graphs.cross_validation import cross_validate
from graphkiln.train.tasks.graphs.generated import write_graph_text
from support import random_graph

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("short-nci1", {"linear": True}),  # Dense.
        ("short-nci1", {}),  # Counted, as is the next.
        ("short-ptc", {"encoding": "authors"}),
        pytest.param("short-nci1", {"device": "cuda", "blocks": 2}, marks=NEEDS_A_GPU),
    ],
)
def test_every_fold_has_the_training_loops_own_history(recipe, changes, tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "graphs.txt"
    write_graph_text(file, [Record(random_graph(rng, n, density=0.3), n % 2) for n in [*range(3, 21), 26, 33]])
    settings = {"width": 16, "blocks": 1, "epochs": 2, "batch_size": 9, "warmup_steps": 3, "bf16": False}
    settings |= {"device": "cpu"} | changes
    loaded = load_recipe(recipe, settings)
    found = Folds(loaded, file).cross_validate(loaded.train)
    expected = cross_validate(recipe, file, tmp_path / "out", settings, resume=False, force=False, report=silent)
    for ours, theirs in zip(found.histories, expected.histories, strict=True):
        for epoch, wanted in zip(ours, theirs, strict=True):
            assert {key: epoch[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)
    assert (found.honest, found.papers_measure) == (expected.honest, expected.papers_measure)


_IN_THE_INTERPRETER = """
import torch
from graphkiln.tools.folds.fused import DensePairs, FusedPairs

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
