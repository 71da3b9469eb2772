"""How much arithmetic a contender does, and how much this machine can do."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from graphkiln.runtime.backends.cpu import has_bf16
from graphkiln.runtime.backends.native.cpu.backend import NativeCpu
from graphkiln.runtime.backends.native.cpu.machine import Machine
from graphkiln.runtime.backends.native.cpu.variants import best_variant
from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.backends.static import StaticBackend
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.program.operators import Input, Linear, Op
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.tasks.tensors import TensorSpec
from graphkiln.tools.bench.contenders import Contender, Ours
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.data.batches import to_torch

_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Counter:
    """Counts the multiplications and additions of matrix products, at each item's own size: padding is no work."""

    def __init__(self, checkpoint: Checkpoint, items: Sequence[Any]) -> None:
        self.task, self.codec = checkpoint.task, checkpoint.task.codec
        self.network = checkpoint.network.frozen()  # The counter trips over a view of a weight that wants a gradient.
        self.items = [self.codec.accept(item) for item in items]
        self.counted: dict[Any, int] = {}

    def mean(self, contender: Contender) -> float:
        forms = [next(iter(self.codec.forms))] * len(self.items)
        if isinstance(contender, Ours):
            backend = contender.backend
            if isinstance(backend, NativeCpu):
                before = backend.machine.operations
                backend.answer(self.items)
                return (backend.machine.operations - before) / len(self.items)
            if isinstance(backend, StaticBackend):
                encoded = (Forms(self.codec, self.codec.encode(item)) for item in self.items)
                forms = [backend.router.choose(item, alone=True)[0].form for item in encoded]
        return float(np.mean([self._count(item, form) for item, form in zip(self.items, forms, strict=True)]))

    def _count(self, item: Any, form: str) -> int:
        inputs = to_torch(self.codec.forms[form], [self.codec.convert(self.codec.encode(item), form)])
        shapes = tuple(x.shape for x in inputs.values())
        if shapes not in self.counted:
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                self.network(self.task.with_structure(inputs))
            self.counted[shapes] = counter.get_total_flops()
        return self.counted[shapes]


@cache
def peak(device: str, precision: str, threads: int) -> float | None:
    """Operations a second in a large matrix product, by the better of PyTorch and our own kernel."""
    rates, rng = [], np.random.default_rng(0)
    if precision in _TYPES and (device == "cuda" or precision == "fp32" or (precision == "bf16" and has_bf16())):
        n = 4096 if device == "cuda" else 1024
        x = torch.from_numpy(rng.normal(size=(n, n))).to(device, _TYPES[precision])
        rates.append(2 * n**3 / _best_seconds(lambda: (x @ x)[0, 0].item()))
    if device == "cpu":
        with suppress(BackendUnavailable):
            NativeCpu.check_precision(precision)
            rows, width, layers = 96, 256, 32  # Each thread's weights and rows stay in its own cache.
            weight, spec = np.linalg.qr(rng.normal(size=(width, width)))[0], TensorSpec("float32", ("rows", width))
            y: Op = Input("x", spec.type)
            for _ in range(layers):
                y = Linear(y, weight.astype(np.float32), np.zeros(width, np.float32), bulk=True)
            machine = Machine(best_variant(), Program(y), {"x": spec}, spec, precision, threads)
            items = [{"x": rng.random((rows, width), np.float32)}] * threads
            rates.append(2 * threads * layers * rows * width**2 / _best_seconds(lambda: machine(items)))
    return max(rates, default=None)


def _best_seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < 0.25 or len(times) < 3:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
