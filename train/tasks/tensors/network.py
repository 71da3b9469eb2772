"""A module of any signature, on the tensors of a TensorCodec."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.trees import built, leaves_of
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.networks.operators import RECORDER
from graphkiln.train.networks.own_module import OwnModule, squeezed


class TensorModule(OwnModule):
    def __init__(self, module: nn.Module, codec: TensorCodec, items: Sequence[Arguments]) -> None:
        super().__init__(module, codec.forms["dense"])
        self.codec = codec
        sizes = [item.sizes for item in items]
        self.smallest = {axis: min(own[axis] for own in sizes) for axis in codec.axes}
        # For each input of whole numbers: the least of them, and the largest value that every channel has reached.
        self.whole: dict[str, tuple[int, int]] = {}
        for k, leaf in enumerate(codec.inputs):
            rows = np.vstack([leaf.as_rows(x.arrays[k], x.sizes).reshape(-1, leaf.spec.type.width) for x in items[:64]])
            if np.isfinite(rows := rows * 1.0).all() and np.array_equal(rows, rows.round()):
                least = max(0, int(rows.min())) if rows.size else 0
                self.whole[f"input{k}"] = least, int(rows.max(0, initial=least).min())

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Run the module on one unpadded item."""
        codec, sizes, tensors = self.codec, self.sizes(inputs), []
        for name, leaf in zip(codec.program_inputs, codec.inputs, strict=True):
            dtype = self.dtype if (leaf.dtype, self.dtype) == ("float32", torch.float64) else getattr(torch, leaf.dtype)
            tensors.append(
                leaf.from_rows(inputs[name][0], sizes).to(dtype, copy=True, memory_format=torch.contiguous_format)
            )
        flat = []
        for leaf, x in zip(codec.outputs, self.results(tensors, sizes), strict=True):
            if squeezed(x.shape) != squeezed(leaf.shape(sizes)):
                raise InputError(f"{leaf.name} has the shape {tuple(x.shape)}, and not {leaf.shape(sizes)}")
            flat.append(leaf.as_rows(x.reshape(leaf.shape(sizes)), sizes).flatten().to(inputs["input0"].dtype))
        return torch.cat(flat)[None], []

    def results(self, tensors: Sequence[Tensor], sizes: Dims) -> list[Tensor]:
        args, kwargs = arguments(self.codec, tensors, sizes)
        return leaves_of(self.codec.gives, self.call(*args, **kwargs), "output")


def arguments(codec: TensorCodec, tensors: Sequence[Tensor], sizes: Dims) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of `forward`. A Python number is passed as a tensor only while the module is traced."""
    traced = RECORDER.get() or torch.compiler.is_exporting()
    leaves = [x.item() if leaf.number and not traced else x for leaf, x in zip(codec.inputs, tensors, strict=True)]
    named = list(built(codec.takes, leaves, sizes).items())
    return [value for _, value in named[: codec.positional]], dict(named[codec.positional :])


def tensors_of(item: Arguments) -> list[Tensor]:
    """Copies, which the module may write to."""
    return [torch.tensor(x.copy()) for x in item.arrays]
