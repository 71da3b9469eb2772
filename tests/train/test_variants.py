"""PPGN's options, its ablations and the third-order networks."""

import itertools

import numpy as np
import pytest
import torch

from graphkiln.export import export
from graphkiln.runtime.items.graph import select_nodes
from graphkiln.train import PPGN, PPGNConfig
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.data.batches import to_torch
from graphkiln.train.networks.ppgn.equivariant import Equivariant
from graphkiln.train.networks.ppgn.pairs import DensePairs
from graphkiln.train.networks.ppgn.triples import Triples
from graphkiln.train.original import Original
from graphkiln.train.recipe import load_recipe
from support import random_classifier, random_graph

VARIANTS = {
    "plain": {},
    "relu": {"relu_after_m4": True},
    "sum": {"pooling": "sum", "sum_scale": 0.3},
    "mean, normalised": {"pooling": "mean", "normalise": True},
    "mp+lin": {"linear": True, "normalise": True},
    "lin": {"linear": True, "product": False},
    "mlp": {"product": False},
    "generalised product": {"order": 3, "pooling": "sum"},
    "3-order": {"order": 3, "product": False},
}


def batch(checkpoint, graphs, form):
    codec = checkpoint.task.codec
    return to_torch(codec.forms[form], [codec.convert(codec.encode(graph), form) for graph in graphs], "float64")


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_padding_and_node_order_change_nothing_and_all_forms_have_the_same_gradients(config):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n, labels=2, loops=True) for n in (1, 2, 5, 7, 8)]
    checkpoint = random_classifier(graphs, width=6, **config)
    wanted = [Original(checkpoint)(graph) for graph in graphs]
    network, gradients = checkpoint.network.double().train(), []
    for form in checkpoint.task.codec.forms:
        outputs = network(batch(checkpoint, [select_nodes(g, rng.permutation(g.num_nodes)) for g in graphs], form))
        np.testing.assert_allclose(outputs.detach(), wanted, rtol=1e-8)
        gradients.append(torch.autograd.grad(outputs.square().sum(), list(network.parameters())))
    assert len(gradients) == 1 + checkpoint.task.model.on_colours
    torch.testing.assert_close(gradients[0], gradients[-1])


def test_gradients_are_right_by_finite_differences_also_when_blocks_are_recomputed(monkeypatch):
    monkeypatch.setattr("graphkiln.train.networks.ppgn.network._TOO_MANY_TO_KEEP", 0)
    network = random_classifier([random_graph(np.random.default_rng(0), 3, labels=0)], width=3, blocks=2).network
    x = torch.randn(1, 3, 3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(network.double().train(), x)


def test_sums_means_and_statistics_count_only_real_pairs():
    x = torch.randn(1, 4, 4, 2, generator=torch.Generator().manual_seed(0))
    pairs, real = DensePairs(x, torch.tensor([[1, 1, 1, 0]])), x[0, :3, :3]
    diagonal, rest = real[torch.eye(3) > 0], real[torch.eye(3) == 0]
    torch.testing.assert_close(pairs.pool(x.flatten(1, 2), "sum", 1)[0], torch.cat([diagonal.sum(0), rest.sum(0)]))
    torch.testing.assert_close(pairs.pool(x.flatten(1, 2), "mean", 1)[0], torch.cat([diagonal.mean(0), rest.mean(0)]))
    standard = (real - real.mean((0, 1))) / (real.var((0, 1), correction=0) + 1e-5).sqrt()
    torch.testing.assert_close(pairs.standardise(x.flatten(1, 2), 1e-5).view(4, 4, 2)[:3, :3], standard)


def test_a_constant_channel_standardises_to_zero_and_not_to_its_rounding():
    x = torch.full((1, 41, 41, 2), 0.1234567)
    assert DensePairs(x, None).standardise(x.flatten(1, 2), 1e-5).abs().max() < 1e-7


@torch.no_grad()
def test_with_the_identity_the_linear_layer_spans_all_15_equivariant_maps():
    """The space of equivariant maps has one basis element for each equality pattern of (i, j, k, l)."""
    n, basis = 5, torch.eye(25, dtype=torch.float64)[..., None]
    pairs, maps = DensePairs(basis.view(25, n, n, 1), None), [torch.eye(25).flatten()]
    for seed in range(30):
        torch.manual_seed(seed)
        layer = Equivariant(1, 1).double()
        maps.append((layer(basis, pairs) - layer(0 * basis, pairs)).flatten())
    patterns = [tuple(a == b for a in t for b in t) for t in itertools.product(range(n), repeat=4)]
    known = [[pattern == own for pattern in patterns] for own in set(patterns)]
    assert len(known) == np.linalg.matrix_rank(np.array(maps)) == np.linalg.matrix_rank(np.array(maps + known)) == 15


def test_the_generalised_product_is_the_papers_formula():
    a, b, c = torch.randn(3, 1, 4, 4, 4, 2, generator=torch.Generator().manual_seed(0))
    ours = Triples(DensePairs(a[:, 0], None)).product(*(x.flatten(1, 3) for x in (a, b, c)))
    torch.testing.assert_close(ours, torch.einsum("bvjkc,bivkc,bijvc->bijkc", a, b, c).flatten(1, 3))


def test_the_presets_are_the_papers_architectures():
    found = [load_recipe("paper-classification", {"preset": f"network-{k}"}).model for k in (1, 2, 3)]
    assert [(c.widths, c.depth, c.head) for c in found] == [
        ((400,) * 3, 2, "per-block"),
        ((400,) * 3, 2, "mlp"),
        ((256,) * 3, 3, "per-block"),
    ]
    assert load_recipe("paper-classification", {"preset": "lin", "depth": 1}).model.widths == (32, 64, 256)
    assert PPGN(PPGNConfig.preset("mlp"), 3, 2).blocks[0].m2 is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mp+lin", "generalised product"])
def test_a_variant_exports_with_parity(name, tmp_path):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng) for _ in range(20)]
    write_checkpoint(
        random_classifier(graphs, width=4, blocks=1, depth=1, **VARIANTS[name]), tmp_path / "c", force=False
    )
    assert export(tmp_path / "c", graphs, out=tmp_path / "b", buckets=2)[0].passed
