"""PPGN as a list of steps. The PyTorch module of that name is the original."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import RADIAL_RANGE, GraphEncoding
from graphkiln.runtime.tasks.steps import (
    Layer,
    Linear,
    Network,
    Pairs,
    Pool,
    Product,
    Spread,
    Standardise,
    Step,
    Steps,
    Twin,
    require_known,
)
from graphkiln.runtime.tasks.tensors import Tensors

_BLOCK_SETTINGS = "width", "blocks", "depth", "relu_after_m4", "normalise", "epsilon", "sum_scale"
_OTHER_SETTINGS = "radial_basis", "pooling", "head", "head_widths"


def ppgn(
    config: PPGNConfig, weights: Mapping[str, np.ndarray], encoding: GraphEncoding, outputs: int, axes: int = 0
) -> Network:
    """It answers for the graph; with one axis, for each node; and with two, for each pair."""
    require_known(config, _BLOCK_SETTINGS + _OTHER_SETTINGS)
    steps, radial = Steps(weights), config.radial_basis
    low, high = map(math.log, RADIAL_RANGE)
    channels, density = encoding.channels - encoding.distances, max(1, radial - 1) / (high - low)
    x: Step = steps.add(pairs := Pairs(encoding.channels + radial, channels, radial, low, density))
    blocks, pools = [], list[Step]()
    for t, width in enumerate(config.widths):
        blocks.append(x := _block(steps, config, f"blocks.{t}", x, width))
        if config.head == "per-block" or t == len(config.widths) - 1:
            pools += map(steps.add, _read_by_a_head(config, x, axes))

    # The heads' first layers are summed, so together they are one layer on all the pools.
    widths, halves = [*(config.head_widths if config.head == "mlp" else ()), outputs], []
    for k, pool in enumerate(pools[::2]):
        whole = steps.layer(f"heads.{k}.0", 2 * pool.width, widths[0], bulk=False)
        on, off = np.hsplit(whole.weight, 2)
        halves += [Layer(on, whole.bias, bulk=False), Layer(off, None, bulk=False)]
    x = steps.add(Linear(widths[0], tuple(pools), tuple(halves), relu=len(widths) > 1))
    for k, width in enumerate(widths[1:], start=1):
        layer = steps.layer(f"heads.0.{k}", x.width, width, bulk=False)
        x = steps.add(Linear(width, (x,), (layer,), relu=k < len(widths) - 1))

    def inputs(items: Sequence[Tensors]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [_first_colours(item, pairs) for item in items]

    def shaped(items: Sequence[Tensors], answers: np.ndarray) -> list[np.ndarray]:
        shapes = [(len(item["index0"]),) * axes + (outputs,) for item in items]
        return [row[: math.prod(shape)].reshape(shape) for row, shape in zip(answers, shapes, strict=True)]

    if axes:
        return Network(steps, lambda given: len(given[1]) ** axes, inputs, shaped, blocks)
    return Network(steps, 1, inputs, blocks=blocks)


def _read_by_a_head(config: PPGNConfig, x: Step, axes: int) -> list[Step]:
    if axes == 2:
        return [Spread(x.width, x, transposed) for transposed in (False, True)]
    return [Pool(x.width, x, config.pooling, config.sum_scale ** (k - axes), k == 1, axes == 1) for k in (1, 2)]


def _block(steps: Steps, config: PPGNConfig, name: str, x: Step, width: int) -> Step:
    """Figure 2: m4([X, m1(X) m2(X)])."""

    def layer(part: str, reads: Step) -> Layer:
        return steps.layer(f"{name}.{part}", reads.width, width, bulk=not isinstance(reads, Pairs))

    m = steps.add(Twin(width, x, (layer("m1.0", x), layer("m2.0", x))))
    for k in range(1, config.depth):
        m = steps.add(Twin(width, m, (layer(f"m1.{k}", m), layer(f"m2.{k}", m))))
    w: Step = steps.add(Product(width, m, config.sum_scale))
    w = steps.add(Standardise(width, w, config.epsilon)) if config.normalise else w
    m4, relu = (layer("m4_input", x), layer("m4_product", w)), config.relu_after_m4
    y = steps.add(Linear(width, (x, w), m4, relu=relu and not config.normalise))
    return steps.add(Standardise(width, y, config.epsilon, relu)) if config.normalise else y


def _first_colours(item: Tensors, step: Pairs) -> tuple[np.ndarray, np.ndarray]:
    """A row for each colour, and each pair's. With coordinates, each unordered pair is a colour of its own."""
    if not step.distances:
        return item["table"].astype(np.float32, order="C"), item["index0"]
    pairs, index = unordered_pairs(len(item["index0"]))
    distance = item["distance"].ravel()[pairs, None].astype(np.float32)
    position = (np.log(distance + 1e-3) - step.low) * step.density
    radial = np.exp(-np.minimum(np.square(position - np.arange(step.radial, dtype=np.float32)), 30))
    return np.concatenate([item["table"][item["index0"].ravel()[pairs]], distance, radial], 1, dtype=np.float32), index


@lru_cache(maxsize=64)
def unordered_pairs(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each pair with i <= j lies among the n x n; and for every pair, which of those it is."""
    i, j = np.triu_indices(n)
    index = np.empty((n, n), np.int32)
    index[i, j] = index[j, i] = np.arange(len(i))
    return i * n + j, index
