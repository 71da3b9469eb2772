"""Passes for `JoinedPairs`: the colour classes of several graphs, laid end to end."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graphkiln.runtime.tasks.tensors import Tensors
from graphkiln.train.data.batches import Batch, Collator, Example, stacked_targets

_ROWS_A_THREAD = 8000  # In one pass. With fewer, PyTorch's overhead shows; with more, the values leave the cache.


@dataclasses.dataclass(frozen=True)
class _Joined(Batch):
    def part(self, own: slice) -> Batch:
        return _joined(self.examples[own])


class Joining(Collator):
    def tensors(self, item: Any) -> Tensors:
        """The item's tensors in the layout's dtypes. Padding would convert them, but nothing is padded here."""
        return {name: x.astype(self.layout[name].dtype) for name, x in super().tensors(item).items()}

    def passes(self, examples: Sequence[Example]) -> list[Batch]:
        """The largest graphs come first, so that no thread is still busy with a large one at the end."""
        groups, room = list[list[Example]](), 0
        for example in sorted(examples, key=lambda each: -each.dims["nodes"]):
            if (room := room - max(example.dims.values())) < 0:
                groups.append([])
                room = _ROWS_A_THREAD * torch.get_num_threads() - max(example.dims.values())
            groups[-1].append(example)
        return list(map(_joined, groups))


def _joined(examples: Sequence[Example]) -> Batch:
    """`starts` says where each graph starts among the pairs, and then among the rows of each round."""
    axes = [f"rows{t}" for t in range(len(examples[0].dims) - 1)]
    sizes = [[each.dims["nodes"] ** 2, *(each.dims[axis] for axis in axes)] for each in examples]
    inputs = {"starts": np.cumsum([[0] * len(sizes[0]), *sizes], axis=0, dtype=np.int64).T.copy()}
    for name in examples[0].tensors:
        inputs[name] = np.concatenate([x.tensors[name] for x in examples], None if name.startswith("index") else 0)
    return _Joined({name: torch.from_numpy(x) for name, x in inputs.items()}, stacked_targets(examples), examples)
