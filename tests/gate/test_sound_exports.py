"""A gate that cries wolf gets switched off, so sound exports of any architecture must pass."""

import dataclasses

import numpy as np
import pytest
import torch

from graphkiln.export import export
from graphkiln.runtime import FactorGraph, verify
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.tasks.decoding.task import ChannelData, DecodingTask
from graphkiln.train.tasks.factors.task import FactorTask
from graphkiln.train.tasks.graphs.generated import molecule_like_graphs
from support import LONG, random_classifier, random_graph, randomised

pytestmark = pytest.mark.slow


def choose(rng, **options):
    return {name: values[rng.integers(len(values))] for name, values in options.items()}


def random_ppgn(rng):
    both = [False, True]
    config = choose(rng, depth=[1, 2, 3], head=["per-block", "mlp"], pooling=["max", "sum", "mean"], relu_after_m4=both)
    config |= choose(rng, sum_scale=[1.0, 0.2], style=["paper", "authors"], seed=range(100), head_widths=[(9,), (7, 5)])
    others = [{}, {}, {}, {"linear": True}, {"product": False}, {"order": 3}, {"normalise": True}]
    config |= others[rng.integers(len(others))] | {"width": tuple(rng.integers(2, 70, rng.integers(1, 4)).tolist())}
    kind = choose(rng, labels=[0, 3], features=both, loops=both)
    graphs = [random_graph(rng, int(rng.integers(2, 8 if "order" in config else 15)), **kind) for _ in range(12)]
    if rng.random() < 0.2:
        graphs = [dataclasses.replace(g, positions=rng.normal(size=(g.num_nodes, 3))) for g in graphs]
        config["radial_basis"] = int(rng.integers(4))
    return random_classifier(graphs, **config), graphs


def random_fgnn(rng):
    flags = dict.fromkeys(["node_mlp", "reinject", "simultaneous"], (False, True))
    sizes = {"width": range(6, 40), "layers": [1, 2], "repeats": [1, 2], "depth": [1, 2]}
    config = FGNNConfig(**choose(rng, aggregate=["max", "sum"], pairwise=[False] * 4 + [True], **flags, **sizes))
    if rng.random() < 0.5:
        task = DecodingTask(config, ChannelData())
        return Checkpoint(task, randomised(task.network())), None
    kind = FactorType("f", Scaling.identity(1), Scaling(), int(rng.choice([0, 3])))
    task = FactorTask(config, FactorCodec(Scaling.identity(2), (kind,), (0, 1, 2)))
    graphs = []
    for n in rng.integers(3, 12, 12):
        scopes = [rng.permutation(n)[: rng.integers(1, 4)] for _ in range(n)]
        graphs.append(FactorGraph(n, {"f": {"scopes": scopes, "features": rng.random(n)}}, rng.normal(size=(n, 2))))
    return Checkpoint(task, randomised(task.network())), graphs


@pytest.mark.parametrize("seed", range(100) if LONG else [0, 1, 2, 36])  # The last has `normalise`.
def test_a_sound_export_of_a_random_architecture_passes(seed, tmp_path, recwarn):
    checkpoint, items = (random_fgnn if seed % 3 == 2 else random_ppgn)(np.random.default_rng(seed))
    write_checkpoint(checkpoint, tmp_path / "c", force=False)
    golden = "generated" if seed % 2 == 0 else "real"
    export(tmp_path / "c", items, out=tmp_path / "b", buckets=2, batch=2, golden=golden)
    assert verify(tmp_path / "b", threads=1).passed
    assert not open_bundle(tmp_path / "b").manifest.untested


def test_corner_cases_on_which_pytorch_itself_is_unsteady_are_left_out(tmp_path):
    """Two alike nodes leave a normalisation next to no variance to divide by."""
    graphs = [record.item for record in molecule_like_graphs(6)]
    checkpoint = random_classifier(graphs, width=96, normalise=True)
    torch.manual_seed(0)
    write_checkpoint(
        dataclasses.replace(checkpoint, network=checkpoint.task.network().eval()), tmp_path / "c", force=False
    )
    reports = export(tmp_path / "c", graphs, out=tmp_path / "b", buckets=1, batch=1)
    assert all(report.passed for report in reports)
    assert len(open_bundle(tmp_path / "b").cases()) > 30
