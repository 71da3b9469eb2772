"""A module of any signature, on the tensors of a TensorCodec."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.trees import built, ends
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.networks.own_module import OwnModule


class TensorModule(OwnModule):
    def __init__(self, module: nn.Module, codec: TensorCodec, items: Sequence[Arguments]) -> None:
        super().__init__(module, codec.forms["dense"])
        self.codec = codec
        sizes = [item.sizes for item in items]
        self.smallest = {axis: min(own[axis] for own in sizes) for axis in codec.axes}
        self.safe: dict[str, float] = {}  # For each input that holds whole numbers, one that it may hold everywhere.
        for k, leaf in enumerate(codec.inputs):
            values = np.concatenate([item.arrays[k] for item in items[:8]], axis=None)
            if leaf.dtype != "float32" or np.array_equal(values, values.round()):
                self.safe[leaf.name] = max(0, values.min()) if values.size else 0

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """It takes one item, unpadded."""
        codec, sizes, tensors = self.codec, self.sizes(inputs), []
        for name, leaf in zip(codec.program_inputs, codec.inputs, strict=True):
            dtype = self.dtype if (leaf.dtype, self.dtype) == ("float32", torch.float64) else getattr(torch, leaf.dtype)
            tensors.append(leaf.from_rows(inputs[name][0], sizes).to(dtype).contiguous())
        flat = []
        for leaf, x in zip(codec.outputs, self.results(tensors, sizes), strict=True):
            if [n for n in x.shape if n != 1] != [n for n in leaf.shape(sizes) if n != 1]:  # As a squeeze() leaves it.
                raise InputError(f"{leaf.name} has the shape {tuple(x.shape)}, and not {leaf.shape(sizes)}")
            flat.append(leaf.as_rows(x.reshape(leaf.shape(sizes)), sizes).flatten().to(inputs["input0"].dtype))
        return torch.cat(flat)[None], []

    def results(self, tensors: Sequence[Tensor], sizes: Dims) -> list[Tensor]:
        returned = self.call(*(given := arguments(self.codec, tensors, sizes))[0], **given[1])
        return [value for end, value, _ in ends(self.codec.gives, returned, "output") if "leaf" in end]


def arguments(codec: TensorCodec, tensors: Sequence[Tensor], sizes: Dims) -> tuple[list[Any], dict[str, Any]]:
    named = list(built(codec.takes, tensors, sizes).items())
    return [value for _, value in named[: codec.positional]], dict(named[codec.positional :])


def tensors_of(item: Arguments) -> list[Tensor]:
    """Copies, which the module may write to."""
    return [torch.tensor(x.copy()) for x in item.arrays]
