"""A data set that stays on the device, and is read in passes of a few fixed shapes."""

import importlib.util
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from graphkiln.runtime.tasks.tensors import Tensors
from graphkiln.train.networks.ppgn.pairs import DensePairs, Pairs

_GROWTH = 1.3  # From one shape's nodes to the next. Finer shapes waste less padding, and launch more kernels.


class Resident:
    """Encoded graphs, end to end. Graph number `blank` has no nodes and no class, and fills a pass's spare slots."""

    def __init__(self, graphs: Sequence[Tensors], classes: list[int], batch_size: int, device: torch.device) -> None:
        self.pairs = DensePairs
        if device.type == "cuda" and importlib.util.find_spec("triton"):
            from graphkiln.tools.folds.fused import FusedPairs

            self.pairs = FusedPairs
        self.blank, self.sizes = len(graphs), np.array([len(graph["index0"]) for graph in graphs])
        rows = np.cumsum([0, *(len(graph["table"]) for graph in graphs)]).tolist()
        index = np.concatenate([graph["index0"].ravel() + rows[k] for k, graph in enumerate(graphs)])
        table = np.concatenate([graph["table"] for graph in graphs], dtype=np.float32)
        self.table, self.index = torch.from_numpy(table).to(device), torch.from_numpy(index).to(device)
        self.starts = torch.tensor([0, *np.cumsum(self.sizes**2)], device=device)
        self.nodes = torch.tensor([*self.sizes, 0], device=device)
        self.classes = torch.tensor([*classes, -100], device=device)  # PyTorch's losses ignore -100.

        # A shape's nodes are a multiple of 8, for the tensor cores, and it has slots for its share of a batch.
        self.slots: dict[int, int] = {}
        left = self.sizes
        while len(left):
            n = 8 * math.ceil(left.max() / 8)
            own = left > (min(n / _GROWTH, n - 8) if n > 24 else 0)
            self.slots[n], left = math.ceil(batch_size * own.sum() / len(graphs)), left[~own]

    def passes(self, batch: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each pass's nodes and graphs. The largest graph left chooses the shape, and the next largest fill it."""
        batch = batch[np.argsort(-self.sizes[batch], kind="stable")]
        while len(batch):
            n = min(n for n in self.slots if n >= self.sizes[batch[0]])
            graphs, batch = batch[: self.slots[n]], batch[self.slots[n] :]
            yield n, np.concatenate([graphs, np.full(self.slots[n] - len(graphs), self.blank)])

    def gather(self, graphs: Tensor, n: int, dtype: torch.dtype) -> tuple[Tensor, Pairs]:
        """The input (B, n n, channels), whose padding is finite but not zero, and its pairs."""
        i, nodes = torch.arange(n, device=graphs.device), self.nodes[graphs, None]
        pairs = (self.starts[graphs, None] + i * nodes)[..., None] + i
        rows = self.index[pairs.clamp(max=len(self.index) - 1)]
        x = self.table.index_select(0, rows.flatten()).to(dtype).unflatten(0, rows.shape)
        return x.flatten(1, 2), self.pairs(x, i < nodes)
