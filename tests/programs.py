"""Seeded random programs, and each backend on a program with no bundle around it."""

from types import SimpleNamespace

import numpy as np
import pytest

from graphkiln.export.onnx.writers import lean_writer
from graphkiln.runtime import FactorGraph
from graphkiln.runtime.backends.native.cpu.machine import Machine
from graphkiln.runtime.backends.native.cpu.variants import best_variant
from graphkiln.runtime.backends.onnxruntime.emulation import emulated
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.functions import FUNCTIONS
from graphkiln.runtime.program.interpreter import interpret
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Type, is_fixed, rows_of
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import cover, dims_of, pad
from stock import NETWORKS

NODES, PAIRS, TRIPLES = ("nodes",), ("nodes",) * 2, ("nodes",) * 3
TASKS = "ppgn", "nodes, max", "pairs", "distances", "labeller", "motion"


def by_the_interpreter(program, codec, items):
    fed = (codec.for_a_program(item, codec.program_inputs) for item in items)
    values = (interpret(program, each, dims_of(codec.program_inputs, each)) for each in fed)
    return [each[program.output] for each in values]


def on_the_cpu(program, codec, kernels=None, threads=1, precision="fp32"):
    def run(items):
        return run.machine([codec.for_a_program(item, run.machine.wanted) for item in items])

    run.machine = Machine(kernels or best_variant(), program, codec.program_inputs, codec.output, precision, threads)
    return run


def in_onnx(program, codec, form, items, precision="fp32"):
    """In a batch with room to spare along every axis. None if the writer declines it."""
    layout, items = codec.forms[form], [codec.convert(item, form) for item in items]
    sizes = [dims_of(layout, item) for item in items]
    bucket = Bucket(form, len(items) + (len(items) > 1), {axis: n + 2 for axis, n in cover(sizes).items()}, 0)
    if not (writer := lean_writer(program, codec, bucket, precision)):
        return None
    session = ort.InferenceSession(emulated(writer.write(bucket)), providers=["CPUExecutionProvider"])
    [padded] = session.run(None, pad(layout, items, bucket.dims, bucket.batch))
    return [codec.output.unpadded(row, bucket.dims, own) for row, own in zip(padded, sizes, strict=False)]


def as_a_bundle(program, codec, largest):
    """All of one that native-cuda reads."""
    return SimpleNamespace(
        codec=codec, largest=largest, program=lambda: program, manifest=SimpleNamespace(buckets=(), smallest={})
    )


def on_the_gpu_kernels(program, codec, items):
    """Their source, run on NumPy."""
    pytest.importorskip("triton")
    from graphkiln.runtime.backends.native.cuda.interpreter import Interpreted

    largest = cover([dims_of(next(iter(codec.forms.values())), item) for item in items])
    return Interpreted(as_a_bundle(program, codec, largest), "fp32", 1).run_encoded(items)


def random_program(seed):
    """A program, its task's codec, and encoded items."""
    task, items = NETWORKS[TASKS[seed % len(TASKS)]]()
    codec = task.codec
    # A factor type that an item lacks has one row of padding, which a network masks and a random program would not.
    items = [item for item in items if not isinstance(item, FactorGraph) or len(item.factors) == len(codec.types)]
    program = _Drawing(np.random.default_rng(seed), codec).program()
    return program, codec, [codec.encode(codec.accept(item)) for item in items]


