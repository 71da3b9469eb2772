"""A rule gets the `Call`, and the operation's own arguments. Tensors that do not depend on the item are constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from graphkiln.export.capture import arithmetic as ar
from graphkiln.export.capture import indexing
from graphkiln.export.capture.views import Sizes, View, of_constant, parts_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.steps import NOTES, derived, given
from graphkiln.runtime.program.types import expect


@dataclass(frozen=True)
class Call:
    result: Any  # What the operation gave on the example.
    sizes: Sizes
    traced: Callable[[Any], View | None]
    is_bulk: Callable[[Tensor], bool]

    def view(self, x: Any) -> View:
        return x if isinstance(x, View) else self.traced(x) or of_constant(numbers(x), self.sizes)

    def index(self, x: Tensor, count: int) -> View:
        return self.traced(x) or indexing.constant_index(x.numpy(), count)

    def is_a_size(self, length: int) -> bool:
        return length in self.sizes.values()

    def broadcast(self, x: Any, shape: Sequence[int]) -> View:
        view = self.view(x)
        dims = [*[()] * (len(shape) - view.ndim), *view.dims][view.ndim - len(shape) if view.ndim > len(shape) else 0 :]
        return view.with_dims(dim or parts_of(size, self.sizes) for dim, size in zip(dims, shape, strict=True))

    def weights(self, x: Tensor | None, absent: Any = None) -> Any:
        expect(not self.traced(x), "weights that depend on the item")
        return absent if x is None else numbers(x)

    def pointwise(self, formula: Callable[..., o.Op], *xs: Any) -> View:
        return ar.pointwise(formula, *map(self.view, xs))


def numbers(x: Any) -> np.ndarray:
    """A tensor may be a slice or a transpose of a weight, so it is noted as a view of the memory that it lies in."""
    array = np.asarray((x := x.detach().float()) if isinstance(x, Tensor) else x, np.float32)
    if not (isinstance(x, Tensor) and array.size and NOTES.get()):
        return array if array is x else given(array)
    whole = given(np.asarray(x.as_strided([x.untyped_storage().nbytes() // 4], [1], 0)))
    return derived("view", whole, start=4 * x.storage_offset(), shape=array.shape, strides=array.strides)


RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Any], None]:
    return lambda function: RULES.update(dict.fromkeys(names, function))


def dims_of(x: Tensor | View, dims: Any) -> list[int]:
    """None or an empty list stands for all."""
    return [k % max(1, x.ndim) for k in ([dims] if isinstance(dims, int) else dims or range(x.ndim))]
