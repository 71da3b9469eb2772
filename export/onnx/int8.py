"""int8 for the ONNX files: each bulk layer is fitted to what it reads on the user's data, or else left in fp32."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from graphkiln.runtime.parity.comparison import measure_spread
from graphkiln.runtime.store.golden import Case
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.original import Original

T = TypeVar("T")

_WEIGHT_LIMIT = 63  # 7 bits: on a CPU without VNNI, products of two full 8-bit values saturate.
_HEADROOM = 1.25  # Beyond the values seen.
_NARROWEST = 1 / 16  # Of the widest channel's range, since other data may wake a channel that this leaves asleep.
_DAMPING = 1e-3
_CALIBRATED_CASES, _TRIED_CASES, _ROWS_A_CALL = 128, 32, 128
_AIM = 0.01  # A mean error, in units of the spread: half of what the gate allows where it has no labels.


@dataclass
class _Inputs:
    """What a layer has read: each channel's range, which includes 0, and the sum of x x^T over some rows."""

    low: Tensor
    high: Tensor
    moments: Tensor


class Int8Linear(nn.Module):
    """Symmetric Q/DQ, as TensorRT requires, with a scale for each output.

    Q/DQ has one scale for a whole input. So each channel is first moved onto all 256 values, and the weights and the
    bias undo that.
    """

    def __init__(self, layer: nn.Linear, seen: _Inputs) -> None:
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
    """The bulk layers that go to int8, by name.

    While the error is above the aim, the layer that causes most of it stays in fp32; but at least half of them go.
    """
    original, real = Original(checkpoint, "float32"), [case for case in cases if not case.edge]
    exact: dict[str, Any] = {name: original.network.get_submodule(name) for name in original.network.bulk_layers()}
    if not exact:
        return {}
    edges = [case for case in cases if case.edge and not case.invented]  # They reach the largest size.
    seen = _watch(original, exact, [*_evenly(real, _CALIBRATED_CASES), *edges])
    layers = {name: Int8Linear(layer, seen[name]) for name, layer in exact.items() if name in seen}
    tried, spread = _evenly(real, _TRIED_CASES), measure_spread(checkpoint.task.codec, cases)

    def error(lowered: Collection[str]) -> float:
        for name in layers:
            original.network.set_submodule(name, (layers if name in lowered else exact)[name])
        return float(np.mean([(np.abs(original(case.item) - case.expected) / spread).mean() for case in tried]))

    chosen = list(layers)
    if error(chosen) > _AIM:
        chosen.sort(key=lambda name: error([name]))
        while 2 * (len(chosen) - 1) >= len(layers):
            chosen.pop()
            if error(chosen) <= _AIM:
                break
    return {name: layers[name] for name in chosen}


def _watch(original: Original, layers: dict[str, Any], cases: Sequence[Case]) -> dict[str, _Inputs]:
    seen: dict[str, _Inputs] = {}
    rng = np.random.default_rng(0)

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].reshape(-1, width := inputs[0].shape[-1])
        if len(x):
            if name not in seen:
                seen[name] = _Inputs(torch.zeros(width), torch.zeros(width), torch.zeros(width, width).double())
            own = seen[name]
            own.low, own.high = own.low.minimum(x.amin(0)), own.high.maximum(x.amax(0))
            some = x[rng.permutation(len(x))[:_ROWS_A_CALL]].double()
            own.moments.addmm_(some.T, some)

    hooks = [layer.register_forward_pre_hook(partial(note, name)) for name, layer in layers.items()]
    for case in cases:
        original(case.item)
    for hook in hooks:
        hook.remove()
    return seen


def _evenly(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most)]
