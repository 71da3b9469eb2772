"""A class for each variable of any factor graph, learned from the user's labels."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.factor_graph import FactorGraph, dump_factors
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require, unknown
from graphkiln.runtime.store.golden import INVENTED
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType, read_factor_graphs, variable_labels
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.data.batches import Batch, Collator
from graphkiln.train.data.splits import (
    SplitChoice,
    Splits,
    choose_split,
    fingerprint,
    labelled,
    random_split,
    with_targets,
)
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.fgnn.network import fgnn_cost
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score, Task, finite_experiment
from graphkiln.train.tasks.factors.growth import with_one_more, with_room
from graphkiln.train.tasks.factors.network import FactorNetwork, edge_kind


@dataclass(frozen=True)
class FactorData:
    symmetric: tuple[str, ...] = ()  # Types whose variables' order means nothing. They may then have any arity.
    validation: float = 0.1
    test: float = 0.1
    split_seed: int = 0

    def __post_init__(self) -> None:
        require(self.split_seed >= 0, "data.split_seed", self.split_seed, "at least 0")


@dataclass(frozen=True)
class FactorTask(Task):
    name: ClassVar[str] = FactorCodec.name
    ModelSettings: ClassVar[type[Any]] = FGNNConfig
    DataSettings: ClassVar[type[Any]] = FactorData
    EvaluationSettings: ClassVar[type[Any]] = SplitChoice
    selection: ClassVar[tuple[str, ...]] = ("error_rate", "loss")

    model: FGNNConfig
    encoding: FactorCodec

    @cached_property
    def codec(self) -> FactorCodec:
        return self.encoding

    def network(self) -> Network:
        return FactorNetwork(self.model, self.codec)

    @classmethod
    def prepare(cls, model: FGNNConfig, data: Any, train: TrainSettings, path: Path | None) -> Experiment:
        records = labelled(_read(path, ReadOptions()), path)
        with located(path):
            task = cls(model, _scaled_as(fit_codec(records, data.symmetric), train.start_from))
            parts = random_split([0] * len(records), data.validation, data.test, data.split_seed)
        return finite_experiment(task, task.collator(), records, Splits(fingerprint(records), *parts), train)

    def inherit(self, source: Task, weights: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
        """Require the same factor types and classes. Weights are matched by position, so other names would mix them."""
        if isinstance(source, FactorTask):
            theirs, ours = (([kind.name for kind in t.codec.types], list(t.codec.classes)) for t in (source, self))
            require(theirs == ours, "the pair of its factor types and classes", theirs, f"this data's, {ours}")
        return weights

    def collator(self) -> Collator:
        # One above the class's index, so that the padding's 0 means "no label".
        return Collator(self.codec, "tables", self.cost, lambda record: self.codec.class_indices(record.target) + 1)

    def loss(self, network: FactorNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
        """In training, each layer of the later half is asked for the answer, which keeps a deep stack stable."""
        output, features = network.trace(batch.inputs)
        logits = network.head(torch.stack(features[len(features) // 2 :] if network.training else features[-1:]))
        targets = (batch.targets - 1).expand(logits.shape[:-1])
        each = functional.cross_entropy(logits.flatten(0, 2), targets.flatten(), ignore_index=-1, reduction="none")
        # A mean over items, whatever their sizes, so that it does not depend on how they are grouped into passes.
        return (each.view(targets.shape).sum(-1) / (batch.targets > 0).sum(-1).clamp(min=1)).mean(), output

    def evaluate(
        self, predict: Predict, settings: Any, path: Path | None, options: ReadOptions, splits: Splits | None
    ) -> Iterator[Score]:
        condition, records = choose_split(labelled(_read(path, options), path), splits, settings.split)
        items, targets = [record.item for record in records], [record.target for record in records]
        found = {"model": predict(records), "commonest class": self.codec.trivial_outputs(items, targets)}
        for method, outputs in found.items():
            error = self.codec.errors(outputs, targets)["error_rate"]
            yield Score(method, len(records), {"accuracy": 1 - error, "error_rate": error}, condition)

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        return _read(path, options)

    def cost(self, form: str, dims: Dims) -> float:
        types = [
            (dims[f"factors{k}"], dims[f"factors{k}"] * (kind.positions or dims[f"arity{k}"]), edge_kind(kind))
            for k, kind in enumerate(self.codec.types)
        ]
        gathered = dims["variables"] * sum(dims[f"degree{k}"] for k in range(len(types)))
        return fgnn_cost(self.model, dims["variables"], types) + 50 * gathered * self.model.width * self.model.rounds

    def largest(self, seen: Dims, max_nodes: int | None) -> Dims:
        """Factors grow in step with the variables. Arity and degree get a quarter more at least."""
        return with_room(seen, max_nodes, seen)

    def grown(self, form: str, dims: Dims) -> Dims:
        return with_one_more(dims, (axis for axis in dims if axis.startswith("factors")))

    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        return [Record(_invented(self.codec, shapes[k % len(shapes)], rng)) for k in range(count)]

    def edge_cases(self, items: Sequence[FactorGraph], shapes: Sequence[Dims]) -> Iterator[tuple[str, FactorGraph]]:
        sizes = sorted({dims["variables"] for dims in shapes})
        typical = sorted(items, key=lambda item: item.num_variables)[len(items) // 2]
        n = typical.num_variables
        yield "one variable", _on_variables(typical, [0])
        yield "no factors", dataclasses.replace(typical, factors={})
        yield "relabelled", _on_variables(typical, np.random.default_rng(0).permutation(n).tolist())
        for size in sorted({size for limit in sizes for size in (limit, limit + 1) if size <= sizes[-1]}):
            nearest = min(items, key=lambda item: abs(item.num_variables - size))
            yield f"{size} variables", _on_variables(nearest, [k % nearest.num_variables for k in range(size)])
        yield f"{INVENTED}, with every type of factor", _invented(self.codec, shapes[0], np.random.default_rng(0))


def _scaled_as(codec: FactorCodec, start_from: str) -> FactorCodec:
    """With the features scaled as that checkpoint's weights expect them. `inherit` refuses any other difference."""
    source = read_checkpoint(start_from).task if start_from else None
    if not isinstance(source, FactorTask) or len(source.codec.types) != len(codec.types):
        return codec

    def kept(ours: Any, theirs: Any, *names: str) -> Any:
        alike = (name for name in names if getattr(ours, name).width == getattr(theirs, name).width)
        return dataclasses.replace(ours, **{name: getattr(theirs, name) for name in alike})

    types = (kept(*pair, "features", "edge_features") for pair in zip(codec.types, source.codec.types, strict=True))
    return dataclasses.replace(kept(codec, source.codec, "variable_features"), types=tuple(types))


