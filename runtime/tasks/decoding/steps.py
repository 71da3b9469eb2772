"""The decoder and its FGNN as a list of steps. The PyTorch module of that name is the original."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.runtime.tasks.decoding.code import Code
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.factors.edges import edge_tables, grouped
from graphkiln.runtime.tasks.factors.fgnn_steps import FGNN_SETTINGS, FactorSteps, Q
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.runtime.tasks.steps import Edges, Linear, Load, Network, Reduce, Table, require_known
from graphkiln.runtime.tasks.tensors import Tensors

# A larger LLR says nothing more, and would lie outside all that the network has seen.
LARGEST_LLR = 100.0


def decoder(config: FGNNConfig, weights: Mapping[str, np.ndarray], code: Code) -> Network:
    require_known(config, FGNN_SETTINGS)
    edges = edge_tables([factor_tables(code.checks, code.bits)], pairwise=config.pairwise)
    steps, width, bits = FactorSteps(weights, edges), config.width, np.arange(code.bits)
    h = steps.linear("read_bit", steps.add(Load(3)), width, relu=True, bulk=False)
    whole = steps.add(Table(1, grouped(0 * bits, 1)))
    word = steps.linear("read_word", steps.add(Reduce(width, h, "sum", whole, scale=1 / code.bits)), width, bulk=False)
    h = steps.add(Edges(width, h, word, steps.add(Table(2, np.column_stack([bits, 0 * bits])))))
    f = steps.linear("embed_bit", h, width, bulk=False)
    g = steps.linear("embed_check", steps.add(Load(2)), width, bulk=False)
    f = steps.fgnn("fgnn", config, f, [g], [Q()])
    steps.add(Linear(1, (f,), (steps.layer("flip", width, 1, bulk=False),)))
    bit_degree, check_degree = code.scaled_degrees

    def inputs(items: Sequence[Tensors]) -> list[tuple[np.ndarray, np.ndarray]]:
        llr, syndrome = (np.array([item[name] for item in items], np.float32) for name in ("llr", "syndrome"))
        magnitude = np.minimum(np.abs(llr), LARGEST_LLR)
        bits, checks = np.empty((*llr.shape, 3), np.float32), np.empty((*syndrome.shape, 2), np.float32)
        bits[..., 0], bits[..., 1] = 2 * np.log1p(magnitude) - 3, 4 * np.exp(-magnitude / 2) - 1
        bits[..., 2], checks[..., 0], checks[..., 1] = bit_degree, 2 * syndrome - 1, check_degree
        return list(zip(bits, checks, strict=True))

    def outputs(items: Sequence[Tensors], flip: np.ndarray) -> np.ndarray:
        return np.where(np.array([item["llr"] for item in items], np.float32) > 0, -flip, flip)

    return Network(steps, code.bits, inputs, outputs)
