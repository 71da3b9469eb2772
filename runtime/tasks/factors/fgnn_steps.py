"""FGNN's layers as steps, for every task that has them. The modules of train/networks/fgnn/ are the originals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from graphkiln.runtime.tasks.factors.config import MIXTURE, Aggregate, FGNNConfig
from graphkiln.runtime.tasks.steps import Edges, Layer, LayerNorm, Linear, Outer, Reduce, Stack, Step, Steps, Table
from graphkiln.runtime.tasks.tensors import Tensors

FGNN_SETTINGS = "width", "layers", "repeats", "depth", "aggregate", "node_mlp", "reinject", "simultaneous", "pairwise"


@dataclass(frozen=True)
class Q:
    """How one factor type's Q depends on the edge. By default it is one matrix."""

    positions: int = 0  # A matrix for each.
    features: Step | None = None  # A mixture of matrices, weighted by a small MLP of these.
    shares: Step | None = None  # A mixture with these very weights.


class FactorSteps(Steps):
    """The graph is that of `edges`, from `edge_tables`. Without those, each item brings its own."""

    def __init__(self, weights: Mapping[str, np.ndarray], edges: Tensors | None = None) -> None:
        super().__init__(weights)
        self.tables: dict[str, Table] = {}  # Those in use, in order.
        self._edges = edges
        self._shares: dict[str, Step] = {}

    def linear(self, name: str, x: Step, width: int, *addends: Step, relu: bool = False, bulk: bool = True) -> Step:
        return self.add(Linear(width, (x,), (self.layer(name, x.width, width, bulk=bulk),), addends, relu))

    def fgnn(self, name: str, config: FGNNConfig, f0: Step, g0: Sequence[Step], kinds: Sequence[Q]) -> Step:
        """The variables' last features."""
        f, g, kept = f0, g0, 1 + config.reinject
        for number in list(range(config.layers)) * config.repeats:
            layer = f"{name}.layers.{number}"
            if config.pairwise:
                sent = [self._pairwise(f"{layer}.messages.{k}", own, f, k) for k, own in enumerate(g0)]
                f = self._update(f"{layer}.update", config, self.at_variables(sent, "max", *(f, f0)[:kept]))
                continue
            hidden, new = [config.width] * config.depth, []
            for k, kind in enumerate(kinds):
                m = self.m(f"{layer}.to_factors.{k}", g[k], f, k, hidden)
                x = self.at_factors(self.q(f"{layer}.to_factors.{k}", m, k, kind, f.width), k, *(g[k], g0[k])[:kept])
                new.append(self._update(f"{layer}.factor_updates.{k}", config, x))
            read = g if config.simultaneous else new
            x = self._to_variables(f"{layer}.to_variables", config, read, (f, f0)[:kept], kinds)
            f, g = self._update(f"{layer}.variable_update", config, x), new
        return f

    def m(self, name: str, g: Step, f: Step, k: int, hidden: Sequence[int]) -> Step:
        """M([g, f]) on each edge of type k."""
        g, f = self.linear(f"{name}.from_factor", g, hidden[0]), self.linear(f"{name}.from_variable", f, hidden[0])
        m: Step = self.add(Edges(hidden[0], g, f, self._table(f"ends{k}", 2)))
        for layer, width in enumerate(hidden[1:]):
            m = self.linear(f"{name}.deeper.{layer}", m, width, relu=True)
        return m

    def q(self, name: str, m: Step, k: int, kind: Q, width: int) -> Step:
        """A mixture of matrices is one wide matrix, on a copy of m for each share."""
        shares = self._mixture(f"{name}.mixture", kind.features) if kind.features else kind.shares
        if not shares and not kind.positions:
            return self.linear(f"{name}.q", m, width)
        count = shares.width if shares else kind.positions
        stack = self.weight(f"{name}.q.weight", count * width, m.width).reshape(count, width, m.width)
        layer = self.once(name, Layer(np.hstack(list(stack)) if shares else stack, None, bulk=True))
        if shares:
            return self.add(Linear(width, (self.add(Outer(count * m.width, shares, m)),), (layer,)))
        return self.add(Linear(width, (m,), (layer,), runs=self._table(f"positions{k}")))

    def at_factors(self, messages: Step, k: int, *addends: Step) -> Step:
        return self.add(Reduce(messages.width, messages, "max", self._table(f"at_factors{k}"), addends))

    def at_variables(self, messages: Sequence[Step], how: Aggregate, *addends: Step) -> Step:
        """From each type's messages."""
        x = reduce(lambda a, b: self.add(Stack(a.width, a, b)), messages)
        return self.add(Reduce(x.width, x, how, self._table("at_variables"), addends))

    def _to_variables(
        self, name: str, config: FGNNConfig, g: Sequence[Step], fs: Sequence[Step], kinds: Sequence[Q]
    ) -> Step:
        """The variables' features come first in `fs`; all of those are added to the messages."""
        ms = [self.m(f"{name}.{k}", own, fs[0], k, [config.width] * config.depth) for k, own in enumerate(g)]
        if config.aggregate == "sum" and list(kinds) == [Q()]:  # Q is linear, so it runs after the sum, on fewer rows.
            return self.linear(f"{name}.0.q", self.at_variables(ms, "sum"), config.width, *fs)
        sent = [self.q(f"{name}.{k}", ms[k], k, kind, config.width) for k, kind in enumerate(kinds)]
        return self.at_variables(sent, config.aggregate, *fs)

    def _pairwise(self, name: str, g: Step, f: Step, k: int) -> Step:
        """On each edge, the largest message from the factor's other variables."""
        width, parts = f.width, {"factor": g, "receiver": f, "sender": f}
        factor, receiver, sender = (self.linear(f"{name}.from_{part}", x, width) for part, x in parts.items())
        edge = self.add(Edges(width, factor, receiver, self._table(f"ends{k}", 2), relu=False))
        messages = self.linear(f"{name}.q", self.add(Edges(width, edge, sender, self._table(f"pairs{k}", 2))), width)
        return self.add(Reduce(width, messages, "max", self._table(f"at_edges{k}")))

    def _mixture(self, name: str, features: Step) -> Step:
        if name not in self._shares:  # It is the same in every repeat.
            hidden = self.linear(f"{name}.0", features, self.outputs_of(f"{name}.0"), relu=True, bulk=False)
            self._shares[name] = self.linear(f"{name}.1", hidden, MIXTURE, bulk=False)
        return self._shares[name]

    def _update(self, name: str, config: FGNNConfig, x: Step) -> Step:
        if config.node_mlp:
            x = self.linear(f"{name}.mlp.1", self.linear(f"{name}.mlp.0", x, x.width, relu=True), x.width, x)
        weight, bias = (self.weight(f"{name}.norm.{part}", x.width) for part in ("weight", "bias"))
        return self.add(LayerNorm(x.width, x, weight, bias))

    def _table(self, name: str, width: int = 1) -> Table:
        if name not in self.tables:
            self.tables[name] = self.add(Table(width, self._edges[name] if self._edges else None))
        return self.tables[name]
