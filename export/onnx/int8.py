"""Quantises the bulk layers, which are the large linear ones, to int8 for the ONNX files.

The files use symmetric QuantizeLinear and DequantizeLinear (Q/DQ). They are fitted on up to 128 of the user's items,
and on the edge cases made from those:

- Each input channel has its own range, and each output's weights have their own scale.
- Weights are rounded so that correlated inputs make up for each other's error (GPTQ).
- While the mean error is over 1% of the outputs' spread, the layer that causes most of it stays in fp32. At least half
  of the bulk layers go to int8.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from graphkiln.export.trials import interpreted, program_inputs
from graphkiln.runtime.parity.comparison import measure_spread, spread_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.interpreter import interpret
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.original import Original

T = TypeVar("T")

_WEIGHT_LIMIT = 63  # 7 bits: on a CPU without VNNI, products of two full 8-bit values saturate.
_HEADROOM = 1.25  # A channel's range is this many times the range that was seen.
_NARROWEST = 1 / 16  # The least range, as a share of the widest. Other data may use a channel that is idle here.
_DAMPING = 1e-3
_CALIBRATED_CASES, _TRIED_CASES, _ROWS_A_CALL = 128, 32, 128
_AIM = 0.01  # The mean error to aim for, in units of the spread. Parity allows twice that without labels.


@dataclass
class _Inputs:
    """What a layer has read: each channel's range, which includes 0, and the sum of x x^T over some rows."""

    low: Tensor
    high: Tensor
    moments: Tensor

    @classmethod
    def none(cls, width: int) -> Self:
        return cls(torch.zeros(width), torch.zeros(width), torch.zeros(width, width).double())

    def add(self, x: Tensor, rng: np.random.Generator) -> None:
        if len(x := x.reshape(-1, len(self.low))):
            self.low, self.high = self.low.minimum(x.amin(0)), self.high.maximum(x.amax(0))
            some = x[rng.permutation(len(x))[:_ROWS_A_CALL]].double()
            self.moments.addmm_(some.T, some)


