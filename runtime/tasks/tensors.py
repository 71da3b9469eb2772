"""Tensors with named dimensions, and the one way in which they are padded.

An item encodes to tensors at its own size. Padding is always zeros, so a tensor of ones becomes its own
mask, and a padded index is a valid one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from graphkiln.runtime.program.types import Type, rows_of

Tensors: TypeAlias = dict[str, np.ndarray]
Dims: TypeAlias = dict[str, int]


@dataclass(frozen=True)
class TensorSpec:
    """One item's tensor. A named dimension varies from item to item; a number does not."""

    dtype: str  # In a bundle, float32 or int32.
    axes: tuple[str | int, ...]
    indexes: str | int = ""  # For an index into just one dimension, that dimension.
    infinite: bool = False  # Whether an entry may be infinite.

    @cached_property
    def type(self) -> Type:
        """The tensor's type in a program. For reals, the dimensions after the last named one are the channels."""
        if self.dtype == "int32":
            return Type(self.axes, 1, () if self.indexes == 1 else (self.indexes,))
        rows = max((k + 1 for k, axis in enumerate(self.axes) if isinstance(axis, str)), default=0)
        return Type(self.axes[:rows], rows_of(self.axes[rows:]))

    @property
    def varies(self) -> bool:
        return any(isinstance(axis, str) for axis in self.axes)

    def shape(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([dims[axis] if isinstance(axis, str) else axis for axis in self.axes])

    @property
    def types(self) -> tuple[Type, ...]:
        """The types of a program's results, if this is its output."""
        return (self.type,)

    def unpadded(self, padded: np.ndarray, bucket: Dims, dims: Dims) -> np.ndarray:
        return padded[corner(self.shape(dims))]


@dataclass(frozen=True)
class Several(TensorSpec):
    """An output made of several `parts`, flattened and joined. In a bucket, each part is padded separately."""

    parts: tuple[TensorSpec, ...] = ()

    @property
    def varies(self) -> bool:
        return True

    @property
    def types(self) -> tuple[Type, ...]:
        return tuple(part.type for part in self.parts)

    def shape(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return (sum([math.prod(part.shape(dims)) for part in self.parts]),)

    def split(self, flat: np.ndarray, dims: Dims) -> Iterator[np.ndarray]:
        end = 0
        for part in self.parts:
            yield flat[end : (end := end + math.prod(shape := part.shape(dims)))].reshape(shape)

    def unpadded(self, padded: np.ndarray, bucket: Dims, dims: Dims) -> np.ndarray:
        each = zip(self.parts, self.split(padded, bucket), strict=True)
        return np.concatenate([part.unpadded(x, bucket, dims) for part, x in each], axis=None)


Layout: TypeAlias = dict[str, TensorSpec]


def mask_of(axis: str) -> str:
    """The name of the axis's mask, which is 1 for real entries and 0 for padding."""
    return "node_mask" if axis == "nodes" else f"{axis}_mask"


def places_of_axes(layout: Layout) -> dict[str, tuple[str, int]]:
    """For each named dimension, the first tensor that has it, and where."""
    places: dict[str, tuple[str, int]] = {}
    for name, spec in layout.items():
        places |= {axis: (name, k) for k, axis in enumerate(spec.axes) if isinstance(axis, str) and axis not in places}
    return places


def dims_of(layout: Layout, tensors: Tensors) -> Dims:
    """The size of each named dimension in one encoded item."""
    return {
        axis: size
        for name, spec in layout.items()
        for axis, size in zip(spec.axes, tensors[name].shape, strict=True)
        if isinstance(axis, str)
    }


def cover(sizes: Sequence[Dims]) -> Dims:
    """The smallest dimensions that hold every one of `sizes`; none is empty."""
    return {axis: max(1, *(dims[axis] for dims in sizes)) for axis in sizes[0]}


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """The part of a padded array that an array of this shape fills."""
    return tuple(map(slice, shape))


def pad(layout: Layout, items: Sequence[Tensors], dims: Dims, batch: int, real: str = "float32") -> Tensors:
    """Stack items into zero-padded arrays of shape (batch, ...), with floats of type `real`."""
    padded = {}
    for name, spec in layout.items():
        array = np.zeros((batch, *spec.shape(dims)), real if spec.dtype == "float32" else spec.dtype)
        for slot, item in enumerate(items):
            array[slot, ...][corner(item[name].shape)] = item[name]
        padded[name] = array
    return padded
