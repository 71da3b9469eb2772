"""Operators from a checkpoint's weights, by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from graphkiln.runtime.program import operators as o


@dataclass(frozen=True)
class Layers:
    weights: Mapping[str, np.ndarray]

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.weights

    def linear(self, name: str, x: o.Op, *, bulk: bool = True) -> o.Op:
        weight = self.weights[f"{name}.weight"]
        bias = self.weights.get(f"{name}.bias", np.zeros(weight.shape[:1], np.float32))
        return o.Linear(x, weight, bias, bulk, place=name)

    def mlp(self, name: str, x: o.Op, depth: int, *, bulk: bool = True) -> o.Op:
        for k in range(depth):
            x = self.linear(f"{name}.{k}", relu(x) if k else x, bulk=bulk)
        return x


def relu(x: o.Op) -> o.Op:
    return o.apply("relu", x)


def total(*xs: o.Op) -> o.Op:
    return reduce(lambda a, b: o.apply("add", a, b), xs)


def affine(x: o.Op, factor: float, shift: float = 0) -> o.Op:
    return o.apply("add", o.apply("multiply", x, factor), shift)


def matrix(x: o.Op, weight: np.ndarray, by: o.Op | None = None, *, bulk: bool = False) -> o.Op:
    return o.Linear(x, np.ascontiguousarray(weight, np.float32), np.zeros(weight.shape[:-1], np.float32), bulk, by=by)
