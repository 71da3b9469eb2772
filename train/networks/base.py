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
    iteration: ClassVar[type[Iteration] | None] = None  # The operator that is all of its program, if there is one.

    @property
    def amplifies_rounding(self) -> bool:
        """Whether its own rounding may grow past the tolerance on some items. If not, export saves the time to look."""
        return True

    @abstractmethod
    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output and each block's output, from a padded batch in any of its codec's forms."""

    @abstractmethod
    def bulk_layers(self) -> list[str]:
        """The names of the linear layers that a lower precision applies to. The rest stay in fp32."""

    @property
    def own(self) -> nn.Module:
        """The module by whose names its weights and its submodules are known."""
        return self

    def borrowed(self) -> AbstractContextManager[object]:
        """While this lasts it may be run in any way, and afterwards it is as it was."""
        return nullcontext()

    def finished(self) -> "Network":
        """What a checkpoint holds of it, once it is trained."""
        return self

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        """A copy for inference, which computes in that type."""
        return copy.deepcopy(self).to(dtype).requires_grad_(False).eval()

    def lowered(self, dtype: torch.dtype) -> Self:
        """The same, with its bulk layers in fp16 or bf16. Whatever works on their results follows them."""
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
