"""A rule for each of PyTorch's basic operations that raises. All others decompose into such ones, or are declined.

A rule gets the `Call`, and the operation's own arguments. Tensors that do not depend on the item are plain constants.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphkiln.export.capture import arithmetic as ar
from graphkiln.export.capture.views import Sizes, View, of_constant, parts_of
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.types import expect


@dataclass(frozen=True)
class Call:
    result: Any  # What the operation gave on the example.
    sizes: Sizes
    traced: Callable[[Any], View | None]
    is_bulk: Callable[[Tensor], bool]

    def view(self, x: Any) -> View:
        return self.traced(x) or of_constant(numbers(x), self.sizes)

    def index(self, x: Tensor, count: int) -> View:
        return self.traced(x) or ar.constant_index(x.numpy(), count)

    def weights(self, x: Tensor | None, absent: Any = None) -> Any:
        expect(not self.traced(x), "weights that depend on the item")
        return absent if x is None else numbers(x)

    def pointwise(self, formula: Callable[..., o.Op], *xs: Any) -> View:
        return ar.pointwise(formula, *(x if isinstance(x, View) else self.view(x) for x in xs))


def numbers(x: Any) -> np.ndarray:
    return np.asarray(x.detach().float() if isinstance(x, Tensor) else x, np.float32)


RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Any], None]:
    return lambda function: RULES.update(dict.fromkeys(names, function))


def _dims(x: Tensor, dims: Any) -> list[int]:
    """None or an empty list stands for all."""
    return [k % max(1, x.ndim) for k in ([dims] if isinstance(dims, int) else dims or range(x.ndim))]


# On each number by itself.

add, subtract, multiply, divide, greater = (
    partial(apply, name) for name in ("add", "subtract", "multiply", "divide", "greater")
)


def _power(x: o.Op, exponent: float) -> o.Op:
    expect(exponent in (0.5, 1, 2, 3, -0.5, -1, -2), f"a power of {exponent}")
    if exponent < 0:
        return divide(1, _power(x, -exponent))
    return apply("sqrt", x) if exponent == 0.5 else x if exponent == 1 else multiply(x, _power(x, exponent - 1))


def _gelu(x: o.Op, approximate: str = "none") -> o.Op:
    if approximate == "none":
        return apply("gelu", x)
    return multiply(x, apply("sigmoid", multiply(add(x, multiply(_power(x, 3), 0.044715)), math.sqrt(8 / math.pi))))


# Each takes its tensors as operators, and then the operation's other arguments.
_FORMULAS: dict[str, tuple[int, Callable[..., o.Op]]] = {
    **{name: (1, partial(apply, name)) for name in ("relu", "abs", "sqrt", "exp", "log", "log1p", "tanh", "sigmoid")},
    **{name: (2, partial(apply, name)) for name in ("maximum", "minimum")},
    "add": (2, lambda a, b, alpha=1: add(a, multiply(b, alpha))),
    "sub": (2, lambda a, b, alpha=1: subtract(a, multiply(b, alpha))),
    "rsub": (2, lambda a, b, alpha=1: subtract(b, multiply(a, alpha))),
    "mul": (2, multiply),
    "div": (2, lambda a, b, rounding_mode=None: divide(a, b)),
    "neg": (1, lambda x: multiply(x, -1)),
    "pow": (1, _power),
    "reciprocal": (1, lambda x: _power(x, -1)),
    "rsqrt": (1, lambda x: _power(x, -0.5)),
    "gelu": (1, _gelu),
    "silu": (1, lambda x: multiply(x, apply("sigmoid", x))),
    "leaky_relu": (1, lambda x, negative_slope=0.01: apply("where", greater(x, 0), x, multiply(x, negative_slope))),
    "clamp_min": (2, partial(apply, "maximum")),
    "clamp_max": (2, partial(apply, "minimum")),
    "where": (3, partial(apply, "where")),
    "masked_fill": (3, lambda x, mask, value: apply("where", mask, value, x)),
    "gt": (2, greater),
    "lt": (2, lambda a, b: greater(b, a)),
    "ge": (2, lambda a, b: add(greater(a, b), apply("equal", a, b))),
    "le": (2, lambda a, b: add(greater(b, a), apply("equal", a, b))),
    "eq": (2, partial(apply, "equal")),
    "ne": (2, lambda a, b: subtract(1, apply("equal", a, b))),
    "bitwise_and": (2, multiply),
    "bitwise_or": (2, partial(apply, "maximum")),
    "bitwise_not": (1, lambda x: subtract(1, x)),
}


def _by_formula(name: str, call: Call, *arguments: Any, **more: Any) -> View:
    count, formula = _FORMULAS[name]
    truths = call.result.dtype == torch.bool
    expect(truths if name.startswith("bitwise") else not (truths and name == "add"), f"{name} of these types")
    expect(not any(isinstance(x, Tensor) for x in arguments[count:]) and not more.get("rounding_mode"), f"this {name}")
    return call.pointwise(lambda *xs: formula(*xs, *arguments[count:], **more), *arguments[:count])


RULES |= {name: partial(_by_formula, name) for name in _FORMULAS}


@rule("clamp", "hardtanh")
def _clamp(call: Call, x: Tensor, min: Any = None, max: Any = None) -> View:
    view = call.view(x)
    for function, limit in (("maximum", min), ("minimum", max)):
        view = view if limit is None else call.pointwise(partial(apply, function), view, limit)
    return view


@rule("_to_copy", "clone", "alias", "detach", "lift_fresh")
def _copy(call: Call, x: Tensor, **_: Any) -> View:
    new = call.result.dtype
    if new == torch.bool != x.dtype:
        return call.pointwise(_FORMULAS["ne"][1], x, 0)
    whole = not (new.is_floating_point or x.is_floating_point())
    expect(new in (x.dtype, torch.float32, torch.float64) or whole, f"a conversion to {new}")
    return call.view(x)


@rule("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty")
def _filled(call: Call, *_: Any, **__: Any) -> None:
    """A constant."""


# Views.


@rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(call: Call, x: Tensor, *_: Any) -> View:
    expect(call.result.dtype == x.dtype, "a view as another type")
    return call.view(x).reshaped(call.result.shape)


@rule("permute")
def _permute(call: Call, x: Tensor, order: Sequence[int]) -> View:
    return (view := call.view(x)).with_dims(view.dims[k] for k in order)


@rule("transpose", "t")
def _transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> View:
    dims = list((view := call.view(x)).dims)
    dims[first], dims[second] = dims[second], dims[first]
    return view.with_dims(dims)


@rule("expand")
def _expand(call: Call, x: Tensor, *_: Any, **__: Any) -> View:
    dims = [()] * (call.result.ndim - x.ndim) + list((view := call.view(x)).dims)
    return view.with_dims(dim or parts_of(size, call.sizes) for dim, size in zip(dims, call.result.shape, strict=True))


@rule("slice")
def _slice(call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> View:
    return ar.sliced(call.view(x), dim % x.ndim, range(x.shape[dim])[start:end:step])


@rule("select")
def _select(call: Call, x: Tensor, dim: int, index: int) -> View:
    view = ar.sliced(call.view(x), dim % x.ndim, range(x.shape[dim])[index:][:1])
    return view.with_dims(each for k, each in enumerate(view.dims) if k != dim % x.ndim)


@rule("split", "split_with_sizes")
def _split(call: Call, x: Tensor, _: Any, dim: int = 0) -> list[View]:
    ends = list(accumulate((part.shape[dim] for part in call.result), initial=0))
    return [ar.sliced(call.view(x), dim % x.ndim, range(*run)) for run in pairwise(ends)]


@rule("unbind")
def _unbind(call: Call, x: Tensor, dim: int = 0) -> list[View]:
    return [RULES["select"](call, x, dim, k) for k in range(x.shape[dim])]


@rule("diagonal")
def _diagonal(call: Call, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    expect(not offset, "a diagonal with an offset")
    return ar.diagonal(call.view(x), dim1 % x.ndim, dim2 % x.ndim)


@rule("cat")
def _cat(call: Call, xs: Sequence[Tensor], dim: int = 0) -> View:
    return ar.joined([call.view(x) for x in xs if x.numel()], dim % call.result.ndim)


@rule("stack")
def _stack(call: Call, xs: Sequence[Tensor], dim: int = 0) -> View:
    k = dim % call.result.ndim
    return ar.joined([view.with_dims([*view.dims[:k], (), *view.dims[k:]]) for view in map(call.view, xs)], k)


@rule("constant_pad_nd")
def _pad(call: Call, x: Tensor, pads: Sequence[int], value: float = 0) -> View:
    expect(min(pads) >= 0, "a negative padding")
    view = call.view(x)
    for k, before, after in zip(range(x.ndim)[::-1], pads[::2], pads[1::2], strict=False):
        ends = [
            of_constant(np.full((1,) * k + (n,) + (1,) * (x.ndim - k - 1), value), {}) if n else None
            for n in (before, after)
        ]
        view = ar.joined(list(filter(None, (ends[0], view, ends[1]))), k) if before or after else view
    return view


@rule("index_select")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> View:
    return ar.gathered(call.view(x), dim % x.ndim, call.index(index, x.shape[dim]))


# Reductions and norms.


def _reduction(how: Any, sign: int, call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    def signed(view: View) -> View:
        return view if sign > 0 else call.pointwise(multiply, view, -1)

    view = signed(ar.reduced(signed(call.view(x)), dims := _dims(x, dim), how))
    view = view if keepdim else view.with_dims(each for k, each in enumerate(view.dims) if k not in dims)
    return view if isinstance(call.result, Tensor) else [view]


RULES |= {name: partial(_reduction, name, 1) for name in ("sum", "mean", "max")}
RULES |= {"amax": RULES["max"], **dict.fromkeys(["min", "amin"], partial(_reduction, "max", -1))}


@rule("_softmax")
def _softmax(call: Call, x: Tensor, dim: int, _: bool) -> View:
    top = ar.reduced(call.view(x), _dims(x, dim), "max")
    powers = call.pointwise(lambda a, b: apply("exp", subtract(a, b)), x, top)
    return call.pointwise(divide, powers, ar.reduced(powers, _dims(x, dim), "sum"))


@rule("native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> list[View]:
    weight, bias = (
        call.weights(each, np.full(shape, usual, np.float32)).ravel() for each, usual in ((weight, 1), (bias, 0))
    )
    dims = range(x.ndim - len(shape), x.ndim)
    return [ar.on_channels(call.view(x), dims, lambda x: o.LayerNorm(x, weight, bias, epsilon))]


@rule("native_batch_norm")
def _batch_norm(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: float, epsilon: float
) -> list[View]:
    view, scale, shift = call.view(x), call.weights(weight, 1), call.weights(bias, 0)
    if own:
        view = ar.on_channels(view, [1], lambda x: o.Standardise(x, epsilon))
    else:
        scale = scale / np.sqrt(call.weights(variance) + epsilon)
        shift = shift - scale * call.weights(mean)
    constants = (np.reshape(each, (-1, *[1] * (x.ndim - 2))) for each in (scale, shift))
    return [call.pointwise(lambda x, scale, shift: add(multiply(x, scale), shift), view, *constants)]


# Products.


def _swapped(view: View) -> View:
    return view.with_dims([view.dims[0], view.dims[2], view.dims[1]])


@rule("mm", "bmm")
def _matrix_product(call: Call, a: Tensor, b: Tensor) -> View:
    def batched(x: Tensor) -> View:
        return (view := call.view(x)).with_dims([()] * (3 - x.ndim) + list(view.dims))

    def layer(view: View, weights: Tensor) -> View | None:
        stack = numbers(weights).reshape(-1, *weights.shape[-2:])
        if call.traced(weights) or any(part.named for size in stack.shape[1:] for part in parts_of(size, call.sizes)):
            return None
        if (stack == stack[0]).all():
            return ar.linear(view, stack[0], bulk=call.is_bulk(weights))
        by = ar.constant_index(np.arange(len(stack))[:, None], len(stack))
        return ar.linear(view.merged(0), stack, bulk=call.is_bulk(weights), by=by)

    found = None if call.traced(b) else layer(batched(a), b)
    if not call.traced(a) and (left := layer(_swapped(batched(b)), a.mT)):
        found = _swapped(left)
    found = found or ar.product(batched(a), batched(b))
    return found.with_dims(found.dims[-a.ndim :])


@rule("addmm")
def _affine(call: Call, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> View:
    return call.pointwise(lambda y, bias: add(multiply(y, alpha), multiply(bias, beta)), RULES["mm"](call, a, b), bias)


@rule("convolution")
def _convolution(call: Call, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *rest: Any) -> View:
    plain = {*weight.shape[2:], *stride} == {1} and not any(padding) and not rest[1] and rest[3] == 1
    expect(plain, "a convolution that is not 1 x 1")
    batch, channels, *space = (view := call.view(x)).dims
    matrix = call.weights(weight).reshape(weight.shape[:2]).T
    batch, *space, channels = (
        view := ar.linear(view.with_dims([batch, *space, channels]), matrix, bulk=call.is_bulk(weight))
    ).dims
    shift = np.reshape(call.weights(bias, 0), (-1, *[1] * len(space)))
    return call.pointwise(add, view.with_dims([batch, channels, *space]), shift)
