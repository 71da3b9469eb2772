"""A user's own module as a Network. It is never copied, so its hooks, closures and buffers are the ones that run."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from graphkiln.runtime.errors import InputError
from graphkiln.train.networks.base import Network

Arguments = Callable[[Mapping[str, Tensor]], tuple[Any, ...]]  # From a codec's tensors to those of `forward`.
_IN_PLACE = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"


class OwnModule(Network):
    refused: ClassVar[dict[str, str]] = {"int8": "your own module may have fp32, fp16 or bf16"}

    def __init__(self, module: nn.Module, arguments: Arguments, ndim: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.module, self.arguments, self.ndim, self.dtype = module, arguments, ndim, dtype

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The checks call it with one item, with one node and in float64, as its author may never have."""
        try:
            output = self.trace(inputs)[0]
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(f"{self._call(inputs)}, the module raises {type(error).__name__}: {cause}") from error
        if output.ndim != self.ndim:
            raise InputError(
                f"{self._call(inputs)}, the module gives the shape {tuple(output.shape)}, where it gave {self.ndim} "
                "dimensions before; a squeeze() without a dimension drops those of the batch and the nodes too"
            )
        return output

    def _call(self, inputs: Mapping[str, Tensor]) -> str:
        first = tree_leaves(self.arguments(inputs))[0]
        return f"in {str(self.dtype).removeprefix('torch.')}, on an input of the shape {tuple(first.shape)}"

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        arguments = self.arguments(inputs)
        mode = _Float64() if self.dtype == torch.float64 else _LowLinear(self.dtype)
        with nullcontext() if self.dtype == torch.float32 else mode:
            return self.module(*arguments), []

    def bulk_layers(self) -> list[str]:
        return [name for name, layer in self.module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]

    @property
    def own(self) -> nn.Module:
        return self.module

    def borrowed(self) -> AbstractContextManager[object]:
        return borrowed(self.module)

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        return type(self)(self.module, self.arguments, self.ndim, dtype)

    def lowered(self, dtype: torch.dtype) -> Self:
        """Only the linear layers compute in that type."""
        return self.frozen(dtype)


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """In evaluation mode. Afterwards each submodule has its own mode and buffers back, and loses what it has cached.

    A cache may hold tensors of a float64 run or of a trace, which would spoil the next call.
    """
    holders = (x for each in module.modules() for x in (vars(each), *vars(each).values()))
    before = [(holder, copy.copy(holder)) for holder in holders if type(holder) in (dict, list)]
    buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers() if not buffer.is_sparse]
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for holder, contents in before:
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(contents)
        for buffer, values in buffers:
            if not buffer.equal(values):
                buffer.data.copy_(values)


class _Float64(TorchFunctionMode):
    """Widens whatever is float32 as it is used: weights, constants that a hook holds, and `.float()` too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kept = int(name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        rest, kwargs = tree_map(_widened, (args[kept:], kwargs or {}))
        result = (Tensor.double if function is Tensor.float else function)(*args[:kept], *rest, **kwargs)
        return _widened(result) if isinstance(result, Tensor) and not kept else result


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    return torch.float64 if value is torch.float32 else value


class _LowLinear(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.linear:
            return function(*args, **kwargs or {})
        args, kwargs = tree_map(lambda x: x if x is None else x.to(self.dtype), (args, kwargs or {}))
        return function(*args, **kwargs).float()
