"""A graphical model as the factor graph that the constructed max-product FGNN reads."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.readers.uai import read_uai
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import corner


@dataclass(frozen=True)
class Capacity:
    """All that the constructed weights depend on."""

    states: int
    arity: int
    degree: int  # The most factors at a variable.
    floor: float  # Log 0 is this far below a table's largest entry: further than all finite entries can add up to.

    @classmethod
    def of(cls, model: GraphicalModel) -> "Capacity":
        unary, rest = model.reduced({})
        ranges = sum(float(np.ptp(finite)) for t in (*unary, *rest.tables) if (finite := t[np.isfinite(t)]).size)
        degrees = Counter(i for scope in rest.scopes for i in scope)
        arity = max(map(len, rest.scopes), default=2)
        return cls(max(2, *model.cardinalities), arity, max(degrees.values(), default=1), 2 * ranges + 1)


@dataclass(frozen=True)
class PotentialCodec(FactorCodec):
    """Tables are padded to the capacity, and shifted so that log 0 is 0 and all else is above it.

    An edge's one-hot type is its position in the factor and its slot at the variable.
    """

    name: ClassVar[str] = "max-product"
    capacity: Capacity

    @classmethod
    def of(cls, c: Capacity) -> "PotentialCodec":
        table = FactorType("table", Scaling.identity(c.states**c.arity), Scaling.identity(c.arity * c.degree), 0)
        return cls(Scaling.identity(c.states), (table,), tuple(range(c.states)), c)

    def accept(self, item: Any) -> FactorGraph:
        return self._convert(item) if isinstance(item, GraphicalModel) else super().accept(item)

    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        options.allow("a graphical model")
        return iter([Record(read_uai(path), None, path.name, str(path))])

    def _convert(self, model: GraphicalModel) -> FactorGraph:
        c, needs = self.capacity, Capacity.of(model)
        if needs.states > c.states or needs.arity > c.arity or needs.degree > c.degree or needs.floor > 2 * c.floor - 1:
            raise InputError(f"the model needs {needs}, and the network has {c}; construct one for this model")
        unary, rest = model.reduced({})
        slots: Counter[int] = Counter()
        types = np.eye(c.arity * c.degree)
        edges = []
        for scope in rest.scopes:
            edges.append([types[p * c.degree + slots[i]] for p, i in enumerate(scope)])
            slots.update(scope)
        # Repeating a table along the axes that it lacks leaves its maxima as they are.
        tables = [np.repeat(self._shifted(t).ravel(), c.states ** (c.arity - t.ndim)) for t in rest.tables]
        factors = {"scopes": rest.scopes, "features": tables, "edge_features": edges}
        return FactorGraph(len(unary), {"table": factors}, [self._shifted(values) for values in unary])

    def _shifted(self, table: np.ndarray) -> np.ndarray:
        padded = np.zeros((self.capacity.states,) * table.ndim)
        if np.isfinite(top := table.max()):
            padded[corner(table.shape)] = np.maximum(table - top + self.capacity.floor, 0)
        return padded
