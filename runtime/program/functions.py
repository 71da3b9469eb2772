"""The functions of the operator Pointwise, in NumPy. A comparison gives 1 or 0."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Function(NamedTuple):
    arity: int
    compute: Callable[..., Any]


_erf = np.vectorize(math.erf, otypes=[np.float64])

# kernels/pointwise.h lists them in this order.
FUNCTIONS = {
    "add": Function(2, np.add),
    "subtract": Function(2, np.subtract),
    "multiply": Function(2, np.multiply),
    "divide": Function(2, np.divide),
    "maximum": Function(2, np.maximum),
    "minimum": Function(2, np.minimum),
    "greater": Function(2, lambda a, b: 1.0 * (a > b)),
    "equal": Function(2, lambda a, b: 1.0 * (a == b)),
    "leaky_relu": Function(2, lambda x, slope: np.where(x > 0, x, x * slope)),
    "where": Function(3, lambda condition, a, b: np.where(condition != 0, a, b)),
    "relu": Function(1, lambda x: np.maximum(x, 0)),
    "abs": Function(1, np.abs),
    "sqrt": Function(1, np.sqrt),
    "exp": Function(1, np.exp),
    "log": Function(1, np.log),
    "log1p": Function(1, np.log1p),
    "tanh": Function(1, np.tanh),
    "sigmoid": Function(1, lambda x: 1 / (1 + np.exp(-x))),
    "gelu": Function(1, lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2),
    "erf": Function(1, _erf),
    "silu": Function(1, lambda x: x / (1 + np.exp(-x))),
    "floor": Function(1, np.floor),
    "sin": Function(1, np.sin),
    "cos": Function(1, np.cos),
}
