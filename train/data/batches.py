"""Padded batches of PyTorch tensors, from the runtime's encoder."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from graphkiln.runtime.errors import located
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, corner, cover, dims_of, pad
from graphkiln.train.data.memo import once

# A pass is one forward and backward run, on some of a step's items. Each pair below is in the unit of Task.cost:
# the amount of padding that costs as much as another pass, and the most that a pass may hold.
_CPU_PASS = 2e8, 2e10
_GPU_PASS = 1e10, 5e10  # Launching a pass's kernels takes as long as it does on a CPU, and padding is far cheaper.


@dataclass(frozen=True)
class Example:
    record: Record
    tensors: Tensors
    dims: Dims
    target: np.ndarray  # As the loss reads it.


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]
    targets: Tensor
    examples: Sequence[Example] = ()

    def to(self, device: torch.device) -> "Batch":
        queued = device.type == "cuda"  # A blocking copy would wait for all the GPU's earlier work.
        inputs = {name: tensor.to(device, non_blocking=queued) for name, tensor in self.inputs.items()}
        return dataclasses.replace(self, inputs=inputs, targets=self.targets.to(device, non_blocking=queued))

    def part(self, own: slice) -> "Batch":
        """Select some of the items. A tensor with a batch size of 1 is shared by all items, and is kept whole."""
        size = len(self.targets)
        return Batch({name: x[own] if len(x) == size else x for name, x in self.inputs.items()}, self.targets[own])


class Batches(Protocol):
    @property
    def steps(self) -> int:
        """Optimiser steps in an epoch."""

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        """Each step's items, as one or more passes whose gradients add up."""


def to_torch(layout: Layout, items: Sequence[Tensors], real: str = "float32") -> dict[str, Tensor]:
    """Encoded items, padded to the largest of them."""
    dims = cover([dims_of(layout, item) for item in items])
    return {name: torch.from_numpy(x) for name, x in pad(layout, items, dims, len(items), real).items()}


@dataclass(frozen=True)
class Collator:
    """Encodes records in one form, and groups them into passes with little padding."""

    codec: Codec
    form: str
    cost: Callable[[str, Dims], float]
    target: Callable[[Record], Any] = lambda record: 0
    for_gpu: bool = False

    @property
    def layout(self) -> Layout:
        return self.codec.forms[self.form]

    def encode(self, record: Record) -> Example:
        with located(record.place):
            tensors = once(record.item, self.form, partial(self.tensors, record.item), self.codec)
            target = np.asarray(self.target(record))
        return Example(record, tensors, dims_of(self.layout, tensors), target)

    def tensors(self, item: Any) -> Tensors:
        return self.codec.convert(self.codec.encode(self.codec.accept(item)), self.form)

    def passes(self, examples: Sequence[Example]) -> list[Batch]:
        """Group items, largest first. An item starts a new pass if padding it would cost more than that pass."""
        costs = [self.cost(self.form, example.dims) for example in examples]
        groups: list[list[Example]] = []
        most_waste, largest = _GPU_PASS if self.for_gpu else _CPU_PASS
        padded = waste = math.inf
        for k in np.argsort(costs, kind="stable")[::-1]:
            waste += padded - costs[k]
            if waste > most_waste or padded * (len(groups[-1]) + 1) > largest:
                groups.append([])
                padded, waste = costs[k], 0
            groups[-1].append(examples[k])
        return [self.pad(group) for group in groups]

    def pad(self, examples: list[Example]) -> Batch:
        inputs = to_torch(self.layout, [example.tensors for example in examples])
        return Batch(inputs, stacked_targets(examples), examples)


def stacked_targets(examples: Sequence[Example]) -> Tensor:
    targets = [example.target for example in examples]
    stacked = np.zeros((len(targets), *np.max([t.shape for t in targets], axis=0)), targets[0].dtype)
    for slot, target in enumerate(targets):
        stacked[slot, ...][corner(target.shape)] = target
    return torch.from_numpy(stacked)


@dataclass(frozen=True)
class Shuffled:
    """A finite data set, in a new order each epoch."""

    collator: Collator
    examples: Sequence[Example]
    batch_size: int

    @property
    def steps(self) -> int:
        return math.ceil(len(self.examples) / self.batch_size)

    def positions(self, rng: np.random.Generator) -> list[np.ndarray]:
        """For each step of an epoch, the positions of its examples."""
        return np.array_split(rng.permutation(len(self.examples)), self.steps)

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        for positions in self.positions(rng):
            yield self.collator.passes([self.examples[k] for k in positions])


def structure_inputs(tables: Tensors) -> dict[str, Tensor]:
    """Tables that all items share, as tensors with a batch size of 1. Masks that hide nothing are left out."""
    return {
        name: torch.from_numpy(table if table.dtype.kind == "i" else table.astype(np.float32))[None]
        for name, table in tables.items()
        if not (name.endswith("mask") and table.all())
    }
