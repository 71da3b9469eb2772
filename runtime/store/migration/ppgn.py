"""PPGN, as formats 1 and 2 have it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.migration.layers import Layers, affine, relu, total
from graphkiln.runtime.tasks.graphs.codec import GraphCodec
from graphkiln.runtime.tasks.graphs.config import PPGNConfig


def ppgn(layers: Layers, inputs: Mapping[str, o.Op], codec: GraphCodec, task: dict[str, Any]) -> o.Op:
    config = parse(PPGNConfig, task["model"])
    if not config.on_colours:
        raise BackendUnavailable("the bundle holds no program for this kind of PPGN; export it again")
    x: o.Op = o.Gather(inputs["table"], inputs["index0"])
    if distance := inputs.get("distance"):
        x = o.Join((x, distance, *([_radial(distance, config.radial_basis)] if config.radial_basis else [])))

    def standardised(x: o.Op) -> o.Op:
        return o.Standardise(x, config.epsilon) if config.normalise else x

    read = []
    for name in (f"blocks.{t}" for t in range(len(config.widths))):
        m1, m2 = (relu(layers.mlp(f"{name}.{part}", x, config.depth)) for part in ("m1", "m2"))
        w = standardised(o.Product(m1, m2, float(config.sum_scale), place=name))
        x = standardised(total(layers.linear(f"{name}.m4_input", x), layers.linear(f"{name}.m4_product", w)))
        x = relu(x) if config.relu_after_m4 else x
        read.append(_pooled(x, config, len(codec.axes)))
    if config.head == "mlp":
        return layers.mlp("heads.0", read[-1], 1 + len(config.head_widths), bulk=False)
    return total(*(layers.mlp(f"heads.{k}", each, 1, bulk=False) for k, each in enumerate(read)))


def _radial(distance: o.Op, count: int) -> o.Op:
    low, high = math.log(0.9), math.log(8)
    position = o.apply("subtract", o.apply("log", affine(distance, 1, 1e-3)), low)
    away = o.apply("subtract", affine(position, max(1, count - 1) / (high - low)), o.constant(range(count)))
    return o.apply("exp", affine(o.apply("minimum", o.apply("multiply", away, away), 30), -1))


def _pooled(x: o.Op, config: PPGNConfig, axes: int) -> o.Op:
    if axes == 2:
        return o.Join((x, o.Spread(x, x.axes, (1, 0))))
    scales = (config.sum_scale if config.pooling == "sum" else 1) ** (np.array([1, 2]) - axes)
    pooled = o.Reduce(x, config.pooling, (0,) * axes, o.Diagonal("nodes"))
    return o.apply("multiply", pooled, o.constant(scales.repeat(x.width)))
