"""Learning MAP inference from exact solutions, on instances drawn afresh for every step (FGNN paper, section 4.1)."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train.data.batches import Batch, to_torch
from graphkiln.train.data.splits import SplitChoice, Splits
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score, Stream
from graphkiln.train.tasks.factors import map_solvers
from graphkiln.train.tasks.factors.map_instances import WINDOW, Instances, MapSet, draw, exact_map
from graphkiln.train.tasks.factors.task import FactorTask

_GROUP = 250  # Instances that are drawn and solved together.
_SOLVERS = {
    "max-product": map_solvers.max_product,
    "MPLP": map_solvers.mplp,
    "LP relaxation": map_solvers.linear_programme,
}


@dataclass(frozen=True)
class MapData:
    sets: tuple[MapSet, ...] = ("d1", "d2", "d3", "d4")  # Steps take them in turn; name one twice for more of it.
    window: int = WINDOW  # How many variables of each budget window the network's factor joins.
    instances_per_epoch: int = 6400
    held_out_instances: int = 200  # Of each set, for validation.

    def __post_init__(self) -> None:
        require(self.sets, "data.sets", self.sets, "at least one")
        require(2 <= self.window <= WINDOW, "data.window", self.window, f"from 2 to {WINDOW}")
        for name in ("instances_per_epoch", "held_out_instances"):
            require(getattr(self, name) >= 1, f"data.{name}", getattr(self, name), "at least 1")


@dataclass(frozen=True)
class Sample:
    instances: int = 1000
    scale: float = 1.0  # Every log-potential is multiplied by this, which leaves the optimum as it is.
    baselines: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        require(1 <= self.instances <= 10**7, "instances", self.instances, "from 1 to 10 million")
        require(1e-9 <= self.scale <= 1e9, "scale", self.scale, "from 1e-9 to 1e9")
        require(self.seed >= 0, "seed", self.seed, "at least 0")


@dataclass(frozen=True)
class MapEvaluation(Sample):
    sets: tuple[MapSet, ...] = ()  # By default those of training.


@dataclass(frozen=True)
class MapTask(FactorTask):
    """A FactorTask for the paper's MAP problems. Without --data, export and evaluation draw their own instances."""

    name: ClassVar[str] = "map"
    DataSettings: ClassVar[type[Any]] = MapData
    EvaluationSettings: ClassVar[type[Any]] = MapEvaluation

    data: MapData

    @classmethod
    def prepare(cls, model: FGNNConfig, data: MapData, train: TrainSettings, path: Path | None) -> Experiment:
        if path is not None:
            raise InputError("this recipe makes its own instances; to train on your own, use factor-graph")
        budget = FactorType("budget", Scaling((0.0,) * (WINDOW - 1), (0.5,) * (WINDOW - 1)), Scaling(), data.window)
        pair = FactorType("pair", Scaling((0.0, 0.0, 0.0, 1.0), (0.5,) * 4), Scaling(), 2)
        task = cls(model, FactorCodec(Scaling((0.5, 0.5), (0.25, 0.25)), (budget, pair), (0, 1)), data)
        collator, rng = task.collator(), np.random.default_rng([train.seed, 0, Stream.VALIDATION])
        records = task._sample(data.held_out_instances * len(set(data.sets)), rng)
        validation = collator.passes([collator.encode(record) for record in records])
        return Experiment(task, _Drawn(task, train.batch_size), {"validation": validation}, "")

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        if path is not None:
            return super().examples(path, options, count)
        return self._sample(count, np.random.default_rng([0, 0, Stream.EXAMPLES]))

    def evaluate(
        self, predict: Predict, settings: MapEvaluation, path: Path | None, options: ReadOptions, splits: Splits | None
    ) -> Iterator[Score]:
        if path is not None:
            yield from super().evaluate(predict, SplitChoice(), path, options, None)
            return
        for name in settings.sets or dict.fromkeys(self.data.sets):
            yield from scores_on(name, predict, settings, self.data.window)

    def records(self, instances: Instances, truth: np.ndarray) -> list[Record]:
        return as_records(instances, truth, self.data.window)

    def _sample(self, count: int, rng: np.random.Generator) -> list[Record]:
        sets = list(dict.fromkeys(self.data.sets))
        groups = [draw(sets[k % len(sets)], min(8, count - 8 * k), rng) for k in range(-(-count // 8))]
        records = [record for group in groups for record in self.records(group, exact_map(group))]
        return [dataclasses.replace(record, id=k, place=f"instance {k}") for k, record in enumerate(records)]


def scores_on(name: MapSet, predict: Predict, settings: Sample, window: int = WINDOW) -> Iterator[Score]:
    rng = np.random.default_rng([settings.seed, 0, Stream.EVALUATION, *name.encode()])
    found: dict[str, list[np.ndarray]] = {}
    for start in range(0, settings.instances, _GROUP):
        instances = draw(name, min(_GROUP, settings.instances - start), rng).scaled(settings.scale)
        truth = exact_map(instances)
        answers = {"model": np.argmax(predict(as_records(instances, truth, window)), axis=2)}
        answers |= {method: solve(instances) for method, solve in _SOLVERS.items() if settings.baselines}
        for method, states in answers.items():
            scores = np.column_stack([(states == truth).mean(axis=1), instances.breaks_a_budget(states)])
            found.setdefault(method, []).append(scores)
    for method, parts in found.items():
        agreement, broken = np.concatenate(parts).T
        yield Score(method, len(agreement), agreement_metrics(agreement, broken), {"set": name})


def agreement_metrics(agreement: np.ndarray, broken: np.ndarray) -> dict[str, float]:
    error = float(agreement.std() / len(agreement) ** 0.5)
    return {"agreement": float(agreement.mean()), "standard_error": error, "breaks_a_budget": float(broken.mean())}


def as_records(instances: Instances, truth: np.ndarray, window: int = WINDOW) -> list[Record]:
    windows, pairs, records = instances.windows(window).tolist(), instances.pairs.tolist(), []
    for k, (unary, budgets, tables) in enumerate(zip(*_features(instances), strict=True)):
        factors = {"budget": {"scopes": windows, "features": budgets}, "pair": {"scopes": pairs, "features": tables}}
        records.append(Record(FactorGraph(len(unary), factors, unary), truth[k].tolist(), k, f"instance {k}"))
    return records


def _features(instances: Instances) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the variables, the budgets (k - 1, one-hot) and the pairs."""
    return (
        instances.unary,
        np.eye(WINDOW - 1)[instances.budgets - 1],
        instances.pairwise.reshape(len(instances.unary), -1, 4),
    )


@dataclass(frozen=True)
class _Drawn:
    """A step's instances share one structure, so its tables are encoded once."""

    task: MapTask
    batch_size: int

    @property
    def steps(self) -> int:
        return max(1, self.task.data.instances_per_epoch // self.batch_size)

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        codec, sets = self.task.codec, self.task.data.sets
        scalings = {"variable_features": codec.variable_features} | {
            f"features{k}": t.features for k, t in enumerate(codec.types)
        }
        for step in range(self.steps):
            instances = draw(sets[step % len(sets)], self.batch_size, rng)
            truth = exact_map(instances)
            first = Instances(instances.parents, instances.unary[:1], instances.pairwise[:1], instances.budgets[:1])
            inputs = to_torch(codec.forms["tables"], [codec.encode(self.task.records(first, truth)[0].item)])
            for (name, scaling), rows in zip(scalings.items(), _features(instances), strict=True):
                inputs[name] = inputs[name].repeat(self.batch_size, 1, 1)
                scaled = scaling.apply(name, rows.reshape(-1, scaling.width)).reshape(rows.shape)
                inputs[name][:, : rows.shape[1], :-1] = torch.from_numpy(scaled)
            needed = {name: x for name, x in inputs.items() if not ("mask" in name and x.all())}
            yield [Batch(needed, torch.from_numpy(truth + 1))]
