import numpy as np
import pytest
import torch

from graphkiln.runtime import Graph
from graphkiln.runtime.items.graph import select_nodes
from graphkiln.train.data.batches import to_torch
from graphkiln.train.networks.gather import masked_max
from graphkiln.train.original import Original
from support import random_classifier, random_graph, ring

FORMS = pytest.mark.parametrize("form", ["dense", "colour"])


def by_the_paper(network, x):
    """Equation 6 and figure 2 in NumPy, for one unpadded graph."""
    weights = {name: value.double().numpy() for name, value in network.state_dict().items()}
    config, n = network.config, len(x)

    def mlp(name, layers, x, last_relu):
        for k in range(layers):
            x = x @ weights[f"{name}.{k}.weight"].T + weights[f"{name}.{k}.bias"]
            x = np.maximum(x, 0) if last_relu or k < layers - 1 else x
        return x

    pooled = []
    for i in range(len(config.widths)):
        m1, m2 = (mlp(f"blocks.{i}.{m}", config.depth, x, True) for m in ("m1", "m2"))
        m4 = np.hstack([weights[f"blocks.{i}.m4_input.weight"], weights[f"blocks.{i}.m4_product.weight"]])
        x = np.dstack([x, np.einsum("ikc,kjc->ijc", m1, m2)]) @ m4.T + weights[f"blocks.{i}.m4_input.bias"]
        diagonal = np.eye(n, dtype=bool)
        pooled.append(np.hstack([x[diagonal].max(0), x[~diagonal].max(0) if n > 1 else 0 * x[0, 0]]))
    if config.head == "mlp":
        return mlp("heads.0", len(config.head_widths) + 1, pooled[-1], False)
    return sum(mlp(f"heads.{i}", 1, h, False) for i, h in enumerate(pooled))


def batched(checkpoint, graphs, form):
    codec = checkpoint.task.codec
    inputs = to_torch(codec.forms[form], [codec.convert(codec.encode(g), form) for g in graphs], "float64")
    return checkpoint.network.double()(inputs)


def expected(checkpoint, graph):
    tensors = checkpoint.task.codec.encode(graph)
    return by_the_paper(checkpoint.network, tensors["table"][tensors["index0"]])


@pytest.mark.parametrize("seed", range(12))
def test_padded_batches_in_both_forms_equal_the_papers_equations_in_any_node_order(seed):
    rng = np.random.default_rng(seed)
    graphs = [random_graph(rng, labels=seed % 3, loops=True, features=seed % 4 == 0) for _ in range(6)]
    widths = tuple(rng.integers(2, 9, rng.integers(1, 5)).tolist())
    head, style = ("per-block", "mlp")[seed % 2], ("paper", "authors")[seed // 6]
    checkpoint = random_classifier(graphs, style, seed, width=widths, depth=1 + seed % 3, head=head, head_widths=(7, 5))
    wanted = np.array([expected(checkpoint, graph) for graph in graphs])

    np.testing.assert_allclose([Original(checkpoint)(graph) for graph in graphs], wanted, rtol=1e-9)
    relabelled = [select_nodes(graph, rng.permutation(graph.num_nodes)) for graph in graphs]
    for form in ("dense", "colour"):
        np.testing.assert_allclose(batched(checkpoint, relabelled, form).detach(), wanted, rtol=1e-9)


@FORMS
def test_a_bias_does_not_let_padding_into_the_product(form):
    checkpoint = random_classifier([ring(3)], width=4, blocks=1, depth=1)
    for mlp in (checkpoint.network.blocks[0].m1, checkpoint.network.blocks[0].m2):
        mlp[0].bias.data.fill_(1)
    np.testing.assert_allclose(batched(checkpoint, [ring(3), ring(9)], form)[0].detach(), expected(checkpoint, ring(3)))


@FORMS
def test_a_maximum_over_negative_values_does_not_pick_the_padding(form):
    checkpoint = random_classifier([ring(3)], width=4, blocks=1, depth=1)
    checkpoint.network.blocks[0].m4_input.weight.data.fill_(-50)
    path = Graph(9, [(i, i + 1) for i in range(8)])
    np.testing.assert_allclose(batched(checkpoint, [ring(3), path], form)[0].detach(), expected(checkpoint, ring(3)))


@FORMS
def test_a_one_node_graph_pools_its_missing_off_diagonal_to_zero(form):
    checkpoint = random_classifier([ring(3)], width=4)
    np.testing.assert_allclose(
        batched(checkpoint, [Graph(1), ring(4)], form)[0].detach(), expected(checkpoint, Graph(1))
    )


def test_the_mask_holds_over_the_whole_range_of_fp16_and_fp32():
    for dtype, extreme in ((torch.float16, 6e4), (torch.float32, 1e30)):
        x = torch.tensor([[[-extreme], [extreme]]], dtype=dtype)
        assert masked_max(x, torch.tensor([[True, False]])) == x[0, 0]


def test_a_dense_tensor_may_hold_anything_in_its_padding():
    network = random_classifier([ring(3)], width=4).network
    x = torch.randn(1, 3, 3, 2, generator=torch.Generator().manual_seed(0))
    padded = torch.full((1, 5, 5, 2), torch.nan)
    padded[:, :3, :3] = x
    torch.testing.assert_close(network(padded, torch.tensor([[1, 1, 1, 0, 0]])), network(x))


def test_it_tells_a_hexagon_from_two_triangles():
    triangles = Graph(6, [(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3)])
    original = Original(random_classifier([triangles], width=8))
    assert np.abs(original(triangles) - original(ring(6))).max() > 1e-3