class _Drawing:
    """Every value that it draws reaches the output, and stays near the size of 1."""

    def __init__(self, rng, codec):
        self.rng, self.output = rng, codec.output.type
        inputs = {name: o.Input(name, spec.type) for name, spec in codec.program_inputs.items()}
        self.indices, self.rules = [], [self.linear] * 3 + [self.pointwise] * 3 + [self.layer_norm, self.pick]
        self.rules += [self.join, self.reduce, self.standardise, self.spread, self.dot, self.softmax, self.mix]
        if "index0" in inputs:
            self.values = [o.Gather(inputs["table"], inputs["index0"]), o.Diagonal("nodes")]
            self.values += [inputs["distance"]] if "distance" in inputs else []
            self.rules += [self.product, self.product, self.spread, self.triangle, self.lookup]
        elif "poses" in inputs:
            self.values = [o.Reshape(inputs["poses"], Type((6, 5), 6))]
            self.rules += [self.reshape, self.gather, self.scatter, self.stack]
        else:
            self.values = [inputs[name] for name in ("variable_features", "features0", "features2", "edge_rows2")]
            self.indices = [inputs[f"edge_{end}{k}"] for end in ("variable", "factor") for k in (0, 2)]
            self.rules += [self.gather, self.scatter] * 2

    def program(self):
        for _ in range(self.rng.integers(4, 16)):
            self.values.append(self.one_of(self.rules)(self.one_of(self.values[-5:] + self.values)))
        read = {x for op in Program(o.Join(tuple(map(self.pooled, self.values)))).ops for x in op.operands if op.axes}
        ends = [self.to(x, self.output.axes) for x in self.values if x not in read or x is self.values[-1]]
        return Program(self.layer(o.Join(tuple(ends)), self.output.width))

    def one_of(self, choices):
        return choices[self.rng.integers(len(choices))]

    def weights(self, *shape):
        return self.rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)

    def layer(self, x, width, **more):
        weight = self.weights(width, x.width // more.get("groups", 1))
        return o.Linear(x, weight, self.weights(width), bulk=self.rng.random() < 0.5, **more)

    def pooled(self, x):
        return o.Reduce(x, self.one_of(["max", "mean"])) if x.axes else x

    def to(self, x, axes):
        if x.axes == axes:
            return x
        if (x.axes, axes) == (PAIRS, NODES):
            return o.Reduce(x, "mean", (self.one_of([0, 1]),))
        if (x.axes, axes) == (NODES, PAIRS):
            return o.Spread(x, axes, (self.one_of([0, 1]),))
        return o.Spread(self.pooled(x), axes) if axes else self.pooled(x)

    def other(self, axes, width):
        """Often one that is read elsewhere too."""
        x = self.to(self.one_of([x for x in self.values if x.axes == axes] * 3 + self.values), axes)
        return x if x.width == width else self.layer(x, width)

    def partner(self, x):
        axes, width = self.one_of([x.axes, x.axes, ()]), self.one_of([x.width, x.width, 1])
        if self.rng.random() < 0.3:
            return o.constant(self.one_of([self.weights(width), self.weights(width), np.zeros(1), np.ones(width)]))
        return self.other(axes, width)

    def counts(self, x, most=1):
        width = self.one_of([1, most])
        return self.one_of([None, o.apply("greater", self.other(x.axes, width), 0.123)])

    def index(self, axes, indexes):
        return o.Constant(self.rng.integers(rows_of(indexes), size=(*axes, 1), dtype=np.int32), indexes)

    def linear(self, x):
        groups = self.one_of([1, 1, 2 - x.width % 2])
        width = groups * self.one_of([1, 3, 8, 16, 21])
        addends = tuple(self.other(self.one_of([x.axes, x.axes, ()]), width) for _ in range(self.one_of([0, 0, 1, 2])))
        more = {"addends": addends, "relu": self.rng.random() < 0.5, "groups": groups}
        if self.rng.random() < 0.3:  # Two chains side by side, as m1 and m2 are.
            chains = (self.layer(self.layer(x, width, relu=True).changed(bulk=False), width) for _ in range(2))
            return o.apply("multiply", *chains)
        return self.layer(x, width, **more)

    def stack(self, x):
        return o.Linear(x, self.weights(3, 5, x.width), self.weights(3, 5), by=self.index(x.axes, (3,)))

    def pointwise(self, x):
        function = self.one_of([*FUNCTIONS, "add", "multiply", "relu"])
        if function in ("sqrt", "log", "log1p", "divide"):
            positive = o.apply("add", o.apply("abs", x), -0.4 if function == "log1p" else 0.5)
            return o.apply(function, *[self.partner(x)] * (function == "divide"), positive)
        if function in ("greater", "equal"):  # Rounding must not decide it.
            return o.apply(function, o.apply("maximum", x, 0.37) if function == "equal" else x, 0.37)
        if function == "floor":
            return o.apply(function, o.apply("add", x, 0.317))
        if function == "where":
            return o.apply(function, o.apply("greater", x, 0.21), self.partner(x), self.partner(x))
        xs = [o.apply("tanh", x) if function == "exp" else x, self.partner(x)][: FUNCTIONS[function].arity]
        return o.apply(function, *xs[:: self.one_of([1, -1])])

    def layer_norm(self, x):
        return o.LayerNorm(x, 1 + self.weights(x.width), self.weights(x.width), 0.1)

    def pick(self, x):
        start = self.rng.integers(x.width)
        return o.pick(x, self.one_of([range(start, x.width), range(start + 1), self.rng.integers(x.width, size=5)]))

    def join(self, x):
        return o.Join((x, *(self.other(x.axes, self.one_of([2, 16])) for _ in range(self.one_of([1, 2])))))

    def reduce(self, x):
        keep = tuple(k for k in range(len(x.axes)) if self.rng.random() < 0.3)
        counts = o.Diagonal("nodes") if x.axes == PAIRS and self.rng.random() < 0.4 else self.counts(x, 2)
        y = o.Reduce(x, how := self.one_of(["max", "sum", "mean"]), keep, counts)
        return o.apply("multiply", y, 0.1) if how == "sum" else y

    def standardise(self, x):
        return o.Standardise(x, 0.1, self.counts(x))

    def spread(self, x):
        if x.axes == PAIRS:
            return self.one_of([o.Spread(x, PAIRS, (1, 0)), o.Spread(x, NODES, (0, 0))])
        if is_fixed(x.axes) and 0 < len(x.axes) < 3:
            return o.Spread(x, (*x.axes[::-1], 2), tuple(range(len(x.axes)))[::-1])
        return self.to(x, self.one_of(self.values).axes)

    def product(self, x):
        return o.Product(self.to(x, PAIRS), self.other(PAIRS, x.width), 0.25)

    def share(self, x):
        return self.one_of([count for count in (1, 2, 3, 4, 8, x.width) if x.width % count == 0])

    def some_axes(self, x):
        return tuple(k for k in range(len(x.axes)) if self.rng.random() < 0.5)

    def dot(self, x):
        return o.apply("tanh", o.Dot(x, self.other(x.axes, x.width), self.share(x)))

    def softmax(self, x):
        return o.Softmax(x, self.some_axes(x))

    def mix(self, x):
        return o.apply("multiply", o.Mix(self.other(x.axes, self.share(x)), x, self.some_axes(x)), 0.1)

    def triangle(self, x):
        def on_triples(width):
            axes = self.one_of([PAIRS, PAIRS, NODES])
            return o.Spread(self.other(axes, width), TRIPLES, tuple(self.rng.permutation(3)[: len(axes)].tolist()))

        width, keeps = self.one_of([6, 16, 32, 64]), [(0, 1), (0, 2), (1, 2)]
        scores = o.Dot(on_triples(width), on_triples(width), self.one_of([1, 2, width // 2]))
        weights = o.Softmax(o.apply("tanh", o.apply("add", scores, on_triples(1))), keep := self.one_of(keeps))
        if self.rng.random() < 0.3:
            return o.Reduce(weights, self.one_of(["max", "mean"]), keep)
        return o.Mix(weights, on_triples(width), self.one_of([keep] * 4 + keeps))

    def lookup(self, x):
        halves = o.Index(o.apply("floor", o.apply("multiply", o.Position("nodes"), 0.5)), "nodes")
        if self.rng.random() < 0.5:
            return o.Scatter(self.to(x, NODES), halves, self.one_of(["max", "sum"]))
        return o.Gather(self.to(x, PAIRS), o.Index(o.Position("nodes"), "nodes", halves))

    def reshape(self, x):
        if x.axes and x.axes[-1] * x.width < 100:
            return o.Reshape(x, Type(x.axes[:-1], x.axes[-1] * x.width))
        return o.Reshape(x, Type((*x.axes, 2), x.width // 2)) if x.width % 2 == 0 and len(x.axes) < 3 else x

    def gather(self, x):
        index = self.one_of(self.indices) if self.indices else self.index((7,), x.axes)
        return o.Gather(self.to(x, index.type.indexes), index)

    def scatter(self, x):
        index = self.one_of(self.indices) if self.indices else self.index(x.axes, (4,))
        return o.Scatter(self.to(x, index.axes), index, self.one_of(["max", "sum"]), self.one_of([0.0, -1.0]))
