"""Lower precisions, written into the network itself, so that the ONNX files carry them.

Only the linear layers that a network names as its bulk are lowered, and whatever works on their results
follows them. Input layers, heads and normalisation stay in fp32, as do the inputs and the output.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphkiln.train.networks.base import Network
from graphkiln.train.networks.live import Live

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16}


class FloatLinear(nn.Module):
    """A linear layer in one type of float, whatever its input's."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        layer = layer.to(dtype)
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, self.bias)


def lowered(network: Network, precision: str, int8: Mapping[str, nn.Module]) -> Network:
    """A copy for inference. `int8` has the layers from `calibrate`."""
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
        elif name in int8:
            network.set_submodule(name, int8[name])
    return network
