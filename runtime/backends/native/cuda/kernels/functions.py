"""The functions of the operator Pointwise. A NaN stays one."""

import triton
import triton.language as tl


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def unary(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        y = larger(x, 0.0)
    elif NAME == "abs":
        y = tl.abs(x)
    elif NAME == "sqrt":
        y = tl.sqrt_rn(x)
    elif NAME == "exp":
        y = tl.exp(x)
    elif NAME == "log":
        y = tl.log(x)
    elif NAME == "log1p":  # With a term for what the sum has rounded away.
        y = tl.log(1 + x) + tl.where(tl.abs(x) < 0.5, (x - ((1 + x) - 1)) / (1 + x), 0.0)
    elif NAME == "tanh":
        square = x * x
        series = x + x * square * (square * (2 / 15 + square * (square * (62 / 2835) - 17 / 315)) - 1 / 3)
        y = tl.where(tl.abs(x) < 0.25, series, 1 - 2 / (tl.exp(2 * x) + 1))
    elif NAME == "sigmoid":
        y = 1 / (1 + tl.exp(-x))
    else:  # The normal distribution's tail, from Abramowitz and Stegun's 7.1.26.
        tl.static_assert(NAME == "gelu")
        t = 1 / (1 + 0.231641888 * tl.abs(x))
        tail = t * (0.127414796 + t * (t * (0.710706871 + t * (t * 0.530702714 - 0.726576013)) - 0.142248368))
        tail *= tl.exp(-0.5 * x * x)
        y = x * tl.where(x < 0, tail, 1 - tail)
    return y


@triton.jit
def binary(a: tl.tensor, b: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "add":
        y = a + b
    elif NAME == "subtract":
        y = a - b
    elif NAME == "multiply":
        y = a * b
    elif NAME == "divide":
        y = a / b
    elif NAME == "maximum":
        y = larger(a, b)
    elif NAME == "minimum":
        y = -larger(-a, -b)
    elif NAME == "greater":
        y = tl.where(a > b, 1.0, 0.0)
    else:
        tl.static_assert(NAME == "equal")
        y = tl.where(a == b, 1.0, 0.0)
    return y
