"""The operator Decode as an ONNX graph.

The graph is static, so every round is computed, and a word whose checks hold keeps its messages. A trace would take
minutes to give the same. As in the original, a word is a column. It is fp32 in every precision.
A round's constants have the rank of what they meet: at batch 1, ONNX Runtime applies a scalar one row at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphkiln.export.onnx.graph import FLOAT, Graph, described
from graphkiln.runtime.items.llr_scale import INFINITE, SATURATED
from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks.decoding.config import CERTAIN, LARGEST_MESSAGE
from graphkiln.runtime.tasks.decoding.rounds import Layer, Rounds

BLOCKS = ("block0",)  # The priors.


def decoder_graph(decode: Rounds, bucket: Bucket) -> ir.Model:
    batch, slots = bucket.batch, decode.tanner.slots
    graph = _Graph(decode, batch)
    op = graph.op
    prior = op("Transpose", priors := graph.channel("llr"))
    prior = op("Concat", prior, np.full((1, batch), -CERTAIN), axis=0)
    messages, only = op("Transpose", "messages"), op("Transpose", "only")
    for number in range(1, decode.rounds + 1):
        at_checks = op("Gather", graph.beliefs(prior, messages), decode.tanner.bit)
        chosen = op("Equal", op("Mul", only, op("Sub", only, float(number))), 0.0)  # It is 0, or this round's number.
        running = op("And", graph.broken(at_checks), chosen)
        q = op("Sub", at_checks, messages)
        messages = op("Where", running, graph.corrected(graph.tanh_rule(q), messages, q), messages)
    answer = op("Transpose", op("Slice", graph.beliefs(prior, messages), [0], [decode.width], [0]))

    sizes = {"llr": decode.width, "messages": slots, "only": 1, OUTPUT: decode.width}
    *inputs, output = (described(name, "float32", (batch, size)) for name, size in sizes.items())
    return graph.model("decoder", inputs, output, {BLOCKS[0]: priors, OUTPUT: answer})


class _Graph(Graph):
    def __init__(self, decode: Rounds, batch: int) -> None:
        super().__init__()
        self.decode, self.tanner, self.batch = decode, decode.tanner, batch

    def channel(self, llr: str) -> str:
        op, decode = self.op, self.decode

        def total(x: str) -> str:
            """In two steps, since ONNX Runtime adds in one run, which drifts on a long code."""
            runs = next(k for k in range(int(decode.width**0.5), 0, -1) if decode.width % k == 0)
            parts = op("Reshape", x, [self.batch, runs, decode.width // runs, -1])
            return op("ReduceSum", op("ReduceSum", parts, [2], keepdims=0), [1])

        def one_if(operator: str, *inputs: Any) -> str:
            return op("Cast", op(operator, *inputs), to=FLOAT)

        def linear(layer: Layer, x: str) -> str:
            y = op("MatMul", x, layer.weight.T)
            return y if layer.bias is None else op("Add", y, layer.bias)

        llr = op("Unsqueeze", llr, [2])  # (B, bits, 1)
        size = op("Min", op("Abs", llr), SATURATED)
        top = op("ReduceMax", size, [1])
        at_top = one_if("Equal", size, top)
        clipped = op("Mul", at_top, one_if("Or", op("Greater", total(at_top), 1.0), op("Equal", top, SATURATED)))
        noisy = op("Mul", op("Sub", 1.0, clipped), one_if("Greater", size, 0.0))
        count = op("Add", total(noisy), 1e-3)
        mean = op("Max", op("Div", op("Add", total(op("Mul", noisy, size)), op("Mul", top, 1e-3)), count), 1e-20)
        relative, level = op("Min", op("Div", size, mean), 100.0), op("Clip", op("Log", mean), -3.0, 5.0)
        whole = one_if("Equal", op("ReduceMax", op("Sub", size, op("Floor", size)), [1]), 0.0)

        x = op("Sub", op("Mul", op("Log", op("Add", relative, 1.0)), 2.0), 1.4)
        h = op("Relu", linear(decode.read_bit, op("Concat", x, clipped, axis=2)))
        pooled = op("Sqrt", op("Add", op("Div", total(op("Mul", noisy, h)), count), 0.01))
        facts = [op("Sub", level, 1.5), whole, op("Mul", total(clipped), 4 / decode.width)]
        facts.append(op("Div", 8.0, op("Sqrt", op("Add", count, 16.0))))
        word = op("Concat", op("Sub", op("Mul", pooled, 4.0), 2.0), *facts, axis=2)
        word = linear(decode.read_word[1], op("Relu", linear(decode.read_word[0], word)))
        gain = linear(decode.gain, op("Relu", op("Add", linear(decode.mix, h), word)))
        prior = op("Min", op("Mul", relative, op("Exp", op("Min", op("Add", level, gain), 10.0))), SATURATED)
        prior = op("Where", op("Less", op("Abs", llr), INFINITE), prior, CERTAIN)
        return op("Squeeze", op("Mul", op("Neg", self.signs(llr)), prior), [2])

    def beliefs(self, prior: str, messages: str) -> str:
        op = self.op
        padded = op("Concat", messages, np.zeros((1, self.batch)), axis=0)
        sums = [op("ReduceSum", op("Gather", padded, table), [0], keepdims=0) for table in self.tanner.bits]
        return op("Add", prior, op("Gather", op("Concat", *sums, axis=0), self.tanner.column))

    def broken(self, at_checks: str) -> str:
        op = self.op
        signs = [op("ReduceProd", part, [0], keepdims=0) for part in self.by_check(self.signs(at_checks))]
        return op("Less", op("ReduceMin", op("Concat", *signs, axis=0), [0]), 0.0)

    def tanh_rule(self, q: str) -> str:
        op, parts = self.op, []
        halves = op("Atanh", op("Exp", op("Neg", op("Clip", op("Abs", q), 1e-6, 60.0))))
        for x, sign in zip(self.by_check(halves), self.by_check(self.signs(q)), strict=True):
            others = op("Add", *(op("CumSum", x, 0, exclusive=1, reverse=reverse) for reverse in (0, 1)))
            size = op("Max", op("Log", op("Tanh", op("Max", others, [[[1e-12]]]))), [[[-LARGEST_MESSAGE]]])
            part = op("Mul", op("Mul", sign, op("ReduceProd", sign, [0])), size)
            parts.append(op("Reshape", part, [-1, self.batch]))
        return op("Concat", *parts, axis=0)

    def corrected(self, new: str, old: str, q: str) -> str:
        """Here a feature is a row, so that the layers run along whole rows."""
        op, (first, second) = self.op, self.decode.correction
        loopiness = np.repeat(self.tanner.loopiness, self.batch)[None]
        u, v, w = (op("Softsign", op("Mul", op("Reshape", x, [1, -1]), 0.5)) for x in (new, old, q))
        features = [op("Abs", u), op("Abs", v), op("Abs", w), op("Mul", u, v), op("Mul", u, w), loopiness]
        h = op("Relu", op("Gemm", first.weight, op("Concat", *features, axis=0), np.c_[first.bias]))
        both = op("Mul", op("Softsign", op("Gemm", second.weight, h, np.c_[second.bias])), loopiness)
        scale, damping = self.split(op("Reshape", both, [-1, self.batch]), [self.tanner.slots] * 2)
        new = op("Add", new, op("Mul", scale, new))
        return op("Clip", op("Add", new, op("Mul", damping, op("Sub", old, new))), -LARGEST_MESSAGE, LARGEST_MESSAGE)

    def signs(self, llr: str) -> str:
        op = self.op
        return op("Sub", [[1.0]], op("Mul", op("Cast", op("Greater", llr, [[0.0]]), to=FLOAT), [[2.0]]))

    def by_check(self, x: str) -> list[str]:
        tables = self.tanner.checks
        parts = self.split(x, [table.size for table in tables])
        return [self.op("Reshape", part, [*table.shape, -1]) for part, table in zip(parts, tables, strict=True)]

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        ends = np.cumsum(sizes).tolist()
        runs = zip(sizes, ends, strict=True)
        return [x] if len(sizes) == 1 else [self.op("Slice", x, [end - size], [end], [0]) for size, end in runs]
