"""The constructed max-product FGNN of `solve --fgnn` as a task, so that it exports and verifies like a trained one."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.readers.uai import read_uai
from graphkiln.runtime.solvers.max_product import propagate
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.factors.potentials import Capacity, PotentialCodec
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.data.splits import Splits
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score
from graphkiln.train.tasks.factors.constructed import MaxProductNetwork
from graphkiln.train.tasks.factors.task import FactorTask, random_scopes


@dataclass(frozen=True)
class MaxProductTask(FactorTask):
    """Of `model` only `repeats` is read: the number of iterations."""

    name: ClassVar[str] = PotentialCodec.name
    encoding: PotentialCodec

    @classmethod
    def for_model(cls, model: GraphicalModel, iterations: int) -> "MaxProductTask":
        capacity = Capacity.of(model)
        MaxProductNetwork.require_small(capacity)
        return cls(FGNNConfig(layers=1, repeats=iterations), PotentialCodec.of(capacity))

    def network(self) -> MaxProductNetwork:
        return MaxProductNetwork(self.encoding.capacity, self.model.repeats)

    @classmethod
    def prepare(cls, model: FGNNConfig, data: Any, train: TrainSettings, path: Path | None) -> Experiment:
        raise InputError("this network is constructed, not trained; run `graphkiln solve MODEL.uai --fgnn CKPT`")

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        """The model, and copies with each table's entries shuffled. They have its structure and its range."""
        model, rng = self._read(path, options), np.random.default_rng(0)
        unary, rest = model.reduced({})
        scopes, tables = (*((i,) for i in range(len(unary))), *rest.scopes), (*unary, *rest.tables)
        shuffled = [
            dataclasses.replace(model, scopes=scopes, tables=tuple(map(rng.permuted, tables))) for _ in range(count - 1)
        ]
        with located(path):
            return [
                Record(self.codec.accept(each), None, k, f"{path}, copy {k}")
                for k, each in enumerate([model, *shuffled])
            ]

    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        """Random tables, whose ranges add up to no more than the network can hold."""
        c, records = self.encoding.capacity, []
        for k in range(count):
            n = (dims := shapes[k % len(shapes)])["variables"]
            arity, degree = min(n, c.arity, dims["arity0"]), min(c.degree, dims["degree0"])
            scopes = [*zip(range(n)), *map(tuple, random_scopes(n, dims["factors0"], arity, degree, rng))]
            tables = (rng.uniform(0, (c.floor - 1) / 2 / len(scopes), (c.states,) * len(scope)) for scope in scopes)
            records.append(Record(self.codec.accept(GraphicalModel((c.states,) * n, tuple(scopes), tuple(tables)))))
        return records

    def evaluate(
        self, predict: Predict, settings: Any, path: Path | None, options: ReadOptions, splits: Splits | None
    ) -> Iterator[Score]:
        model = self._read(path, options)
        [beliefs] = predict([Record(self.codec.accept(model), place=str(path))])
        ours = [int(row[:states].argmax()) for row, states in zip(beliefs, model.cardinalities, strict=True)]
        for method, assignment in (("model", ours), ("max-product on the tables", propagate(model, {}).assignment)):
            yield Score(method, 1, {"log_value": model.log_value(assignment)})

    def cost(self, form: str, dims: Dims) -> float:
        c = self.encoding.capacity
        per_edge = 4 * (c.arity * c.states**c.arity) ** 2
        return float(
            self.model.repeats
            * (dims["factors0"] * dims["arity0"] * per_edge + 1e3 * dims["variables"] * dims["degree0"])
        )

    def _read(self, path: Path | None, options: ReadOptions) -> GraphicalModel:
        options.allow("a graphical model")
        if path is None:
            raise InputError("this task needs a model in UAI format; pass --data")
        return read_uai(path)
