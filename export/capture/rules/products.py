"""Matrix products and layers."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from graphkiln.export.capture import arithmetic as ar
from graphkiln.export.capture import indexing
from graphkiln.export.capture.rules.base import RULES, Call, numbers, rule
from graphkiln.export.capture.rules.pointwise import add, multiply, subtract
from graphkiln.export.capture.views import View, parts_of
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.types import expect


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
        by = indexing.constant_index(np.arange(len(stack))[:, None], len(stack))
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
    shift = numbers(call.weights(bias, 0)).reshape((-1, *[1] * len(space)))
    return call.pointwise(add, view.with_dims([batch, channels, *space]), shift)


@rule("mv", "dot")
def _with_a_vector(call: Call, a: Tensor, b: Tensor) -> View:
    return ar.reduced(call.pointwise(multiply, a, b), [a.ndim - 1], "sum").with_dim(a.ndim - 1)


@rule("_cdist_forward", "_euclidean_dist")
def _distances(call: Call, a: Tensor, b: Tensor, p: float = 2, *_: Any) -> View:
    expect(p in (1, 2), f"a cdist with p = {p}")
    one, other = call.view(a), call.view(b)
    sides = one.with_dim(a.ndim - 1, (), one.dims[-1]), other.with_dim(b.ndim - 2, (), other.dims[-2])
    gaps = call.pointwise(subtract, *sides)
    terms = call.pointwise(lambda x: multiply(x, x) if p == 2 else apply("abs", x), gaps)
    total = ar.reduced(terms, [terms.ndim - 1], "sum").with_dim(terms.ndim - 1)
    return call.pointwise(partial(apply, "sqrt"), total) if p == 2 else total
