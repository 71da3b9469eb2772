"""Lower precisions, written into the network itself, so that every backend gets the same arithmetic.

Only the linear layers that a network names as its bulk are lowered, and whatever works on their results
follows them. Input layers, heads and normalisation stay in fp32, as do the inputs and the output.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.live import Live
from graphkiln.train.original import Original

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16}
# Weights use 7 bits: on a CPU without VNNI, products of two full 8-bit values saturate.
_WEIGHT_LIMIT, _ACTIVATION_LIMIT = 63, 127


class FloatLinear(nn.Module):
    """A linear layer in one type of float, whatever its input's."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        layer = layer.to(dtype)
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, self.bias)


class Int8Linear(nn.Module):
    """Symmetric Q/DQ, as TensorRT requires: one scale for the input, and one for each output's weights."""

    def __init__(self, layer: nn.Linear, largest_input: float) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        scale = layer.weight.abs().amax(1).clamp(min=1e-20) / _WEIGHT_LIMIT
        self.quantised = nn.Buffer((layer.weight.T / scale).round().to(torch.int8).contiguous())
        self.weight_scale, self.weight_zero = nn.Buffer(scale), nn.Buffer(torch.zeros_like(scale, dtype=torch.int8))
        self.scale = nn.Buffer(torch.tensor(max(largest_input, 1e-20) / _ACTIVATION_LIMIT))
        self.zero = nn.Buffer(torch.tensor(0, dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        """For export alone: run eagerly, these operators return placeholders."""
        x = _onnx("QuantizeLinear", torch.int8, x, self.scale, self.zero)
        x = _onnx("DequantizeLinear", torch.float32, x, self.scale, self.zero)
        y = x @ _onnx("DequantizeLinear", torch.float32, self.quantised, self.weight_scale, self.weight_zero, axis=1)
        return y if self.bias is None else y + self.bias


def _onnx(operator: str, dtype: torch.dtype, *inputs: Tensor, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(operator, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


def lowered(network: Network, precision: str, ranges: Mapping[str, float]) -> Network:
    """A copy for inference. int8 needs the `ranges` from `calibrate`."""
    if isinstance(network, Live):
        return network.frozen(_FLOATS.get(precision, torch.float32))
    network = network.frozen()
    if precision == "fp32":
        return network
    bulk = network.bulk_layers()
    for name, layer in list(network.named_modules()):
        if not isinstance(layer, nn.Linear):
            continue
        if precision != "int8":
            network.set_submodule(name, FloatLinear(layer, _FLOATS[precision] if name in bulk else torch.float32))
        elif name in ranges:
            network.set_submodule(name, Int8Linear(layer, ranges[name]))
    return network


def calibrate(checkpoint: Checkpoint, items: Sequence[Any]) -> dict[str, float]:
    """The largest input that each bulk layer sees on these items."""
    original = Original(checkpoint, "float32")
    ranges: dict[str, float] = {}

    def watch(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        ranges[name] = max(ranges.get(name, 0.0), inputs[0].abs().max().item())

    for name in original.network.bulk_layers():
        original.network.get_submodule(name).register_forward_pre_hook(partial(watch, name))
    for item in items:
        original(item)
    return ranges
