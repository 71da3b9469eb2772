"""A graphical model as a line of JSON: as its tables, or as a factor graph whose features are log-potentials."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items import arrays
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.schema import unknown

_TYPES = ("budget", "pair")


@dataclass(frozen=True, eq=False)
class ModelLine:
    """`tables[c]` lists logarithms with the last variable changing fastest, and null for log 0."""

    cardinalities: Any = None
    scopes: Any = None
    tables: Any = None
    num_variables: Any = None
    factors: Any = None
    variable_features: Any = None

    def model(self) -> GraphicalModel:
        tables, graph = (self.cardinalities, self.scopes, self.tables), (self.factors, self.variable_features)
        if self.num_variables is not None and tables == (None,) * 3:
            return from_factor_graph(FactorGraph(self.num_variables, self.factors or {}, self.variable_features))
        if (self.num_variables, *graph) != (None,) * 3 or not all(isinstance(each, list) for each in tables):
            raise InputError("give the lists cardinalities, scopes and tables; or a factor graph, with num_variables")
        states = arrays.integers("cardinalities", self.cardinalities)
        if states.ndim != 1 or not len(states) or states.min() < 1:
            raise InputError("cardinalities must list each variable's number of states, at least 1")
        limits.check_limit("the number of states", len(states) * int(states.max()), limits.TABLE_ENTRIES)
        if len(self.scopes) != len(self.tables):
            raise InputError(f"there are {len(self.scopes)} scopes and {len(self.tables)} tables; give one for each")
        checked = FactorGraph(len(states), {"tables": {"scopes": self.scopes}}).factors
        scopes, cardinalities, found = checked["tables"].scopes if checked else (), tuple(states.tolist()), []
        for c, (scope, listed) in enumerate(zip(scopes, self.tables, strict=True)):
            shape = [cardinalities[i] for i in scope]
            flat = isinstance(listed, list) and not any(isinstance(x, list) for x in listed)
            if not flat or len(listed) != math.prod(shape):
                raise InputError(f"table {c} must be one list of {math.prod(shape)} logarithms, with null for log 0")
            table = arrays.reals(f"table {c}", [0 if x is None else x for x in listed])
            found.append(np.where([x is None for x in listed], -np.inf, table).reshape(shape))
        return GraphicalModel(cardinalities, scopes, tuple(found))


def dump_model(model: GraphicalModel) -> dict[str, Any]:
    """As JSON values. A factor over no variables becomes one over the first."""
    flat = [t.ravel() if t.ndim else np.full(model.cardinalities[0], t) for t in model.tables]
    return {
        "cardinalities": list(model.cardinalities),
        "scopes": [list(scope or [0]) for scope in model.scopes],
        "tables": [[None if x == -math.inf else x for x in table.tolist()] for table in flat],
    }


def from_factor_graph(graph: FactorGraph) -> GraphicalModel:
    """A variable's features are its states' log-potentials, and a "pair" has its table's.

    A "budget" allows at most k of its variables to be in a state other than 0; its features are k - 1, one-hot.
    """
    n, states = graph.variable_features.shape
    if states < 2:
        raise InputError("variable_features must hold a log-potential for each of a variable's states, two at least")
    scopes: list[tuple[int, ...]] = [(i,) for i in range(n)]
    tables = list(graph.variable_features)
    for name, own in graph.factors.items():
        if name not in _TYPES:
            raise unknown("factor type", name, _TYPES)
        with located(f"the factors {name!r}"):
            if own.edge_features.size:
                raise InputError("they take no edge_features; leave those out")
            entries = sum(states ** min(64, len(scope)) for scope in own.scopes)
            limits.check_limit("the number of table entries", entries, limits.TABLE_ENTRIES)
            scopes += own.scopes
            tables += (_pairs if name == "pair" else _budgets)(own.scopes, own.features, states)
    return GraphicalModel((states,) * n, tuple(scopes), tuple(tables))


def budget_table(arity: int, states: int, most: int) -> np.ndarray:
    used = np.zeros((), np.int8)
    for _ in range(arity):
        used = used[..., None] + (np.arange(states) > 0)
    return np.where(used > most, -np.inf, 0.0)


def _pairs(scopes: tuple[tuple[int, ...], ...], features: np.ndarray, states: int) -> list[np.ndarray]:
    if features.shape[1] != states**2 or any(len(scope) != 2 for scope in scopes):
        raise InputError(f"each must have two variables, and as features the {states**2} entries of its table")
    return list(features.reshape(-1, states, states))


def _budgets(scopes: tuple[tuple[int, ...], ...], features: np.ndarray, states: int) -> list[np.ndarray]:
    if not np.isin(features, (0, 1)).all() or (features.sum(axis=1) != 1).any():
        raise InputError("the features must be one-hot: a 1 in place k - 1, from 0, for a budget of k")
    kinds = list(zip(map(len, scopes), (features.argmax(axis=1) + 1).tolist(), strict=True))
    tables = {(arity, most): budget_table(arity, states, most) for arity, most in set(kinds)}
    return [tables[kind] for kind in kinds]
