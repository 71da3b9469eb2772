"""Builds the program of a bundle of format 1 or 2, from its checkpoint's settings and weights.

Those formats store no program, and a server has no PyTorch to trace one. This package is frozen: it describes the
networks of those formats, and no new option or network goes here. A user's module or one of PPGN's ablations gets no
program until it is exported again.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.program.iterations import Decode, MaxProduct
from graphkiln.runtime.program.operators import Input, Op
from graphkiln.runtime.program.passes import tidied
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.migration import factors
from graphkiln.runtime.store.migration.layers import Layers
from graphkiln.runtime.store.migration.ppgn import ppgn
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.runtime.tasks.factors.config import NeuralMaxProductConfig
from graphkiln.runtime.tasks.graphs.codec import GraphCodec

_ITERATIONS: dict[str, Any] = {
    "decoder": (Decode, DecoderConfig),
    "graphical-model": (MaxProduct, NeuralMaxProductConfig),
}
_NETWORKS: dict[str, Any] = {
    "factor-graph": factors.labeller,
    "max-product": factors.constructed,
    "ldpc": factors.decoder,
    "motion": factors.forecaster,
}


def migrated(codec: Codec, task: dict[str, Any], weights: Mapping[str, np.ndarray]) -> Program:
    inputs: dict[str, Op] = {name: Input(name, spec.type) for name, spec in codec.program_inputs.items()}
    if codec.name in _ITERATIONS:
        kind, config = _ITERATIONS[codec.name]
        return Program(kind.of(inputs, weights, parse(config, task["model"]).rounds))
    network: Any = ppgn if isinstance(codec, GraphCodec) else _NETWORKS.get(codec.name)
    if network is None:
        raise BackendUnavailable("the bundle holds no program; export it again")
    return tidied(Program(network(Layers(weights), inputs, codec, task)))
