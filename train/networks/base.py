"""What the loop, the exporter and the benchmark need of a network."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from graphkiln.runtime.program.iterations import Iteration


class Network(nn.Module, ABC):
    iteration: ClassVar[type[Iteration] | None] = None  # Set if the whole network exports as this one operator.

    @property
    def amplifies_rounding(self) -> bool:
        """Whether float32 rounding may grow past the tolerance on some items. If not, export skips that search."""
        return True

    @abstractmethod
    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output and each block's output, from a padded batch in any of its codec's forms."""

    @abstractmethod
    def bulk_layers(self) -> list[str]:
        """The names of the linear layers that a lower precision applies to. The rest stay in fp32."""

    @property
    def own(self) -> nn.Module:
        """The module that weights and submodules are named after. For a wrapper, this is the user's module."""
        return self

    def borrowed(self) -> AbstractContextManager[object]:
        """A context in which the network may be run in any way. Its state is restored afterwards."""
        return nullcontext()

    def finished(self) -> "Network":
        """The network to store in the checkpoint, once training has ended."""
        return self

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        """A copy for inference, which computes in that type."""
        return copy.deepcopy(self).to(dtype).requires_grad_(False).eval()

    def lowered(self, dtype: torch.dtype) -> Self:
        """A copy for inference with its bulk layers in fp16 or bf16. Operations on their results use that type too."""
        network, bulk = self.frozen(), self.bulk_layers()
        for name in self.linear_layers(""):
            network.set_submodule(
                name, _FloatLinear(network.get_submodule(name), dtype if name in bulk else torch.float32)
            )
        return network

    def linear_layers(self, prefix: str) -> list[str]:
        return [
            name for name, layer in self.named_modules() if name.startswith(prefix) and isinstance(layer, nn.Linear)
        ]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.trace(inputs)[0]


class _FloatLinear(nn.Module):
    """A linear layer in one type of float, whatever its input's."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.to(dtype).weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.to(self.weight.dtype), self.weight, self.bias)