class Int8Linear(nn.Module):
    """Symmetric Q/DQ, as TensorRT requires, with a scale for each output.

    Q/DQ has one scale for a whole input. So each channel is first moved onto all 256 values, and the weights and the
    bias undo that.
    """

    def __init__(self, layer: Any, seen: _Inputs) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        low = _HEADROOM * seen.low.clamp(max=_NARROWEST * seen.low.min()).double()
        high = _HEADROOM * seen.high.clamp(min=_NARROWEST * seen.high.max()).double()
        step = (high - low).clamp(min=1e-20) / 255
        shift = (-low / step).round() - 128  # A whole number, so that 0 stays exact.
        weight = layer.weight * step
        scale = weight.abs().amax(1).clamp(min=1e-30) / _WEIGHT_LIMIT
        whole = _rounded(weight / scale[:, None], seen.moments / step / step[:, None])
        offset = -scale * (whole @ shift) + (0 if layer.bias is None else layer.bias)
        self.factor, self.shift = nn.Buffer((1 / step).float()), nn.Buffer(shift.float())
        self.whole, self.offset = nn.Buffer(whole.T.to(torch.int8).contiguous()), nn.Buffer(offset.float())
        self.scale, self.zeros = nn.Buffer(scale.float()), nn.Buffer(torch.zeros_like(scale, dtype=torch.int8))
        self.one, self.zero = nn.Buffer(torch.tensor(1.0)), nn.Buffer(torch.tensor(0, dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.factor + self.shift
        if not torch.compiler.is_exporting():
            return x.round().clamp(-128, 127) @ self.whole.float() * self.scale + self.offset
        x = _onnx("QuantizeLinear", torch.int8, x, self.one, self.zero)
        x = _onnx("DequantizeLinear", torch.float32, x, self.one, self.zero)
        return x @ _onnx("DequantizeLinear", torch.float32, self.whole, self.scale, self.zeros, axis=1) + self.offset


def _onnx(operator: str, dtype: torch.dtype, *inputs: Tensor, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(operator, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


def _rounded(weight: Tensor, moments: Tensor) -> Tensor:
    """One input's weights at a time, while the later inputs make up for the error as far as they are correlated.

    That is GPTQ: Frantar, Ashkboos, Hoefler and Alistarh, ICLR 2023.
    """
    damping = (_DAMPING * moments.diag().mean()).clamp(min=1e-20) * torch.eye(len(moments), dtype=moments.dtype)
    later = torch.linalg.cholesky(torch.linalg.inv(moments + damping), upper=True)
    rows = weight.T.contiguous()
    for k, row in enumerate(rows):
        whole = row.round().clamp(-_WEIGHT_LIMIT, _WEIGHT_LIMIT)
        rows[k + 1 :].addr_(later[k, k + 1 :] / later[k, k], whole - row)
        rows[k] = whole
    return rows.T


@torch.no_grad()
def calibrate(checkpoint: Checkpoint, cases: Sequence[Case]) -> dict[str, Int8Linear]:
    """The bulk layers that go to int8, by name."""
    original = Original(checkpoint, "float32")
    exact: dict[str, Any] = {name: original.network.get_submodule(name) for name in original.network.bulk_layers()}
    if not exact:
        return {}
    seen, rng = dict[str, _Inputs](), np.random.default_rng(0)

    def note(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].numel():
            seen.setdefault(name, _Inputs.none(layer.in_features)).add(inputs[0], rng)

    with ExitStack() as stack:
        for name, layer in exact.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        for case in _calibrating(cases):
            original(case.item)
    layers = {name: Int8Linear(layer, seen[name]) for name, layer in exact.items() if name in seen}

    def answering(lowered: Collection[str]) -> Callable[[Any], np.ndarray]:
        for name in layers:
            original.network.set_submodule(name, (layers if name in lowered else exact)[name])
        return original

    return {name: layers[name] for name in _chosen(list(layers), answering, checkpoint.task.codec, cases)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantised(o.Linear):
    """A program's linear operator in int8. Its fields are the buffers of an Int8Linear."""

    factor: np.ndarray
    shift: np.ndarray
    whole: np.ndarray
    scale: np.ndarray
    offset: np.ndarray

    def by_itself(self, of: Callable[[o.Op], np.ndarray], sizes: Mapping[str, int]) -> Any:
        y = (of(self.x) * self.factor + self.shift).round().clip(-128, 127) @ self.whole * self.scale + self.offset
        y = sum(map(of, self.addends), y)
        return np.maximum(y, 0) if self.relu else y


@torch.no_grad()
def quantised(program: Program, codec: Codec, cases: Sequence[Case]) -> Program:
    """Quantise the bulk layers of a user's module. They are known only in its program, so that is rewritten."""
    bulk = [op for op in program.ops if isinstance(op, o.Linear) and op.bulk and not op.by and op.groups == 1]
    seen, rng = {op: _Inputs.none(op.x.width) for op in bulk}, np.random.default_rng(0)
    for case in _calibrating(cases) if bulk else ():
        values = interpret(program, *program_inputs(codec, case.item))
        for op, own in seen.items():
            own.add(torch.tensor(values[op.x]).float(), rng)
    layers = {
        op: Int8Linear(SimpleNamespace(weight=torch.tensor(op.weight), bias=torch.tensor(op.bias)), seen[op])
        for op in bulk
    }

    def lowered(chosen: Collection[Any]) -> Program:
        def rule(op: o.Op, old: Any) -> o.Op:
            if old not in chosen:
                return op
            fitted = {
                name: getattr(layers[old], name).numpy() for name in ("factor", "shift", "whole", "scale", "offset")
            }
            return Quantised(**op.fields, **fitted, place=op.place)

        return program.rewritten(rule)

    return lowered(bulk and _chosen(bulk, lambda chosen: partial(interpreted, lowered(chosen), codec), codec, cases))


def _calibrating(cases: Sequence[Case]) -> list[Case]:
    """The cases to fit ranges on. The edge cases are included, since they reach the largest size."""
    edges = [case for case in cases if case.edge and not case.invented]
    return [*_evenly([case for case in cases if not case.edge], _CALIBRATED_CASES), *edges]


def _chosen(layers: list[T], answering: Callable[[list[T]], Any], codec: Codec, cases: Sequence[Case]) -> list[T]:
    """The layers that go to int8. The worst stay in fp32 until the error meets the aim, but never over half."""
    tried, spread = _evenly([case for case in cases if not case.edge], _TRIED_CASES), measure_spread(codec, cases)

    def error(lowered: list[T]) -> float:
        answer = answering(lowered)
        return float(
            np.mean([(np.abs(answer(x.item) - x.expected) / spread_of(codec, spread, x)).mean() for x in tried])
        )

    chosen = list(layers)
    if error(chosen) > _AIM:
        chosen.sort(key=lambda layer: error([layer]))
        while 2 * (len(chosen) - 1) >= len(layers):
            chosen.pop()
            if error(chosen) <= _AIM:
                break
    return chosen


def _evenly(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most)]
