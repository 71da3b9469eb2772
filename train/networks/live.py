"""A user's own module as a Network. It is never copied, so its hooks, closures and buffers are the ones that run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.train.networks.base import Network

Arguments = Callable[[Mapping[str, Tensor]], tuple[Any, ...]]  # From a codec's tensors to those of `forward`.
_IN_PLACE = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"


class Live(Network):
    def __init__(self, module: nn.Module, arguments: Arguments, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.module, self.arguments, self.dtype = module, arguments, dtype

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        arguments = self.arguments(inputs)
        mode = _Float64() if self.dtype == torch.float64 else _LowLinear(self.dtype)
        with nullcontext() if self.dtype == torch.float32 else mode:
            return self.module(*arguments), []

    def bulk_layers(self) -> list[str]:
        return []

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        """In fp16 or bf16, only the linear layers compute in that type."""
        return type(self)(self.module, self.arguments, dtype)


class Absent(Network):
    """What a bundle's checkpoint has in a module's place, since no code is stored."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        raise self.error()

    def bulk_layers(self) -> list[str]:
        raise self.error()

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        raise self.error()

    def error(self) -> BackendUnavailable:
        return BackendUnavailable(
            f"this needs the PyTorch original, and a bundle holds none of the code of {self.name}; "
            "to check other items or change the bundle, pass the module to graphkiln.export.export again"
        )


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """In evaluation mode. Afterwards each submodule has its own mode back, and loses what it has cached."""
    before = [(each, dict(vars(each))) for each in module.modules()]
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for each, attributes in before:
            vars(each).clear()
            vars(each).update(attributes)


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
