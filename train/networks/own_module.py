"""A user's own module as a Network. It is never copied, so its hooks, closures and buffers are the ones that run."""

import copy
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from graphkiln.runtime.errors import GraphkilnError, InputError
from graphkiln.runtime.tasks.tensors import Dims, Layout, TensorSpec
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.checks import Checks, Passing, is_users, line_of, run_from_here

Arguments = Callable[[Mapping[str, Tensor]], tuple[Any, ...]]  # From a codec's tensors to those of `forward`.
_IN_PLACE = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"


class TooSmall(InputError):
    pass


class OwnModule(Network):
    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.module, self.layout, self.dtype = module, layout, torch.float32
        self.checks: Checks = {}
        self.smallest: Dims = {}  # The bundle refuses an item below these sizes.

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Parity calls the module at sizes, and in float64, that its author may never have tried. Explain failures."""
        sizes = self.sizes(inputs)
        if any(sizes[axis] < least for axis, least in self.smallest.items()):
            raise TooSmall("it is smaller than any item that the bundle serves")
        with explained(f"in {str(self.dtype).removeprefix('torch.')}, the module"):
            if self.checks:  # Try with the module's own checks first, and force them only if that fails.
                (plain := copy.copy(self)).checks = {}
                with suppress(Exception):
                    return plain.trace(inputs)[0]
            return self.trace(inputs)[0]

    def sizes(self, inputs: Mapping[str, Tensor]) -> Dims:
        each = ((spec.axes, inputs[name].shape[1:]) for name, spec in self.layout.items() if name in inputs)
        return {axis: n for axes, shape in each for axis, n in zip(axes, shape, strict=True) if isinstance(axis, str)}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self.dtype != torch.float32:
                stack.enter_context(_Float64() if self.dtype == torch.float64 else _LowLinear(self.dtype))
            if self.checks:
                stack.enter_context(Passing(self.checks))
            return run_from_here(self.module, args, kwargs)

    def bulk_layers(self) -> list[str]:
        return []  # None is named: in a program, any product with the module's weights is a bulk layer.

    @property
    def own(self) -> nn.Module:
        return self.module

    def borrowed(self) -> AbstractContextManager[object]:
        return borrowed(self.module)

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        (other := copy.copy(self)).dtype = dtype
        return other

    def lowered(self, dtype: torch.dtype) -> Self:
        """Only the linear layers compute in that type."""
        return self.frozen(dtype)


class EncodedModule(OwnModule):
    """A user's module that takes the tensors of one of graphkiln's encodings, and returns one tensor."""

    def __init__(self, module: nn.Module, layout: Layout, arguments: Arguments, output: TensorSpec) -> None:
        super().__init__(module, layout)
        self.arguments, self.output = arguments, output

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A bare squeeze() may have dropped the batch."""
        output, batch = self.call(*self.arguments(inputs)), next(iter(inputs.values())).shape[0]
        wanted = batch, *self.output.shape(self.sizes(inputs))
        if output.ndim < len(wanted) and squeezed(output.shape) == squeezed(wanted):
            output = output.reshape(wanted)
        if output.shape != wanted:
            raise InputError(f"the module gives the shape {tuple(output.shape)}, and not {wanted}")
        return output, []


def squeezed(shape: Iterable[int]) -> list[int]:
    """As a bare squeeze() leaves it."""
    return [n for n in shape if n != 1]


@contextmanager
def explained(who: str) -> Iterator[None]:
    """A failure of the user's code becomes an InputError with their line."""
    try:
        yield
    except GraphkilnError:
        raise
    except Exception as error:
        frames = [(f.f_code.co_filename, line, 0) for f, line in traceback.walk_tb(error.__traceback__) if is_users(f)]
        line, cause = line_of(tuple(frames[::-1])), str(error).strip().rpartition("\n")[2][:300]
        raise InputError(
            f"{who} raises {type(error).__name__}{line and f' at {line}'}{cause and f': {cause}'}"
        ) from error


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Put the module in evaluation mode. Afterwards restore each submodule's mode and buffers, and drop new caches.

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
