"""The multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class MLP(nn.ModuleList):
    """Linear layers with a ReLU between them, and after the last one if `activate`."""

    def __init__(self, widths: Sequence[int], *, activate: bool) -> None:
        super().__init__(nn.Linear(a, b) for a, b in pairwise(widths))
        self.activate = activate

    def forward(self, x: Tensor) -> Tensor:
        for k, layer in enumerate(self):
            x = layer(x.relu() if k else x)
        return x.relu() if self.activate else x
