"""One tensor that a module takes or gives, and how it lies in a value of the program."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.arrays import as_array, example_of
from graphkiln.runtime.program.types import Axes, rows_of
from graphkiln.runtime.tasks.tensors import Dims, TensorSpec

Array: TypeAlias = Any  # Of NumPy or of PyTorch.
LARGEST_WHOLE = 2**24  # Whole numbers travel as float32, which holds all up to this.


@dataclass(frozen=True)
class Bound:
    """A whole number must be under `offset` plus the length of `axis`, if there is one."""

    axis: str
    offset: int

    def at(self, sizes: Dims) -> int:
        return self.offset + (sizes[self.axis] if self.axis else 0)


@dataclass(frozen=True)
class Leaf:
    """One input or output tensor. In the program, its varying sizes are the rows, and the rest are the channels."""

    name: str
    dtype: str  # The module's dtype, by NumPy's name for it.
    dims: tuple[Axes, ...]  # Each dimension is a product of axes. An input's dimensions have one axis each.
    infinite: bool = False  # Whether it may hold infinity, as an additive mask does.
    bounds: tuple[Bound, ...] = ()  # For an index, its upper bounds: one for each channel, or one for all.
    least: int = 0  # For an index, its smallest value.
    number: bool = False  # Whether the module takes it as a Python number.

    @cached_property
    def axes(self) -> Axes:
        return tuple(axis for dim in self.dims for axis in dim)

    @cached_property
    def order(self) -> list[int]:
        return sorted(range(len(self.axes)), key=lambda k: isinstance(self.axes[k], int))

    @cached_property
    def undone(self) -> list[int]:
        return [self.order.index(k) for k in range(len(self.axes))]

    @cached_property
    def spec(self) -> TensorSpec:
        named = [axis for axis in self.axes if isinstance(axis, str)]
        return TensorSpec(
            "float32", (*named, math.prod(axis for axis in self.axes if isinstance(axis, int))), infinite=self.infinite
        )

    @cached_property
    def _is_plain(self) -> bool:
        return all(len(dim) == 1 for dim in self.dims)

    @cached_property
    def _named(self) -> list[tuple[int, str]]:
        return [(k, axis) for k, axis in enumerate(self.axes) if isinstance(axis, str)]

    def _lengths(self, sizes: Dims) -> list[int]:
        found: list[Any] = list(self.axes)
        for k, axis in self._named:
            found[k] = sizes[axis]
        return found

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype} ({', '.join(' x '.join(map(str, dim)) for dim in self.dims)})"

    def shape(self, sizes: Dims) -> tuple[int, ...]:
        return tuple(self._lengths(sizes) if self._is_plain else (rows_of(dim, sizes) for dim in self.dims))

    def as_rows(self, x: Array, sizes: Dims) -> Array:
        x = _permuted(x if self._is_plain else x.reshape(self._lengths(sizes)), self.order)
        return x.reshape((*x.shape[: len(self._named)], self.spec.axes[-1]))

    def from_rows(self, rows: Array, sizes: Dims) -> Array:
        own = self._lengths(sizes)
        x = _permuted(rows.reshape([own[k] for k in self.order]), self.undone)
        return x if self._is_plain else x.reshape(self.shape(sizes))

    def accept(self, value: Any, sizes: Dims) -> np.ndarray:
        """The value as an array, checked for shape and type. Its sizes are added to `sizes`."""
        x = own = value if type(value) is np.ndarray else as_array(self.name, value)
        for k, axis in self._named if x.ndim == len(self.axes) else ():
            sizes.setdefault(axis, x.shape[k])
        if x.ndim != len(self.axes) or list(x.shape) != self._lengths(sizes):
            wanted = ", ".join(str(sizes.get(str(axis), axis)) for axis in self.axes) + "," * (len(self.axes) == 1)
            raise InputError(f"{self.name} has the shape {x.shape}, and must have ({wanted})")
        if x.dtype != self._dtype:
            if x.dtype.kind not in "biuf":
                raise InputError(f"{self.name} must hold numbers, and holds {example_of(x)}")
            with np.errstate(all="ignore"):
                own = x.astype(self.dtype)
            self._refuse(
                x,
                (own != x) & (self.dtype != "float32"),
                "true or false" if self.dtype == "bool" else f"a whole number within {self.dtype}",
            )
        if self.dtype == "float32":
            if not np.isfinite(own).all():
                self._refuse(x, np.isnan(own) if self.infinite else ~np.isfinite(own), "a finite float32")
        elif not self.bounds:
            self._refuse(x, np.abs(own * 1.0) > LARGEST_WHOLE, f"from -{LARGEST_WHOLE:,} to {LARGEST_WHOLE:,}")
        return own

    @cached_property
    def _dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    def require_in_range(self, x: np.ndarray, sizes: Dims) -> None:
        """Refuse an index that is out of range, since it would read the padding."""
        if not x.size or (x.min() >= self.least and x.max() < min(bound.at(sizes) for bound in self.bounds)):
            return
        fixed = [axis if isinstance(axis, int) and len(self.bounds) > 1 else 1 for axis in self.axes]
        ends = np.array([bound.at(sizes) for bound in self.bounds]).reshape(fixed)
        if (wrong := (x < self.least) | (x >= ends)).any():
            self._refuse(x, wrong, f"from {self.least} to {np.broadcast_to(ends, x.shape)[wrong][0] - 1}")

    def _refuse(self, x: np.ndarray, wrong: np.ndarray, rule: str) -> None:
        if wrong.any():
            place = np.argwhere(wrong)[0].tolist()
            raise InputError(f"{self.name}{place or ''} is {x[tuple(place)]}, and must be {rule}")


def _permuted(x: Array, order: list[int]) -> Array:
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)
