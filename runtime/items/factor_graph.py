"""The factor graph input type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items import arrays
from graphkiln.runtime.schema import unknown

_KEYS = ("scopes", "features", "edge_features")


@dataclass(frozen=True, eq=False)
class Factors:
    """All factors of one type, checked."""

    scopes: tuple[tuple[int, ...], ...]
    features: np.ndarray  # (factors, width); the width may be 0.
    edge_features: np.ndarray  # (edges, width), in the order of the scopes.


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """Variables 0 to `num_variables` - 1, and factors of any arity.

    `factors` maps each type's name to a dictionary. Its "scopes" lists each factor's variables, in an order
    that matters. It may have "features", a row for each factor, and "edge_features", for each factor a row for
    each of its variables.
    """

    num_variables: int
    factors: Mapping[str, Any] = field(default_factory=dict)
    variable_features: Any = None

    def __post_init__(self) -> None:
        n = self.num_variables
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
            raise InputError(f"num_variables is {n!r}, but must be a whole number, at least 1")
        limits.check_limit("the number of variables", n, limits.VARIABLES)
        if not isinstance(self.factors, Mapping):
            raise InputError('factors must map each type to its factors, as in {"pair": {"scopes": [[0, 1]]}}')
        checked = {}
        for name, value in self.factors.items():
            with located(f"the factors {name!r}"):
                checked[str(name)] = _factors(value, n)
        object.__setattr__(self, "num_variables", int(n))
        object.__setattr__(self, "factors", {name: each for name, each in sorted(checked.items()) if each.scopes})
        object.__setattr__(self, "variable_features", _rows("variable_features", self.variable_features, n, "variable"))


def _factors(value: Any, variables: int) -> Factors:
    if isinstance(value, Factors):
        value = dump_factors(value)
    if not isinstance(value, Mapping) or "scopes" not in value:
        raise InputError('give a dictionary with "scopes", such as {"scopes": [[0, 1], [1, 2]]}')
    for key in value:
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
    sizes, members = _ragged("scopes", value["scopes"])
    limits.check_limit("the number of factors", len(sizes), limits.FACTORS)
    flat = arrays.integers("scopes", members)
    if flat.ndim != 1:
        raise InputError("each of the scopes must be a list of variables")
    listed, starts = flat.tolist(), np.cumsum([0, *sizes]).tolist()
    scopes = tuple(tuple(listed[start : start + size]) for start, size in zip(starts, sizes, strict=False))
    for scope in scopes:
        if not scope or not 0 <= min(scope) <= max(scope) < variables or len(set(scope)) < len(scope):
            raise InputError(f"the scope {list(scope)} must list different variables from 0 to {variables - 1}")
    edge_rows = None
    if value.get("edge_features") is not None:
        edge_sizes, edge_rows = _ragged("edge_features", value["edge_features"])
        if edge_sizes != sizes:
            raise InputError("edge_features must have, for each factor, one row for each of its variables")
    features = _rows("features", value.get("features"), len(scopes), "factor")
    return Factors(scopes, features, _rows("edge_features", edge_rows, len(listed), "edge"))


def dump_factors(factors: Factors) -> dict[str, Any]:
    """As the dictionary that FactorGraph takes, in JSON values."""
    plain: dict[str, Any] = {"scopes": [list(scope) for scope in factors.scopes]}
    if factors.features.size:
        plain["features"] = factors.features.tolist()
    if factors.edge_features.size:
        rows = iter(factors.edge_features.tolist())
        plain["edge_features"] = [[next(rows) for _ in scope] for scope in factors.scopes]
    return plain


def _ragged(name: str, lists: Any) -> tuple[list[int], list[Any]]:
    try:
        return [len(each) for each in lists], [entry for each in lists for entry in each]
    except TypeError:
        raise InputError(f"{name} must be a list with one list for each factor") from None


def _rows(name: str, value: Any, count: int, per: str) -> np.ndarray:
    return np.zeros((count, 0)) if value is None else arrays.features(name, value, count, per)