def _invented(codec: FactorCodec, dims: Dims, rng: np.random.Generator) -> FactorGraph:
    """As many random factors as the shape has room for."""
    n, factors = dims["variables"], {}
    for k, kind in enumerate(codec.types):
        arity = min(n, kind.positions or dims[f"arity{k}"])
        scopes = random_scopes(n, dims[f"factors{k}"], arity, dims[f"degree{k}"], rng)
        edges = [kind.edge_features.invent(arity, rng) for _ in scopes]
        factors[kind.name] = {
            "scopes": scopes,
            "features": kind.features.invent(len(scopes), rng),
            "edge_features": edges,
        }
    return FactorGraph(n, factors, codec.variable_features.invent(n, rng))


def random_scopes(variables: int, most: int, arity: int, degree: int, rng: np.random.Generator) -> list[list[int]]:
    room, scopes = np.full(variables, degree), list[list[int]]()
    while len(scopes) < most and np.count_nonzero(room) >= arity:
        scopes.append(rng.choice(np.flatnonzero(room), arity, replace=False).tolist())
        room[scopes[-1]] -= 1
    return scopes


def _on_variables(graph: FactorGraph, variables: list[int]) -> FactorGraph:
    """The factors that lie within `variables`, renumbered. A repeated variable is an isolated copy."""
    position, factors = {i: k for k, i in reversed(list(enumerate(variables)))}, {}
    for name, own in graph.factors.items():
        kept = [c for c, scope in enumerate(own.scopes) if position.keys() >= set(scope)]
        factors[name] = {key: [rows[c] for c in kept] for key, rows in dump_factors(own).items()}
        factors[name]["scopes"] = [[position[i] for i in scope] for scope in factors[name]["scopes"]]
    return FactorGraph(len(variables), factors, graph.variable_features[variables])


def _read(path: Path | None, options: ReadOptions) -> list[Record]:
    if path is None:
        raise InputError("this task needs factor graphs in JSON Lines; pass --data")
    return with_targets(read_factor_graphs(path, options), variable_labels)


def fit_codec(records: Sequence[Record], symmetric: Sequence[str]) -> FactorCodec:
    def scaling(name: str, parts: list[np.ndarray]) -> Scaling:
        if len({part.shape[1] for part in parts}) > 1:
            raise InputError(f"the graphs' {name} differ in width; give all the same columns")
        return Scaling.fit(np.concatenate(parts))

    graphs: list[FactorGraph] = [record.item for record in records]
    names, types = sorted({name for graph in graphs for name in graph.factors}), []
    for name in set(symmetric) - set(names):
        raise unknown("factor type", name, names)
    for name in names:
        own = [graph.factors[name] for graph in graphs if name in graph.factors]
        edges = scaling(f"edge_features of {name!r}", [each.edge_features for each in own])
        positions = 0 if edges.width or name in symmetric else max(len(s) for each in own for s in each.scopes)
        types.append(
            FactorType(name, scaling(f"features of {name!r}", [each.features for each in own]), edges, positions)
        )
    classes = sorted(
        {label for record in records for label in record.target} - {None}, key=lambda c: (isinstance(c, str), c)
    )
    if not types or len(set(map(str, classes))) < max(2, len(classes)):
        raise InputError(
            f"training needs some factors and two or more distinct classes; there are {names} and {classes}"
        )
    return FactorCodec(
        scaling("variable_features", [g.variable_features for g in graphs]), tuple(types), tuple(classes)
    )
