"""The functions of the operator Pointwise. A NaN stays one."""

import triton
import triton.language as tl


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _normal_tail(x: tl.tensor) -> tl.tensor:
    """The normal distribution's tail beyond |x|, by Abramowitz and Stegun's 7.1.26."""
    t = 1 / (1 + 0.231641888 * tl.abs(x))
    tail = t * (0.127414796 + t * (t * (0.710706871 + t * (t * 0.530702714 - 0.726576013)) - 0.142248368))
    return tail * tl.exp(-0.5 * x * x)


@triton.jit
def _sine(x: tl.tensor, AHEAD: tl.constexpr) -> tl.tensor:
    """sin(x + AHEAD * pi). Pi is split into three parts, whose multiples are exact for x up to 10,000."""
    halves = tl.floor(x * 0.318309886 + (AHEAD + 0.5))
    k = halves - AHEAD
    r = x - k * 3.140625 - k * 9.67502593994140625e-4 - k * 1.509957990978376432e-7
    square = r * r
    series = square * (1 / 120 + square * (square * (1 / 362880 - square * (1 / 39916800)) - 1 / 5040)) - 1 / 6
    return (r + r * square * series) * (1 - 2 * (halves - 2 * tl.floor(halves * 0.5)))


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
    elif NAME == "silu":
        y = x / (1 + tl.exp(-x))
    elif NAME == "floor":
        y = tl.floor(x)
    elif NAME == "sin" or NAME == "cos":
        y = _sine(x, 0.5 if NAME == "cos" else 0.0)
    elif NAME == "erf":
        square = x * x
        series = x * 1.128379167 * (1 + square * (square * (1 / 10 - square * (1 / 42)) - 1 / 3))
        y = tl.where(tl.abs(x) < 0.25, series, (1 - 2 * _normal_tail(x * 1.414213562)) * tl.where(x < 0, -1.0, 1.0))
    else:
        tl.static_assert(NAME == "gelu")
        tail = _normal_tail(x)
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
    elif NAME == "leaky_relu":
        y = tl.where(a > 0, a, a * b)
    elif NAME == "greater":
        y = tl.where(a > b, 1.0, 0.0)
    else:
        tl.static_assert(NAME == "equal")
        y = tl.where(a == b, 1.0, 0.0)
    return y
