"""PPGN as an ONNX graph with few layers, written from the list of steps.

Features are (batch, channels, ...), so the matrix product needs no transpose, and a layer's weights are the left
operand, which ONNX Runtime reads where they lie. m1 and m2 run as one product. Both forms store each weight alike, so
that the bundle holds one copy for all its files.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.export.onnx.graph import FLOAT, TYPES, Graph, described
from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks import steps as s
from graphkiln.runtime.tasks.graphs.steps import unordered_pairs
from graphkiln.runtime.tasks.tensors import Layout


def lean_graph(network: s.Network, layout: Layout, bucket: Bucket, precision: str) -> ir.Model:
    graph = (_Dense if bucket.form == "dense" else _Colours)(bucket, TYPES[precision])
    body, pools, head = s.split_at_pools(network.steps)
    names = {step: f"block{k}" for k, step in enumerate(network.blocks)}
    for step in body:
        graph.round += isinstance(step, s.Product)
        value, graph.rounds[step] = graph.translate(step), graph.round
        graph.values[step] = graph.renamed(value, names[step]) if step in names else value
    x = graph.pool(pools)
    for step in head:
        layers = step.layers[::2] + step.layers[1::2]  # The diagonal's pools come first.
        weight = graph.constant(np.vstack([layer.weight.T for layer in layers]))
        x = graph.op("Gemm", x, weight, graph.constant(_bias(layers)))
        x = graph.op("Relu", x) if step.relu else x
    graph.renamed(x, OUTPUT)

    inputs = [described(name, spec.dtype, (bucket.batch, *spec.shape(bucket.dims))) for name, spec in layout.items()]
    return graph.model("ppgn", inputs, described(OUTPUT, "float32", (bucket.batch, head[-1].width)))


def _bias(layers: Sequence[s.Layer]) -> np.ndarray:
    return sum((layer.bias for layer in layers if layer.bias is not None), np.zeros(len(layers[0].weight), np.float32))


class _Form(Graph, ABC):
    """A round ends with each matrix product. Its features are (batch, channels, *shape(round))."""

    def __init__(self, bucket: Bucket, low: int) -> None:
        super().__init__()
        self.batch, self.dims, self.n, self.low = bucket.batch, bucket.dims, bucket.dims["nodes"], low
        self.round = 0
        self.values: dict[s.Step, str] = {}
        self.rounds: dict[s.Step, int] = {}
        self.both = self.op("Mul", self.reshaped("node_mask", 1, self.n, 1), self.reshaped("node_mask", 1, 1, self.n))

    @abstractmethod
    def shape(self, t: int) -> tuple[int, int]: ...

    @abstractmethod
    def input(self, step: s.Pairs) -> str: ...

    @abstractmethod
    def product(self, step: s.Product) -> str: ...

    @abstractmethod
    def summed(self, step: s.Linear) -> str:
        """The layers' results, before any ReLU."""

    @abstractmethod
    def sums(self, x: str, *, squared: bool = False) -> str:
        """(batch, channels, 1): x (batch, channels, entries), or its square, summed over the real pairs."""

    @abstractmethod
    def cleared(self, x: str) -> str:
        """x (batch, channels, entries), with zeros in the padding."""

    @abstractmethod
    def pool(self, pools: Sequence[s.Pool]) -> str:
        """(batch, 2 channels): every block's diagonal, and then every block's rest."""

    def translate(self, step: s.Step) -> str:
        match step:
            case s.Pairs():
                return self.input(step)
            case s.Twin():
                kind = self.kind(step.layers[0])
                weight = self.weight(np.vstack([layer.weight for layer in step.layers]), kind)
                bias = np.concatenate([_bias([layer]) for layer in step.layers])
                x, groups = self.cast(self.twin_input(step.x), kind), 1 + isinstance(step.x, s.Twin)
                return self.op("Relu", self.linear(x, weight, bias, self.round, groups))
            case s.Product():
                return self.product(step)
            case s.Linear():
                return self.op("Relu", self.summed(step)) if step.relu else self.summed(step)
            case s.Standardise():
                return self.standardised(step)
        raise NotImplementedError(type(step).__name__)

    def twin_input(self, step: s.Step) -> str:
        return self.values[step]

    def linear(self, x: str, weight: str, bias: np.ndarray, t: int, groups: int = 1) -> str:
        """ONNX Runtime fuses a convolution with its bias and ReLU, but in this opset that takes no bf16."""
        width, addend = len(bias), self.constant(bias, self.types[x])
        if self.low == FLOAT:
            return self.op("Conv", x, weight, *[addend] * bool(bias.any()), group=groups)
        rows = [groups, width // groups] if groups > 1 else [width]
        weight, addend = (self.op("Reshape", each, self.constant([*rows, -1])) for each in (weight, addend))
        y = self.op("MatMul", weight, self.reshaped(x, *rows[:-1], -1, math.prod(self.shape(t))))
        return self.reshaped(self.op("Add", y, addend), width, *self.shape(t))

    def multiplied(self, left: str, right: str, scale: float) -> str:
        """A bias has made the padding non-zero, and the product would sum it."""
        mask = self.cast(self.op("Mul", self.both, self.constant(float(scale))), self.low)
        return self.op("MatMul", left, self.op("Mul", right, mask))

    def halves(self, step: s.Twin) -> list[str]:
        return list(self.op("Split", self.cast(self.values[step], self.low), axis=1, num_outputs=2, outputs=2))

    def standardised(self, step: s.Standardise) -> str:
        x = self.reshaped(self.cast(self.values[step.x], FLOAT), step.width, -1)
        nodes = self.op("ReduceSum", self.reshaped("node_mask", 1, -1), self.constant([2]))
        count = self.op("Max", self.op("Mul", nodes, nodes), self.constant(1.0))
        for _ in range(2):  # Again for the first mean's rounding, which a nearly constant channel magnifies.
            x = self.op("Sub", x, self.op("Div", self.sums(x), count))
        variance = self.op("Div", self.sums(x, squared=True), count)
        variance = self.op("Add", variance, self.constant(step.epsilon))
        scale = self.op("Div", self.op("Sqrt", variance), variance)  # NaN if that overflowed.
        y = self.op("Relu", self.cleared(x)) if step.relu else self.cleared(x)
        return self.reshaped(self.op("Mul", y, scale), step.width, *self.shape(self.round))

    def pooled(self, x: str, parts: str, pools: Sequence[s.Pool]) -> str:
        """(batch, 2, channels), from `parts` (batch, 2, entries): the pairs on the diagonal, and those off it."""
        entries = math.prod(self.shape(self.rounds[pools[0].x]))
        if pools[0].how == "max":
            away = self.where(parts, self.constant(0.0, self.types[x]), -np.inf)
            x = self.op("Add", self.reshaped(x, 1, -1, entries), self.reshaped(away, 2, 1, entries))
            x = self.cast(self.op("ReduceMax", x, self.constant([3]), keepdims=0), FLOAT)
            return self.where(self.op("ReduceMax", parts, self.constant([2])), x, 0.0)
        x = self.op("MatMul", parts, self.op("Transpose", self.reshaped(x, -1, entries), perm=[0, 2, 1]))
        if pools[0].how == "sum":
            return self.op("Mul", x, self.constant([[float(pool.scale)] for pool in pools[:2]]))
        return self.op("Div", x, self.op("Max", self.op("ReduceSum", parts, self.constant([2])), self.constant(1.0)))

    def to_pool(self, pool: s.Pool) -> str:
        return self.values[pool.x] if pool.how == "max" else self.cast(self.values[pool.x], FLOAT)

    def taken(self, x: str, index: str, channels: int, entries: int) -> str:
        """(batch, channels, entries): each channel of x at `index`."""
        index = self.op("Expand", self.reshaped(index, 1, entries), self.constant([self.batch, channels, entries]))
        return self.op("GatherElements", self.reshaped(x, channels, -1), index, axis=2)

    def where(self, counts: str, x: str, otherwise: float) -> str:
        some = self.op("Greater", counts, self.constant(0.0))
        return self.op("Where", some, x, self.constant(otherwise, self.types[x]))

    def kind(self, layer: s.Layer) -> int:
        return self.low if layer.bulk else FLOAT

    def weight(self, matrix: np.ndarray, kind: int) -> str:
        return self.constant(matrix[:, :, None, None], kind)

    def reshaped(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant([self.batch, *shape]))


class _Dense(_Form):
    """An entry is a pair. m4 is one product on its joined input, and all blocks share one pooling.

    With distances there is no colour form. The input is symmetric, so the first m1 and m2 then run on half the pairs.
    """

    halved = False

    def shape(self, t: int) -> tuple[int, int]:
        return (1, self.n * (self.n + 1) // 2) if self.halved and not t else (self.n, self.n)

    def input(self, step: s.Pairs) -> str:
        n = self.n
        x = self.taken(self.op("Transpose", "table", perm=[0, 2, 1]), "index0", step.channels, n * n)
        if step.distances:
            parts = [x, distance := self.reshaped("distance", 1, n * n)]
            if step.radial:
                logarithm = self.op("Log", self.op("Add", distance, self.constant(1e-3)))
                position = self.op(
                    "Mul", self.op("Sub", logarithm, self.constant(step.low)), self.constant(step.density)
                )
                away = self.op("Sub", position, self.constant(np.arange(step.radial, dtype=float)[:, None]))
                parts += [
                    self.op("Exp", self.op("Neg", self.op("Min", self.op("Mul", away, away), self.constant(30.0))))
                ]
            x = self.op("Concat", *parts, axis=1)
        self.halved = step.distances
        return self.where(self.both, self.reshaped(x, -1, n, n), 0.0)

    def twin_input(self, step: s.Step) -> str:
        if not (self.halved and isinstance(step, s.Pairs)):
            return self.values[step]
        return self.at(self.values[step], unordered_pairs(self.n)[0][None], step.width)

    def product(self, step: s.Product) -> str:
        left, right = self.halves(step.x)
        if self.halved and self.round == 1:
            left, right = (self.at(x, unordered_pairs(self.n)[1], step.width) for x in (left, right))
        return self.multiplied(left, right, step.scale)

    def at(self, x: str, index: np.ndarray, channels: int) -> str:
        every = self.op("Expand", self.constant(index.astype(np.int32)), self.constant([self.batch, *index.shape]))
        return self.reshaped(self.taken(x, every, channels, index.size), channels, *index.shape)

    def summed(self, step: s.Linear) -> str:
        """In a lower precision, the layer that reads the input stays apart, in fp32."""
        parts = []
        for kind in dict.fromkeys(map(self.kind, step.layers)):
            own = [(x, layer) for x, layer in zip(step.inputs, step.layers, strict=True) if self.kind(layer) == kind]
            joined = self.op("Concat", *(self.cast(self.values[x], kind) for x, _ in own), axis=1)
            weight = self.op("Concat", *(self.weight(layer.weight, kind) for _, layer in own), axis=1)
            parts.append(self.cast(self.linear(joined, weight, _bias([layer for _, layer in own]), 1), self.low))
        return self.op("Add", *parts) if len(parts) > 1 else parts[0]

    def sums(self, x: str, *, squared: bool = False) -> str:
        """TensorRT fuses a ReduceSum with its neighbours, and makes a product with the mask two layers of its own.

        Along the last axis ONNX Runtime adds as it does in that product. Along another it drifts on large graphs.
        """
        terms = self.op("Mul", self.cleared(x), self.cleared(x)) if squared else self.cleared(x)
        return self.op("ReduceSum", terms, self.constant([2]))

    def cleared(self, x: str) -> str:
        return self.op("Mul", x, self.reshaped(self.both, 1, -1))

    def pool(self, pools: Sequence[s.Pool]) -> str:
        nodes = np.arange(self.n, dtype=float)
        same = self.op("Cast", self.op("Equal", self.constant(nodes[:, None]), self.constant(nodes)), to=FLOAT)
        halves = self.op("Concat", same, self.op("Sub", self.constant(1.0), same), axis=0)
        parts = self.op("Mul", self.both, self.op("Reshape", halves, self.constant([2, self.n, self.n])))
        x = self.op("Concat", *map(self.to_pool, pools[::2]), axis=1)
        return self.reshaped(self.pooled(x, self.reshaped(parts, 2, -1), pools), -1)


class _Colours(_Form):
    """An entry is a colour class. Whatever the padding holds, it looks up the first entry, which is real."""

    def shape(self, t: int) -> tuple[int, int]:
        return 1, self.dims[f"rows{t}"]

    def input(self, step: s.Pairs) -> str:
        return self.reshaped(self.op("Transpose", "table", perm=[0, 2, 1]), step.width, *self.shape(0))

    def product(self, step: s.Product) -> str:
        n, index = self.n, self.or_first(self.reshaped(self.both, self.n, self.n), f"index{self.round - 1}")
        left, right = (self.reshaped(self.taken(x, index, step.width, n * n), -1, n, n) for x in self.halves(step.x))
        pair = self.op("Add", self.op("Mul", self.picked(0), self.constant(np.int32(n))), self.picked(1))
        return self.for_each_colour(self.multiplied(left, right, step.scale), pair, step.width)

    def summed(self, step: s.Linear) -> str:
        """A layer on the block's input runs on its fewer colours."""
        parts = []
        for x, layer in zip(step.inputs, step.layers, strict=True):
            kind, t = self.kind(layer), self.rounds[x]
            y = self.linear(self.cast(self.values[x], kind), self.weight(layer.weight, kind), _bias([layer]), t)
            y = self.cast(y, self.low)
            parts.append(y if t == self.round else self.for_each_colour(y, self.picked(2), step.width))
        return self.op("Add", *parts)

    def counts(self) -> str:
        """(batch, entries, 1): how many real pairs each of this round's entries stands for."""
        return self.op("ReduceSum", f"size{self.round}", self.constant([2]))

    def sums(self, x: str, *, squared: bool = False) -> str:
        return self.op("MatMul", self.op("Mul", x, x) if squared else x, self.counts())

    def cleared(self, x: str) -> str:
        return self.where(self.reshaped(self.counts(), 1, -1), x, 0.0)

    def pool(self, pools: Sequence[s.Pool]) -> str:
        each = [
            self.pooled(self.to_pool(on), self.op("Transpose", f"size{self.rounds[on.x]}", perm=[0, 2, 1]), (on, off))
            for on, off in zip(pools[::2], pools[1::2], strict=True)
        ]
        return self.reshaped(self.op("Concat", *each, axis=2), -1)

    def picked(self, column: int) -> str:
        pick = self.or_first(self.counts(), f"pick{self.round}")
        return self.op("Gather", pick, self.constant(column), axis=2)

    def or_first(self, counts: str, index: str) -> str:
        return self.op("Where", self.op("Greater", counts, self.constant(0.0)), index, self.constant(np.int32(0)))

    def for_each_colour(self, x: str, index: str, channels: int) -> str:
        shape = self.shape(self.round)
        return self.reshaped(self.taken(x, index, channels, shape[1]), channels, *shape)
