"""What the loop, the exporter and the benchmark need of a network."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn


class Network(nn.Module, ABC):
    @abstractmethod
    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output and each block's output, from a padded batch in any of its codec's forms."""

    @abstractmethod
    def bulk_layers(self) -> list[str]:
        """The names of the linear layers that a lower precision applies to. The rest stay in fp32."""

    def finished(self) -> "Network":
        """What a checkpoint holds of it, once it is trained."""
        return self

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        """A copy for inference, which computes in that type."""
        return copy.deepcopy(self).to(dtype).requires_grad_(False).eval()

    def linear_layers(self, prefix: str) -> list[str]:
        return [
            name for name, layer in self.named_modules() if name.startswith(prefix) and isinstance(layer, nn.Linear)
        ]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.trace(inputs)[0]
