"""The inputs and outputs of one ONNX file for a module's own tensors: the module's, padded.

A leading dimension of 1 is the batch, and any other tensor gets one in front. `sizes` says how much of each is real.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from graphkiln.export.onnx.plain_inputs import Encoded, PlainInputs, unless
from graphkiln.runtime.program.types import lengths
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.leaves import LARGEST_WHOLE, Leaf
from graphkiln.runtime.tasks.tensors import Dims, Tensors, TensorSpec, corner, mask_of


class PlainTensors(PlainInputs):
    codec: TensorCodec
    largest = math.inf

    def __init__(self, codec: TensorCodec, dims: Dims, smallest: Dims) -> None:
        super().__init__(codec, dims)
        self.smallest, self.layout = smallest, {x.name: TensorSpec(x.dtype, _of_one(x, x.axes)) for x in codec.inputs}
        self.sizes = self._unused("sizes")
        if smallest != dims:
            self.layout[self.sizes] = TensorSpec("int64", (len(codec.axes),))
        self.outputs = {self._unused(leaf.name): leaf for leaf in codec.outputs}

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self.layout else name

    def encode(self, given: dict[str, Tensor]) -> Encoded:
        codec, batch = self.codec, len(next(iter(given.values())))
        known = given.get(self.sizes, torch.tensor([[self.dims[axis] for axis in codec.axes]] * batch)).float()
        sizes = {axis: known[:, k : k + 1] for k, axis in enumerate(codec.axes)}
        masks = {axis: (torch.arange(self.dims[axis]) < n).float() for axis, n in sizes.items()}
        faults = [(n < self.smallest[axis]) | (n > self.dims[axis]) for axis, n in sizes.items()]
        inputs = {mask_of(axis): mask for axis, mask in masks.items()}

        def real(leaf: Leaf) -> Tensor:
            axes = leaf.spec.type.axes
            each = (
                masks[str(a)].view(batch, *(-1 if j == k else 1 for j in range(len(axes) + 1)))
                for k, a in enumerate(axes)
            )
            return reduce(torch.mul, each, torch.ones(batch, *[1] * len(axes), leaf.spec.type.width)) > 0

        for name, leaf in zip(codec.program_inputs, codec.inputs, strict=True):
            x = given[leaf.name].float().reshape(batch, *leaf.shape(self.dims)).permute(0, *(k + 1 for k in leaf.order))
            inputs[name] = x = torch.where(real(leaf), x.reshape(batch, *leaf.spec.shape(self.dims)), 0.0)
            faults += (
                [] if leaf.infinite else [x.abs() > (PlainInputs.largest if leaf.dtype == "float32" else LARGEST_WHOLE)]
            )
            if leaf.bounds:
                ends = torch.cat([sizes.get(each.axis, torch.zeros(batch, 1)) + each.offset for each in leaf.bounds], 1)
                faults.append(real(leaf) & ((x < leaf.least) | (x >= ends.view(batch, *[1] * (x.ndim - 2), -1))))
        whole = (real(leaf).float().expand(batch, *leaf.spec.shape(self.dims)).flatten(1) for leaf in codec.outputs)
        return Encoded(inputs, unless(faults) if faults else None, torch.cat([*whole], 1) > 0)

    def arrays(self, item: Arguments) -> Tensors:
        own = {
            x.name: array.reshape(_of_one(x, array.shape))
            for x, array in zip(self.codec.inputs, item.arrays, strict=True)
        }
        return own | {self.sizes: np.array([item.sizes[axis] for axis in self.codec.axes])}

    @property
    def metadata(self) -> dict[str, Any]:
        return {"sizes": [self.codec.size_name(axis) for axis in self.codec.axes if self.sizes in self.layout]}

    def shape_of(self, leaf: Leaf, batch: int) -> tuple[int, ...]:
        return batch, *_of_one(leaf, leaf.shape(self.dims))

    def split(self, tape: ir.tape.Tape, flat: ir.Value, batch: int) -> Iterator[ir.Value]:
        """The network's one output as the module's. All are float32, so that they can be NaN."""

        def op(operator: str, x: ir.Value, *lists: Any, **attributes: Any) -> ir.Value:
            constants = (tape.op("Constant", [], {"value": ir.tensor(np.array(each, np.int64))}) for each in lists)
            return tape.op(operator, [x, *constants], attributes)

        end = 0
        for name, leaf in self.outputs.items():
            own = lengths(leaf.axes, self.dims)
            x = op("Slice", flat, [end], [end := end + math.prod(own)], [1])
            x = op(
                "Transpose",
                op("Reshape", x, [batch, *(own[k] for k in leaf.order)]),
                perm=[0, *(k + 1 for k in leaf.undone)],
            )
            x = op("Reshape", x, self.shape_of(leaf, batch))
            x.name, x.shape, x.type = name, ir.Shape(self.shape_of(leaf, batch)), flat.type
            yield x

    def joined(self, outputs: list[np.ndarray], sizes: Dims) -> np.ndarray:
        """One item's part of each output, as the codec has them."""
        each = zip(self.outputs.values(), outputs, strict=True)
        return np.concatenate(
            [
                leaf.as_rows(x.reshape(leaf.shape(self.dims)), self.dims)[corner(leaf.spec.shape(sizes))]
                for leaf, x in each
            ],
            axis=None,
        )


def _of_one(leaf: Leaf, shape: Any) -> Any:
    return tuple(shape[leaf.dims[:1] == ((1,),) :])
