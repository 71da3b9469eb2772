"""Small stock networks of every kind, with random weights, and items for each."""

from functools import partial

import numpy as np
import torch

from graphkiln.runtime import Clip, FactorGraph, Graph, Word
from graphkiln.runtime.items.skeleton import Skeleton
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.motion.codec import MotionCodec
from graphkiln.runtime.tasks.motion.config import MotionConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.data.batches import to_torch
from graphkiln.train.tasks.decoding.codes import varied_code
from graphkiln.train.tasks.decoding.task import ChannelData, DecodingTask
from graphkiln.train.tasks.factors.max_product import MaxProductTask
from graphkiln.train.tasks.factors.task import FactorTask
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from graphkiln.train.tasks.graphs.nodes_and_pairs import NodeClassificationTask, PairClassificationTask
from graphkiln.train.tasks.motion.task import MotionTask
from support import random_graph, random_model, randomised, ring


def ppgn(kind, sizes=(7, 1, 2, 3, 12), **settings):
    rng, config = np.random.default_rng(0), PPGNConfig(**{"sum_scale": 0.3} | settings)
    graphs = [random_graph(rng, n) for n in sizes]
    graphs.append(Graph(8, ring(8).edges, np.zeros(8, int)))  # It has few colours.
    if config.radial_basis:
        graphs = [
            Graph(g.num_nodes, g.edges, g.node_labels, positions=rng.normal(size=(g.num_nodes, 3))) for g in graphs
        ]
    return kind(config, GraphEncoding.fit(graphs), (0, 1, 2)), graphs


def decoder(**settings):
    rng = np.random.default_rng(0)
    task = DecodingTask(FGNNConfig(**settings), ChannelData(), varied_code(rng))
    return task, [Word(rng.normal(0, scale, task.code.bits)) for scale in (0, 3, 1e6)]


def labeller(**settings):
    """A type of each kind; some items lack one, and some variables have no factor."""
    rng, one = np.random.default_rng(0), Scaling.identity
    types = (
        FactorType("any", one(2), one(0), 0),
        FactorType("ordered", one(0), one(0), 3),
        FactorType("t", one(1), one(2), 0),
    )

    def factors(kind, n, count):
        scopes = [rng.permutation(n)[: rng.integers(1, 4)] for _ in range(count)]
        found = {"scopes": scopes, "features": rng.normal(size=(count, kind.features.width))}
        return found | ({"edge_features": [rng.normal(size=(len(s), 2)) for s in scopes]} if kind.name == "t" else {})

    def graph(n, counts):
        own = {kind.name: factors(kind, n, count) for kind, count in zip(types, counts, strict=True) if count}
        return FactorGraph(n, own, rng.normal(size=(n, 3)))

    graphs = [graph(9, (4, 3, 2)), graph(1, (0, 0, 0)), graph(6, (0, 1, 1)), graph(20, (30, 9, 0))]
    graphs.append(graph(5, (1, 2, 1)))
    return FactorTask(FGNNConfig(**settings), FactorCodec(one(3), types, (0, 1, 2))), graphs


def forecaster(**settings):
    rng, scopes = np.random.default_rng(0), ((0, 1, 2), (2, 3), (1, 3, 4, 0))
    skeleton = Skeleton((-1, 0, 1, 1, 3), tuple(map(tuple, rng.normal(size=(5, 3)).tolist())))
    moments = (
        tuple(map(tuple, each.tolist())) for each in (rng.normal(size=(5, 6)), rng.uniform(-0.2, 1, (5, 6)).clip(0))
    )
    task = MotionTask(MotionConfig(**settings), MotionCodec(skeleton, 0.02, 6, 4), scopes, *moments)
    return task, [Clip(rng.normal(0, 0.3, (6, 5, 3))) for _ in range(3)]


def constructed():
    model = random_model(np.random.default_rng(0))
    return MaxProductTask.for_model(model, 3), [model]


graph, node, pair = (
    partial(ppgn, kind) for kind in (ClassificationTask, NodeClassificationTask, PairClassificationTask)
)
NETWORKS = {
    "ppgn": partial(graph, width=16, blocks=2),
    "uneven": partial(graph, width=(5, 40, 17), depth=3, head="mlp", head_widths=(9, 4), pooling="sum"),
    "normalise": partial(graph, width=24, blocks=2, normalise=True, epsilon=0.1, relu_after_m4=True, pooling="mean"),
    "distances": partial(graph, width=20, blocks=2, radial_basis=6, pooling="sum"),
    "shallow": partial(graph, width=70, blocks=2, depth=1),
    "nodes": partial(node, width=12, blocks=2, pooling="sum"),
    "nodes, max": partial(node, width=12, blocks=2, head="mlp", head_widths=(8,), radial_basis=3),
    "lone nodes": partial(graph, width=8, blocks=2, normalise=True, epsilon=0.1, lone_nodes=True),
    "pairs": partial(pair, width=12, blocks=2, normalise=True, epsilon=0.1),
    "mp+lin": partial(graph, width=10, blocks=2, linear=True),
    "lin": partial(node, width=10, blocks=2, linear=True, product=False, pooling="mean"),
    "mlp": partial(graph, width=10, blocks=2, product=False),
    "triples": partial(graph, (4, 1, 2), width=6, blocks=2, order=3),
    "triples, sums": partial(graph, (4, 1, 2), width=6, blocks=1, order=3, product=False, normalise=True, epsilon=0.1),
    "decoder": partial(decoder, width=9, layers=2, depth=2),
    "decoder, sum": partial(decoder, width=32, layers=1, repeats=3, aggregate="sum", node_mlp=True, reinject=True),
    "decoder, pairwise": partial(decoder, width=7, layers=2, pairwise=True),
    "labeller": partial(labeller, width=20, layers=2, simultaneous=True, reinject=True),
    "labeller, sum": partial(labeller, width=16, layers=2, depth=2, aggregate="sum", node_mlp=True),
    "labeller, pairwise": partial(labeller, width=7, layers=2, pairwise=True),
    "motion": partial(forecaster, width=16, layers=2, node_mlp=True),
    "motion, cosines": partial(forecaster, width=10, layers=1, cosines=3, aggregate="sum"),
    "constructed": constructed,
}


def stock(name):
    """A checkpoint, and encoded items."""
    torch.manual_seed(0)
    task, items = NETWORKS[name]()
    network = task.network().eval()
    checkpoint = Checkpoint(task, network if name == "constructed" else randomised(network))
    return checkpoint, [task.codec.encode(task.codec.accept(item)) for item in items]


@torch.no_grad()
def raw_outputs(checkpoint, encoded):
    """The original's, in float64, before the codec scales them or searches from them."""
    task, network = checkpoint.task, checkpoint.network.frozen(torch.float64)
    layout = next(iter(task.codec.forms.values()))
    inputs = (task.with_structure(task.unpadded(to_torch(layout, [tensors], "float64"))) for tensors in encoded)
    return [network(each)[0].numpy() for each in inputs]


def assert_close(found, expected, tolerance=2e-5):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert np.size(ours) == theirs.size
        limit = tolerance * max(1, np.abs(theirs).max(initial=0))
        np.testing.assert_allclose(np.reshape(ours, theirs.shape), theirs, rtol=0, atol=limit, equal_nan=False)
