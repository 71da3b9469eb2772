"""Reductions and norms."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from torch import Tensor

from graphkiln.export.capture import arithmetic as ar
from graphkiln.export.capture.rules.base import RULES, Call, dims_of, numbers, rule
from graphkiln.export.capture.rules.pointwise import add, divide, multiply, nonzero, subtract
from graphkiln.export.capture.views import Part, View, parts_of, positions
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.steps import derived
from graphkiln.runtime.program.types import expect


def _reduced(call: Call, x: Any, dim: Any, keepdim: bool, how: Any, sign: int = 1) -> View:
    def signed(view: View) -> View:
        return view if sign > 0 else call.pointwise(multiply, view, -1)

    view = signed(ar.reduced(signed(call.view(x)), dims := dims_of(x, dim)[: x.ndim], how))
    return view if keepdim else view.with_dims(each for k, each in enumerate(view.dims) if k not in dims)


def _reduction(how: Any, sign: int, call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    view = _reduced(call, x, dim, keepdim, how, sign)
    if isinstance(call.result, Tensor):
        return view
    return [view, _position(sign, call, x, dim, keepdim)] if _is_plain(call.view(x).dims[dim]) else [view]


def _is_plain(dim: Sequence[Part]) -> bool:
    return len(dim) < 2 or not any(part.named for part in dim)


def _position(sign: int, call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> View:
    """The position of the first maximum or minimum."""
    view, dim = (call.view(x).reshaped([x.numel()]), 0) if dim is None else (call.view(x), dim % x.ndim)
    view = view if len(view.dims[dim]) == 1 else view.merged(dim)
    numbers = positions(view.dims[dim][0]) if view.dims[dim] else call.view([0])
    numbers = numbers.with_dims([*numbers.dims, *[()] * (view.ndim - dim - 1)])
    best = _reduced(call, view, dim, True, "max", sign)
    found = call.pointwise(lambda x, best, k: apply("where", apply("equal", x, best), k, 2.0**30), view, best, numbers)
    return _reduced(call, found, dim, keepdim, "max", -1)


def _truth(sign: int, call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> View:
    return _reduced(call, call.pointwise(nonzero, x), dim, keepdim, "max", sign)


RULES |= {name: partial(_reduction, name, 1) for name in ("sum", "mean", "max")}
RULES |= {"amax": RULES["max"], **dict.fromkeys(["min", "amin"], partial(_reduction, "max", -1))}
RULES |= {"argmax": partial(_position, 1), "argmin": partial(_position, -1)}
RULES |= {"any": partial(_truth, 1), "all": partial(_truth, -1)}


@rule("var_mean")
def _moments(call: Call, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> list[View]:
    centred = call.pointwise(subtract, x, _reduced(call, x, dim, True, "mean"))
    squares = _reduced(call, call.pointwise(lambda x: multiply(x, x), centred), dim, keepdim, "sum")
    sizes: list[o.Op] = [o.size(part.axis) for k in dims_of(x, dim) for part in centred.dims[k]]
    count = reduce(multiply, sizes or [o.constant(1)])
    free = apply("maximum", subtract(count, 1 if correction is None else correction), 0)
    return [call.pointwise(lambda x: divide(x, free), squares), _reduced(call, x, dim, keepdim, "mean")]


@rule("var")
def _variance(*args: Any, **kwargs: Any) -> Any:
    return RULES["var_mean"](*args, **kwargs)[0]


@rule("std")
def _deviation(call: Call, *args: Any, **kwargs: Any) -> View:
    return call.pointwise(partial(apply, "sqrt"), RULES["var"](call, *args, **kwargs))


@rule("_softmax")
def _softmax(call: Call, x: Tensor, dim: int, _: bool) -> View:
    return ar.softmax(call.view(x), dim % x.ndim)


@rule("_safe_softmax")
def _attention(call: Call, x: Tensor, dim: int, dtype: Any = None) -> View:
    """A row that is all masked gives zeros."""
    masked = call.pointwise(partial(apply, "equal"), _reduced(call, x, dim, True, "max"), -np.inf)
    return call.pointwise(partial(apply, "where"), masked, 0, ar.softmax(call.view(x), dim % x.ndim))


@rule("native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> list[View]:
    expect(not any(part.named for size in shape for part in parts_of(size, call.sizes)), "a layer norm along a size")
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
    if own and any(part.named for part in view.dims[1]):
        view = _standardised(call, x, [0, *range(2, x.ndim)], epsilon)
    elif own:
        view = ar.on_channels(view, [1], lambda x: o.Standardise(x, epsilon))
    else:
        deviation = derived("sqrt", derived("add", call.weights(variance), numbers(epsilon)))
        scale = derived("divide", numbers(scale), deviation)
        shift = derived("subtract", numbers(shift), derived("multiply", scale, call.weights(mean)))
    return [_scaled(call, view, scale, shift)]


@rule("native_group_norm")
def _group_norm(call: Call, x: Tensor, weight: Any, bias: Any, *sizes: Any) -> list[View]:
    *_, groups, epsilon = sizes
    view = call.view(x).reshaped([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    view = _standardised(call, view, range(2, view.ndim), epsilon).reshaped(x.shape)
    return [_scaled(call, view, call.weights(weight, 1), call.weights(bias, 0))]


def _standardised(call: Call, x: Any, dims: Sequence[int], epsilon: float) -> View:
    variance, mean = RULES["var_mean"](call, x, list(dims), 0, True)
    return call.pointwise(lambda x, m, v: divide(subtract(x, m), apply("sqrt", add(v, epsilon))), x, mean, variance)


def _scaled(call: Call, view: View, scale: Any, shift: Any) -> View:
    """Scale and shift the view along its second dimension."""
    constants = (numbers(each).reshape((-1, *[1] * (view.ndim - 2))) for each in (scale, shift))
    return call.pointwise(lambda x, scale, shift: add(multiply(x, scale), shift), view, *constants)
