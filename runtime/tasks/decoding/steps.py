"""The decoder and its FGNN as a list of steps. The PyTorch module of that name is the original."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.runtime.tasks.decoding.code import Code
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.steps import Edges, LayerNorm, Linear, Load, Network, Reduce, Step, Steps, require_known
from graphkiln.runtime.tasks.tensors import Tensors

# A larger LLR says nothing more, and would lie outside all that the network has seen.
LARGEST_LLR = 100.0

_SETTINGS = "width", "layers", "repeats", "depth", "aggregate", "node_mlp", "reinject", "simultaneous"


def decoder(config: FGNNConfig, weights: Mapping[str, np.ndarray], code: Code) -> Network:
    require_known(config, _SETTINGS)
    steps, width = _Rounds(weights, config, code.checks, code.bits), config.width
    h: Step = steps.linear("read_bit", steps.add(Load(3)), relu=True, bulk=False)
    word = steps.linear("read_word", steps.add(Reduce(width, h, "sum", [code.bits], scale=1 / code.bits)), bulk=False)
    h = steps.add(Edges(width, h, np.arange(code.bits), word, np.zeros(code.bits)))
    f = f0 = steps.linear("embed_bit", h, bulk=False)
    g = g0 = steps.linear("embed_check", steps.add(Load(2)), bulk=False)
    for layer in list(range(config.layers)) * config.repeats:
        f, g = steps.round(f"fgnn.layers.{layer}", (f, f0)[: 1 + config.reinject], (g, g0)[: 1 + config.reinject])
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


class _Rounds(Steps):
    """Algorithm 1 for one factor type with a shared Q. Edges are listed by factor, and again by variable."""

    def __init__(
        self, weights: Mapping[str, np.ndarray], config: FGNNConfig, scopes: Sequence[Sequence[int]], variables: int
    ) -> None:
        super().__init__(weights)
        self.config, self.width = config, config.width
        self.arities, variable = [len(scope) for scope in scopes], np.concatenate(scopes)
        factor, order = np.repeat(np.arange(len(scopes)), self.arities), np.argsort(variable, kind="stable")
        self.by_factor, self.by_variable = (factor, variable), (factor[order], variable[order])
        self.degrees = np.bincount(variable, minlength=variables)

    def linear(self, name: str, x: Step, *addends: Step, relu: bool = False, bulk: bool = True) -> Step:
        return self.add(Linear(self.width, (x,), (self.layer(name, x.width, self.width, bulk=bulk),), addends, relu))

    def round(self, name: str, fs: tuple[Step, ...], gs: tuple[Step, ...]) -> tuple[Step, Step]:
        """The variables' and the factors' features come first in `fs` and `gs`; all are added to the messages."""
        m = self.linear(f"{name}.to_factors.0.q", self._m(f"{name}.to_factors.0", gs[0], fs[0], *self.by_factor))
        new = self._update(f"{name}.factor_updates.0", self.add(Reduce(self.width, m, "max", self.arities, gs)))
        m = self._m(f"{name}.to_variables.0", gs[0] if self.config.simultaneous else new, fs[0], *self.by_variable)
        if self.config.aggregate == "sum":  # Q is linear, so it runs after the sum, on fewer rows.
            x = self.linear(f"{name}.to_variables.0.q", self.add(Reduce(self.width, m, "sum", self.degrees)), *fs)
        else:
            x = self.add(Reduce(self.width, self.linear(f"{name}.to_variables.0.q", m), "max", self.degrees, fs))
        return self._update(f"{name}.variable_update", x), new

    def _m(self, name: str, g: Step, f: Step, factor: np.ndarray, variable: np.ndarray) -> Step:
        g, f = self.linear(f"{name}.from_factor", g), self.linear(f"{name}.from_variable", f)
        m: Step = self.add(Edges(self.width, g, factor, f, variable))
        for layer in range(self.config.depth - 1):
            m = self.linear(f"{name}.deeper.{layer}", m, relu=True)
        return m

    def _update(self, name: str, x: Step) -> Step:
        if self.config.node_mlp:
            x = self.linear(f"{name}.mlp.1", self.linear(f"{name}.mlp.0", x, relu=True), x)
        weight, bias = (self.weight(f"{name}.norm.{part}", self.width) for part in ("weight", "bias"))
        return self.add(LayerNorm(self.width, x, weight, bias))
