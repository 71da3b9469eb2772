"""What the loop, the exporter and the benchmark need of a network."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn


class Network(nn.Module, ABC):
    @abstractmethod
    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output and each block's output, from a padded batch in any of its codec's forms."""

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.trace(inputs)[0]
