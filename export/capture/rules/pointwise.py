"""Rules for operations that work on each number by itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphkiln.export.capture.rules.base import RULES, Call, numbers, rule
from graphkiln.export.capture.views import View
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.functions import FUNCTIONS
from graphkiln.runtime.program.operators import apply
from graphkiln.runtime.program.steps import computed
from graphkiln.runtime.program.types import expect

add, subtract, multiply, divide, greater = (
    partial(apply, name) for name in ("add", "subtract", "multiply", "divide", "greater")
)


def nonzero(x: o.Op) -> o.Op:
    return subtract(1, apply("equal", x, 0))


def _power(x: o.Op, exponent: float) -> o.Op:
    if exponent < 0:
        return divide(1, _power(x, -exponent))
    if exponent % 1:
        return apply("sqrt", x) if exponent == 0.5 else apply("exp", multiply(apply("log", x), exponent))
    expect(1 <= exponent <= 16, f"a power of {exponent}")
    return x if exponent == 1 else multiply(x, _power(x, exponent - 1))


def _ceil(x: o.Op) -> o.Op:
    return multiply(apply("floor", multiply(x, -1)), -1)


def _truncated(x: o.Op) -> o.Op:
    return apply("where", greater(0, x), _ceil(x), apply("floor", x))


def _quotient(a: o.Op, b: o.Op, rounding: str) -> o.Op:
    """Integer division. Adding a half keeps a rounding error from making the quotient one too small."""
    whole = apply("floor", divide(add(a, apply("where", greater(b, 0), 0.5, -0.5)), b))
    return (
        whole
        if rounding == "floor"
        else add(whole, multiply(greater(0, whole), nonzero(subtract(a, multiply(whole, b)))))
    )


def _gelu(x: o.Op, approximate: str = "none") -> o.Op:
    if approximate == "none":
        return apply("gelu", x)
    return multiply(x, apply("sigmoid", multiply(add(x, multiply(_power(x, 3), 0.044715)), math.sqrt(8 / math.pi))))


# Each takes its tensors as operators, and then the operation's other arguments.
_FORMULAS: dict[str, tuple[int, Callable[..., o.Op]]] = {
    **{name: (1, partial(apply, name)) for name, function in FUNCTIONS.items() if function.arity == 1},
    **{name: (2, partial(apply, name)) for name in ("maximum", "minimum")},
    "add": (2, lambda a, b, alpha=1: add(a, multiply(b, alpha))),
    "sub": (2, lambda a, b, alpha=1: subtract(a, multiply(b, alpha))),
    "rsub": (2, lambda a, b, alpha=1: subtract(b, multiply(a, alpha))),
    "mul": (2, multiply),
    "neg": (1, lambda x: multiply(x, -1)),
    "expm1": (1, lambda x: multiply(apply("tanh", multiply(x, 0.5)), add(apply("exp", x), 1))),
    "ceil": (1, _ceil),
    "trunc": (1, _truncated),
    "sign": (1, lambda x: subtract(greater(x, 0), greater(0, x))),
    "isnan": (1, lambda x: subtract(1, apply("equal", x, x))),
    "isinf": (1, lambda x: apply("equal", apply("abs", x), np.inf)),
    "reciprocal": (1, lambda x: _power(x, -1)),
    "rsqrt": (1, lambda x: _power(x, -0.5)),
    "gelu": (1, _gelu),
    "leaky_relu": (1, lambda x, negative_slope=0.01: apply("leaky_relu", x, negative_slope)),
    "_prelu_kernel": (2, partial(apply, "leaky_relu")),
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
    "bitwise_xor": (2, lambda a, b: nonzero(subtract(a, b))),
    "logical_and": (2, lambda a, b: multiply(nonzero(a), nonzero(b))),
    "logical_or": (2, lambda a, b: apply("maximum", nonzero(a), nonzero(b))),
    "logical_not": (1, lambda x: apply("equal", x, 0)),
}


def _by_formula(name: str, call: Call, *arguments: Any, **more: Any) -> View:
    count, formula = _FORMULAS[name]
    truths = call.result.dtype == torch.bool
    expect(truths if name.startswith("bitwise") else not (truths and name == "add"), f"{name} of these types")
    expect(not any(isinstance(x, Tensor) for x in arguments[count:]), f"this {name}")
    return call.pointwise(lambda *xs: formula(*xs, *arguments[count:], **more), *arguments[:count])


RULES |= {name: partial(_by_formula, name) for name in _FORMULAS}


@rule("div")
def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> View:
    expect(not (rounding_mode and call.result.is_floating_point()), "a rounded div of reals")
    return call.pointwise(partial(_quotient, rounding=rounding_mode) if rounding_mode else divide, a, b)


def _remainder(rounding: str, call: Call, a: Any, b: Any) -> View:
    return call.pointwise(lambda a, b, whole: subtract(a, multiply(whole, b)), a, b, RULES["div"](call, a, b, rounding))


RULES |= {"remainder": partial(_remainder, "floor"), "fmod": partial(_remainder, "trunc")}
RULES["floor_divide"] = partial(RULES["div"], rounding_mode="floor")


@rule("pow")
def _pow(call: Call, x: Any, exponent: Any) -> View:
    if not isinstance(exponent, Tensor):
        return call.pointwise(lambda x: _power(x, exponent), x)
    expect(not call.traced(x) and (numbers(x) > 0).all(), "a pow with a tensor as its exponent")
    return call.pointwise(lambda a, b: apply("exp", multiply(a, b)), computed(np.log(numbers(x))), exponent)


@rule("hardtanh")
def _hardtanh(call: Call, x: Tensor, min_val: float = -1, max_val: float = 1) -> Any:
    return RULES["clamp"](call, x, min_val, max_val)


@rule("clamp")
def _clamp(call: Call, x: Tensor, min: Any = None, max: Any = None) -> View:
    view = call.view(x)
    for function, limit in (("maximum", min), ("minimum", max)):
        view = view if limit is None else call.pointwise(partial(apply, function), view, limit)
    return view


@rule("_to_copy", "clone", "alias", "detach", "lift_fresh")
def _converted(call: Call, x: Any, **_: Any) -> View:
    new, old = call.result.dtype, torch.as_tensor(x).dtype
    expect(
        new in (old, torch.float32, torch.float64) or not (new.is_floating_point or new.is_complex),
        f"a conversion to {new}",
    )
    if new == torch.bool != old:
        return call.pointwise(nonzero, x)
    return call.pointwise(_truncated, x) if old.is_floating_point and not new.is_floating_point else call.view(x)


@rule("copy", "fill", "zero")
def _overwritten(call: Call, _: Tensor, source: Any = 0, *__: Any) -> View:
    return call.broadcast(RULES["_to_copy"](call, source), call.result.shape)


@rule(
    "zeros_like",
    "ones_like",
    "full_like",
    "empty_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
    "new_empty_strided",
)
def _filled(call: Call, *_: Any, **__: Any) -> None:
    """A constant."""
