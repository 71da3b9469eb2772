"""A finite data set that stays on the device, and is read in passes of a few fixed shapes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphkiln.train.data.batches import Batch, Shuffled

_MULTIPLE = 8  # Every padded size is a multiple of this, which suits the tensor cores.
# A smaller shape is added if it costs at most _SHARE of the next larger one, and saves _SAVING of Task.cost a step.
_SHARE, _SAVING = 0.6, 3e9


@dataclass(frozen=True)
class Shape:
    inputs: dict[str, tuple[int, ...]]
    target: tuple[int, ...]
    slots: int  # The items in a pass. It is about as many as a batch has of this shape.


class _Ragged:
    """Arrays of one rank, stored end to end. A zero comes first, and all padding reads that zero."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        dtype = np.float32 if arrays[0].dtype.kind == "f" else arrays[0].dtype
        self.sizes = np.array([array.shape for array in arrays], np.int64)
        starts = np.cumsum([1, *self.sizes.prod(axis=1)])
        values = np.concatenate([np.zeros(1, dtype), *arrays], axis=None, dtype=dtype)
        self._sizes, self._starts, self._values = (torch.from_numpy(x).to(device) for x in (self.sizes, starts, values))

    def padded(self, items: Tensor, shape: Sequence[int]) -> Tensor:
        sizes, at = self._sizes[items], torch.zeros_like(items)
        inside = at == 0
        for axis, size in enumerate(shape):
            i, own = torch.arange(size, device=items.device), sizes[:, axis].view(-1, *[1] * (axis + 1))
            at, inside = at[..., None] * own + i, inside[..., None] & (i < own)
        return self._values[(at + self._starts[items].view(-1, *[1] * len(shape))) * inside]


class Resident:
    def __init__(self, batches: Shuffled, device: torch.device) -> None:
        collator, examples = batches.collator, batches.examples
        layout = collator.codec.forms[collator.form]
        self.batches = batches
        self._inputs = {name: _Ragged([example.tensors[name] for example in examples], device) for name in layout}
        self._targets = _Ragged([example.target for example in examples], device)

        # Each shape holds all items that cost less than its own, so that they can fill its spare slots.
        order = np.argsort([collator.cost(collator.form, example.dims) for example in examples], kind="stable")
        covers = np.maximum.accumulate([list(examples[k].dims.values()) for k in order])
        covers = np.maximum(1, -(-covers // _MULTIPLE)) * _MULTIPLE
        kept, last = [], math.inf
        for place in np.flatnonzero(np.diff(covers, axis=0, append=0).any(axis=1))[::-1]:
            cost = collator.cost(
                collator.form, dims := dict(zip(examples[0].dims, covers[place].tolist(), strict=True))
            )
            if cost <= _SHARE * last and (last - cost) * (place + 1) / batches.steps > _SAVING:
                kept.append((place + 1, dims))
                last = cost
        self.shapes, self._shape_of = list[Shape](), np.zeros(len(examples), int)
        for (end, dims), start in zip(kept, [*(end for end, _ in kept[1:]), 0], strict=True):
            self._shape_of[order[start:end]] = len(self.shapes)
            inputs = {name: spec.shape(dims) for name, spec in layout.items()}
            target = collator.codec.output.shape(dims) if collator.codec.output.varies else self._targets.sizes[0]
            slots = math.ceil((end - start) / batches.steps)
            self.shapes.append(Shape(inputs, tuple(target[: self._targets.sizes.shape[1]]), slots))

    def passes(self, items: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each pass's shape and items. The largest item left chooses the shape, and the next largest fill it."""
        items = items[np.argsort(self._shape_of[items], kind="stable")]
        while len(items):
            slots = self.shapes[shape := self._shape_of[items[0]]].slots
            yield shape, items[:slots]
            items = items[slots:]

    def batch(self, items: Tensor, shape: Shape) -> Batch:
        inputs = {name: each.padded(items, shape.inputs[name]) for name, each in self._inputs.items()}
        return Batch(inputs, self._targets.padded(items, shape.target))
