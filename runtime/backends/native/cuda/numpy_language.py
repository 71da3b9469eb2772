"""As much of the Triton language as the kernels use, in NumPy. Each name means what it does in `triton.language`.

Triton has an interpreter of its own, which takes many times as long, and reads bf16's bits as a number. Whatever is
missing here fails by name.
"""

import builtins
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.rounding import from_bf16, to_bf16

float32, int32 = np.dtype(np.float32), np.dtype(np.int32)
bfloat16 = np.dtype(np.uint16)  # In memory. A tensor holds such values as float32.
running = threading.local()  # Its `program` and its `grid`.


class tensor(np.ndarray):
    """An immutable array: `x += 1` makes a new one. Real numbers are always float32."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return _tensor(array)

    def to(self, dtype: np.dtype, bitcast: bool = False) -> "tensor":
        if dtype == bfloat16:
            return _tensor(from_bf16(to_bf16(self)).reshape(self.shape))
        return _tensor(self.view(dtype) if bitcast else self.astype(dtype))

    __iadd__, __ior__ = np.ndarray.__add__, np.ndarray.__or__  # type: ignore[assignment]


def _tensor(values: Any) -> tensor:
    array = np.asarray(values)
    return (array.astype(float32) if array.dtype == np.float64 else array).view(tensor)


@dataclass(slots=True)
class Pointers:
    """Places in one buffer."""

    buffer: np.ndarray
    at: np.ndarray

    __array_ufunc__ = None

    def __add__(self, step: Any) -> "Pointers":
        return Pointers(self.buffer, self.at + np.asarray(step))

    def __sub__(self, step: Any) -> "Pointers":
        return self + -step

    def __getitem__(self, axes: Any) -> "Pointers":
        return Pointers(self.buffer, self.at[axes])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.at.shape

    @property
    def dtype(self) -> Any:
        return SimpleNamespace(element_ty=self.buffer.dtype)

    def to(self, element: np.dtype) -> "Pointers":
        return Pointers(self.buffer.view(element), self.at)

    def checked(self, at: np.ndarray) -> np.ndarray:
        if at.size and not 0 <= at.min() <= at.max() < len(self.buffer):
            raise IndexError("it reaches outside its buffers")
        return at


def load(pointers: Pointers, mask: Any = None, other: Any = None, cache_modifier: str = "") -> tensor:
    at = pointers.at if mask is None else pointers.at * np.asarray(mask)
    values = pointers.buffer[pointers.checked(at)]
    values = from_bf16(values) if values.dtype == bfloat16 else values
    return _tensor(values if mask is None else np.where(mask, values, values.dtype.type(other)))


def store(pointers: Pointers, values: Any, mask: Any = True) -> None:
    at, values, mask = np.broadcast_arrays(pointers.at, values, mask)
    values = to_bf16(values[mask]) if pointers.buffer.dtype == bfloat16 else values[mask]
    pointers.buffer[pointers.checked(at[mask])] = values


def atomic_add(pointer: Pointers, value: int, sem: str) -> tensor:
    store(pointer, (before := load(pointer)) + value)
    return before


def dot(a: tensor, b: tensor, acc: Any = 0, input_precision: str = "") -> tensor:
    if input_precision == "tf32":
        a, b = ((x.view(int32) & -0x2000).view(float32) for x in (a, b))  # type: ignore[assignment]
    return _tensor(a @ b + acc)


def maximum(a: Any, b: Any, propagate_nan: bool = False) -> tensor:
    return _tensor((np.maximum if propagate_nan else np.fmax)(a, b))


def _of_tensors(function: Any) -> Callable[..., tensor]:
    return lambda *arguments: _tensor(function(*arguments))


def _reduction(function: np.ufunc) -> Callable[..., tensor]:
    return lambda x, axis=None, keep_dims=False: _tensor(function.reduce(x, axis, x.dtype, keepdims=keep_dims))


def _itself(x: Any = None, hint: Any = None) -> Any:
    return x


def range(*limits: int, num_stages: int) -> builtins.range:
    return builtins.range(*limits)


def program_id(axis: int) -> int:
    return running.program[axis]


def num_programs(axis: int) -> int:
    return running.grid[axis]


PropagateNan = SimpleNamespace(ALL=True)
static_range = builtins.range
constexpr = pointer_type = multiple_of = max_contiguous = static_assert = debug_barrier = _itself
sum, max, xor_sum = map(_reduction, (np.add, np.fmax, np.bitwise_xor))
abs, exp, log, floor, sqrt, sqrt_rn = map(_of_tensors, (np.abs, np.exp, np.log, np.floor, np.sqrt, np.sqrt))
minimum, where, fast_dividef, fma = map(_of_tensors, (np.fmin, np.where, np.divide, lambda a, b, c: a * b + c))
arange, full, zeros = map(_of_tensors, (partial(np.arange, dtype=int32), np.full, np.zeros))
permute, reshape, ravel, gather = map(_of_tensors, (np.transpose, np.reshape, np.ravel, np.take_along_axis))
