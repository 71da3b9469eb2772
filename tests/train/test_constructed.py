"""Lemma 1 and Corollary 7 of the FGNN paper."""

import numpy as np
import pytest
import torch

from graphkiln.runtime import InputError, load
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.parity.serving import open_backend
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.tensors import dims_of
from graphkiln.train.data.batches import to_torch
from graphkiln.train.tasks.factors.constructed import decompose
from graphkiln.train.tasks.factors.max_product import MaxProductTask
from support import best_by_brute_force, plain_max_product, random_model, uai_text


def beliefs(model, iterations):
    task = MaxProductTask.for_model(model, iterations)
    inputs = to_torch(task.codec.forms["tables"], [task.codec.encode(task.codec.accept(model))], "float64")
    with torch.no_grad():
        return [each[0].numpy() for each in task.network().double().trace(inputs)[1]]


def assert_same_iterations(ours, model, tolerance):
    for found, expected in zip(ours, plain_max_product(model, len(ours)), strict=True):
        for row, theirs in zip(found, expected, strict=False):
            np.testing.assert_allclose(row[: len(theirs)], theirs - theirs.max(), atol=tolerance)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 2)])
def test_lemma_1_a_table_is_a_maximum_of_rank_one_terms(shape):
    table = np.random.default_rng(0).normal(size=shape)
    parts = decompose(table)
    for x in np.ndindex(shape):
        assert sum(phi[state] for phi, state in zip(parts, x, strict=True)).max() == pytest.approx(table[x])


@pytest.mark.parametrize("seed", range(10))
def test_the_network_is_max_product_iteration_by_iteration_on_loopy_models(seed):
    model = random_model(np.random.default_rng(seed), cycles=4)
    assert_same_iterations(beliefs(model, 6), model, 1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_on_higher_order_trees_with_zeros_it_finds_the_brute_force_optimum(seed):
    model = random_model(np.random.default_rng(seed), zeros=0.2, least_states=2)
    assert tuple(beliefs(model, 3)[-1].argmax(axis=1)) == best_by_brute_force(model, {})[1]


@pytest.mark.slow
def test_the_exported_bundle_does_both(cli, tmp_path):
    loopy = random_model(np.random.default_rng(1), cycles=3, least_states=2)
    (tmp_path / "m.uai").write_text(uai_text(loopy))
    assert cli("solve", tmp_path / "m.uai", "--fgnn", tmp_path / "c", "--iterations", 3).status == 0
    exported = cli("export", tmp_path / "c", "--data", tmp_path / "m.uai", "--out", tmp_path / "b", "--batch", 1)
    assert exported.status == 0, exported.err

    bundle = open_bundle(tmp_path / "b")
    tensors, layout = bundle.codec.encode(bundle.codec.accept(loopy)), bundle.codec.forms["tables"]
    bucket = next(bucket for bucket in bundle.manifest.buckets if bucket.holds(dims_of(layout, tensors)))
    blocks = open_backend(bundle, "onnxruntime-cpu", None, 1).probe(bucket)([tensors])
    assert_same_iterations([block[0] for name, block in blocks.items() if name != "output"], loopy, 1e-3)

    tree = GraphicalModel(loopy.cardinalities, loopy.scopes[:3] + loopy.scopes[6:], loopy.tables[:3] + loopy.tables[6:])
    assert tuple(load(tmp_path / "b").predict([tree])[0].argmax(axis=1)) == best_by_brute_force(tree, {})[1]
    assert cli("predict", tmp_path / "b", tmp_path / "m.uai").out.startswith("id,class,probability\nm.uai,")


def test_a_large_model_is_refused_with_the_size():
    with pytest.raises(InputError, match=r"needs over [\d,]+ weights, and 24,576 features"):
        MaxProductTask.for_model(GraphicalModel((4,) * 6, (tuple(range(6)),), (np.zeros((4,) * 6),)), 1)
