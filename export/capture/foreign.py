"""Keeps an operation that has no rule as a "foreign" operator. Our kernels cannot run it, but ONNX may have it.

It still needs masks. So it is tried with and without padding, to find a fill value that does not change its result.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from graphkiln.export.capture.rules.base import Call
from graphkiln.export.capture.views import View, of_leaf, parts_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.stored import content_key
from graphkiln.runtime.program.types import Declined, IllTyped, Type, expect
from graphkiln.runtime.tasks.modules.leaves import Leaf
from graphkiln.runtime.tasks.tensors import Dims, corner

_FILLS = 0.0, -np.inf, np.inf, 1.0


@dataclass(frozen=True)
class Operation:
    """From the values of its operands to that of one result, all in float32 or all in float64."""

    function: Any
    settings: str  # Its other arguments, by which two are told apart.
    inputs: tuple[Leaf, ...]
    output: Leaf
    result: int
    arguments: Callable[[Sequence[Tensor], torch.dtype], Any] = field(compare=False)
    line: str = field(compare=False)
    fill: float = 0.0  # For the padding of its real operands.

    @property
    def name(self) -> str:
        return str(self.function.overloadpacket.__name__)

    def __call__(self, *values: Tensor) -> Tensor:
        real, sizes, tensors = values[0].dtype, dict[Any, int](), []
        for leaf, x in zip(self.inputs, values, strict=True):
            sizes |= zip(leaf.spec.type.axes, x.shape, strict=False)
            tensors.append(leaf.from_rows(x, sizes).to(real if leaf.dtype == "float32" else getattr(torch, leaf.dtype)))
        args, kwargs = self.arguments(tensors, real)
        found = tree_leaves(self.function(*args, **kwargs))[self.result]
        expect(found.shape == self.output.shape(sizes), "its shape does not follow the sizes")
        rows: Tensor = self.output.as_rows(found, sizes)
        return rows.to(real)


@dataclass(frozen=True, eq=False, repr=False)
class Foreign(o.Op):
    xs: tuple[o.Op, ...]
    operation: Operation

    def infer(self) -> Type:
        expect(all(x.type.indexes is None for x in self.xs), "an index is read as a real")
        return self.operation.output.spec.type

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def declined(self) -> Declined:
        return Declined(f"the operator {self.name}", self.place, self.operation.line)

    def by_itself(self, of: Callable[[o.Op], np.ndarray], sizes: Mapping[str, int]) -> Any:
        return self.operation(*(torch.tensor(of(x)) for x in self.xs)).numpy()


def foreign_in(program: Program) -> Foreign | None:
    return next((op for op in program.ops if isinstance(op, Foreign)), None)


def foreign(call: Call, function: Any, args: Any, kwargs: Any, line: str) -> list[View | IllTyped]:
    """For each of the operation's results, a view, or the reason why there can be none."""
    flat, nesting = tree_flatten((args, kwargs))
    sized = [isinstance(x, Tensor) and bool(call.traced(x) or _has_a_size(x.shape, call.sizes)) for x in flat]
    tensors = [x for x, own in zip(flat, sized, strict=True) if own]
    expect(tensors and all(not x.is_complex() and not x.is_sparse for x in tensors), "this type of tensor")
    xs, leaves = zip(*(call.view(x).as_leaf("", _dtype(x)) for x in tensors), strict=True)
    rest = [
        None if own else x.detach().clone() if isinstance(x, Tensor) else x for x, own in zip(flat, sized, strict=True)
    ]
    settings = repr([content_key(x.numpy()) if isinstance(x, Tensor) else x for x in rest])

    def arguments(given: Sequence[Tensor], real: torch.dtype) -> Any:
        others, each = (x.to(real) if isinstance(x, Tensor) and x.is_floating_point() else x for x in rest), iter(given)
        return tree_unflatten([next(each) if own else x for x, own in zip(others, sized, strict=True)], nesting)

    known = {
        size: dim for x, leaf in zip(tensors, leaves, strict=True) for size, dim in zip(x.shape, leaf.dims, strict=True)
    }
    values = [leaf.as_rows(x, dict(call.sizes)).double() for x, leaf in zip(tensors, leaves, strict=True)]
    views: list[View | IllTyped] = []
    for k, result in enumerate(tree_leaves(call.result)):
        dims = (known.get(n) or tuple(part.axis for part in parts_of(n, call.sizes)) or (1,) for n in result.shape)
        output = Leaf("", _dtype(result), tuple(dims))
        plain = Operation(function, settings, leaves, output, k, arguments, line)
        tried = (replace(plain, fill=fill) for fill in _FILLS if result.numel() and not result.is_complex())
        if operation := next((each for each in tried if _ignores_padding(each, values, dict(call.sizes))), None):
            views.append(of_leaf(Foreign(xs, operation), output, call.sizes))
        else:
            views.append(IllTyped(f"{plain.name} along one of the item's sizes, whose result padding would change"))
    return views


def _ignores_padding(operation: Operation, values: Sequence[Tensor], sizes: Dims) -> bool:
    """Tried on the given values, and on all-negative and all-positive ones, which the operation may refuse."""
    larger, agreed = {axis: size + 2 for axis, size in sizes.items()}, []
    for change in (lambda x: x, lambda x: -1 - x.abs(), lambda x: 1 + x.abs()):
        own, padded = [], []
        for leaf, x in zip(operation.inputs, values, strict=True):
            real = leaf.dtype == "float32"
            own.append(change(x) if real else x)
            padded.append(torch.full(leaf.spec.shape(larger), operation.fill if real else 0, dtype=x.dtype))
            padded[-1][corner(x.shape)] = own[-1]
        with suppress(RuntimeError, IndexError, IllTyped):
            wanted = operation(*own)
            agreed.append(False)
            agreed[-1] = torch.allclose(operation(*padded)[corner(wanted.shape)], wanted, 1e-9, 1e-12, equal_nan=True)
    return bool(agreed) and all(agreed)


def _has_a_size(shape: Sequence[int], sizes: Mapping[str, int]) -> bool:
    return any(part.named for size in shape for part in parts_of(size, sizes))


def _dtype(x: Tensor) -> str:
    return "float32" if x.dtype == torch.float64 else str(x.dtype).removeprefix("torch.")
