"""`train/networks/decoder.py` and its FGNN as a program for the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.decoding.codec import LARGEST_LLR, DecoderCodec
from graphkiln.runtime.native.program import Network, Program, Value
from graphkiln.runtime.tensors import Tensors


def covers(model: dict[str, Any]) -> bool:
    return not model["pairwise"]


def network(program: Program, model: dict[str, Any], codec: DecoderCodec, threads: int) -> Network:
    code = codec.code
    rounds = _Rounds(program, model, code.checks, code.bits)
    h = program.linear("read_bit", program.load(3), relu=True, bulk=False)
    word = program.linear("read_word", program.reduce(h, "sum", [code.bits], scale=1 / code.bits), bulk=False)
    h = program.edges(h, np.arange(code.bits), word, np.zeros(code.bits))
    f = f0 = program.linear("embed_bit", h, bulk=False)
    g = g0 = program.linear("embed_check", program.load(2), bulk=False)
    for layer in list(range(model["layers"])) * model["repeats"]:
        f, g = rounds.layer(f"fgnn.layers.{layer}", f, g, *((f0, g0) if model["reinject"] else (None, None)))
    program.linear("flip", f, bulk=False)
    machine = program.compile(threads, code.bits, 1)
    bit_degree, check_degree = code.scaled_degrees

    def run(items: Sequence[Tensors]) -> np.ndarray:
        llr = np.array([item["llr"] for item in items], np.float32).reshape(-1, code.bits)
        syndrome = np.array([item["syndrome"] for item in items], np.float32).reshape(-1, len(code.checks))
        magnitude = np.minimum(np.abs(llr), LARGEST_LLR)
        bits, checks = np.empty((*llr.shape, 3), np.float32), np.empty((*syndrome.shape, 2), np.float32)
        bits[..., 0], bits[..., 1] = 2 * np.log1p(magnitude) - 3, 4 * np.exp(-magnitude / 2) - 1
        bits[..., 2], checks[..., 0], checks[..., 1] = bit_degree, 2 * syndrome - 1, check_degree
        flip = machine(list(zip(bits, checks, strict=True)))
        return np.where(llr > 0, -flip, flip)

    return Network(machine, run)


class _Rounds:
    """Algorithm 1 for one factor type with a shared Q. Edges are listed by factor, and again by variable."""

    def __init__(self, program: Program, model: dict[str, Any], scopes: Sequence[Sequence[int]], variables: int):
        self.program, self.model = program, model
        self.arities, variable = [len(scope) for scope in scopes], np.concatenate(scopes)
        factor, order = np.repeat(np.arange(len(scopes)), self.arities), np.argsort(variable, kind="stable")
        self.by_factor, self.by_variable = (factor, variable), (factor[order], variable[order])
        self.degrees = np.bincount(variable, minlength=variables)

    def layer(self, name: str, f: Value, g: Value, f0: Value | None, g0: Value | None) -> tuple[Value, Value]:
        linear, reduce = self.program.linear, self.program.reduce
        m = linear(f"{name}.to_factors.0.q", self._m(f"{name}.to_factors.0", g, f, *self.by_factor))
        new = self._update(f"{name}.factor_updates.0", reduce(m, "max", self.arities, g, g0))
        m = self._m(f"{name}.to_variables.0", g if self.model["simultaneous"] else new, f, *self.by_variable)
        if self.model["aggregate"] == "sum":  # Q is linear, so it runs after the sum, on fewer rows.
            x = linear(f"{name}.to_variables.0.q", reduce(m, "sum", self.degrees), f, f0)
        else:
            x = reduce(linear(f"{name}.to_variables.0.q", m), "max", self.degrees, f, f0)
        return self._update(f"{name}.variable_update", x), new

    def _m(self, name: str, g: Value, f: Value, factor: np.ndarray, variable: np.ndarray) -> Value:
        linear = self.program.linear
        m = self.program.edges(linear(f"{name}.from_factor", g), factor, linear(f"{name}.from_variable", f), variable)
        for layer in range(self.model["depth"] - 1):
            m = linear(f"{name}.deeper.{layer}", m, relu=True)
        return m

    def _update(self, name: str, x: Value) -> Value:
        if self.model["node_mlp"]:
            x = self.program.linear(f"{name}.mlp.1", self.program.linear(f"{name}.mlp.0", x, relu=True), x)
        return self.program.layer_norm(f"{name}.norm", x)
