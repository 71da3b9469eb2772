"""Corrected max-product as a list of steps. `CorrectedMaxProduct` is the original."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.runtime.tasks.factors.config import CorrectedConfig
from graphkiln.runtime.tasks.steps import (
    Beliefs,
    Correct,
    Join,
    Layer,
    Linear,
    Load,
    Network,
    Propagate,
    Steps,
    require_known,
)
from graphkiln.runtime.tasks.tensors import Tensors

SHARPNESS = 4  # From beliefs to scores.
NOTES = 4  # The numbers that go with each message, for the network's own use.

# After the sizes and the rows, these are the inputs of kernels/max_product.h, in its order.
_REALS = "unary", "allowed", "tables", "joint_on_cycle"
_INDICES = "edge_variable", "edge_entries", "entry_edges", "joint_entries", "entry_joints"


def corrected(config: CorrectedConfig, weights: Mapping[str, np.ndarray], lowest: float) -> Network:
    require_known(config, ("width", "rounds", "value_weight"))
    steps, width = Steps(weights), config.width
    steps.add(Join(0, 2 + len(_REALS + _INDICES)))
    context = steps.add(Linear(width, (steps.add(Load(4)),), (steps.layer("context", 4, width, bulk=False),)))
    read, clock = steps.weight("read.weight", width, 6 + 3 * NOTES), steps.weight("clock", width)
    hidden, last = steps.layer("mlp.0", width, width, bulk=True), steps.layer("mlp.1", width, 3 + NOTES, bulk=False)
    kept = (1 + np.tanh(float(steps.weight("joint_damping")) / 2)) / 2
    for t in range(config.rounds):
        x, timed = steps.add(Propagate(read.shape[1], kept)), Layer(read, clock * (t / config.rounds - 0.5), bulk=True)
        y = steps.add(Linear(width, (x,), (timed,), (context,), relu=True))
        y = steps.add(Linear(width, (y,), (hidden,), relu=True))
        steps.add(Correct(0, steps.add(Linear(3 + NOTES, (y,), (last,)))))
    steps.add(Beliefs(2))

    def scores(item: Tensors, answer: np.ndarray) -> np.ndarray:
        allowed = item["allowed"]
        beliefs, note = answer[: 2 * allowed.size].reshape(*allowed.shape, 2).transpose(2, 0, 1)
        trust = (note * allowed).sum(axis=1, keepdims=True) / allowed.sum(axis=1, keepdims=True).clip(min=1)
        return np.maximum(SHARPNESS * np.exp(3 * trust) * beliefs, lowest)

    def outputs(items: Sequence[Tensors], answers: np.ndarray) -> list[np.ndarray]:
        return list(map(scores, items, answers))

    return Network(steps, lambda given: len(given[2]), lambda items: list(map(_inputs, items)), outputs)


def _inputs(item: Tensors) -> list[np.ndarray]:
    """Only the allowed states of edges on cycles get a row. What the network says of the others is never read."""
    features, (variables, states) = item["edge_features"], item["allowed"].shape
    rows = np.flatnonzero(features[:, :1] * item["allowed"][item["edge_variable"]])
    sizes = variables, states, item["joint_entries"].shape[-1], *(len(item[name]) for name in _INDICES[1:])
    flat = [np.array(sizes, np.int32), rows.astype(np.int32), *(item[name].astype(np.float32) for name in _REALS)]
    flat += [item[name].astype(np.int32, copy=False) for name in _INDICES]
    return [*(each.ravel()[:, None] for each in flat), features[rows // states].astype(np.float32)]
