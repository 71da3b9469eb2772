"""Graph regression with PPGN: many targets, some of them missing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.graphs.row_choice import Condition, conditions
from graphkiln.runtime.readers.text.records import ReadOptions, Record, find_field
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.qualifiers import require_exact
from graphkiln.runtime.tasks.graphs.regression import RegressionCodec, Target, named_values, real_targets
from graphkiln.train.data.batches import Batch
from graphkiln.train.data.splits import SplitChoice, labelled, with_targets
from graphkiln.train.networks.base import Network
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score
from graphkiln.train.tasks.graphs.data import GraphData, data_path, load_records, make_splits
from graphkiln.train.tasks.graphs.measures import regression_measures
from graphkiln.train.tasks.graphs.task import GraphTask, fit_encoding


@dataclass(frozen=True)
class RegressionData(GraphData):
    units: dict[str, str] = field(default_factory=dict)  # By target.
    # Targets that are nearly a sum over the nodes' labels, such as a total energy. That sum is fitted by
    # least squares and added by the runtime in float64, and the network learns only the rest.
    additive: tuple[str, ...] = ()
    where: dict[str, Any] = field(default_factory=dict)  # By column, the value or values of the rows to learn from.

    @property
    def rows(self) -> tuple[Condition, ...]:
        return conditions(self.where)

    def check(self, records: Sequence[Record]) -> None:
        require_exact(records, self.targets or _usual_targets(records), self.rows)


@dataclass(frozen=True)
class RowChoice(SplitChoice):
    where: dict[str, Any] = field(default_factory=dict)  # Replaces the model's `where`, for the columns named here.


@dataclass(frozen=True)
class RegressionTask(GraphTask):
    Codec: ClassVar[Any] = RegressionCodec
    name: ClassVar[str] = Codec.name
    DataSettings: ClassVar[type[Any]] = RegressionData
    EvaluationSettings: ClassVar[type[Any]] = RowChoice

    targets: tuple[Target, ...]

    @cached_property
    def codec(self) -> RegressionCodec:
        return self.Codec(self.encoding, self.rounds, self.targets, source=self.source)

    @classmethod
    def prepare(cls, model: PPGNConfig, data: RegressionData, train: TrainSettings, path: Path | None) -> Experiment:
        records, source = load_records(path, data)
        with located(path):
            names = target_names(records, data)
        records = labelled(with_targets(records, lambda record: real_targets(record, names)), path)
        with located(path):
            splits = make_splits(records, [0] * len(records), data, data_path(path))
            encoding = fit_encoding(records, model, data, train)
            targets = fit_targets(names, [records[k] for k in splits.train], encoding, data)
        return cls(model, encoding, targets, source=source).experiment(records, splits, data, train)

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        flags = {**options.flags, "usual_where": self.source.where}
        records = super().examples(path, replace(options, flags=flags), count)
        if issubclass(self.DataSettings, RegressionData):  # An assay's result is no measured value.
            with located(path):
                names = [target.name for target in self.targets]
                require_exact(records, names, (*self.source.where, *options.flags.get("where", ())))
        return records

    def evaluate(
        self, predict: Predict, settings: Any, path: Path | None, options: ReadOptions, splits: Any
    ) -> Iterator[Score]:
        flags = {**options.flags, "where": conditions(settings.where)}
        return super().evaluate(predict, settings, path, replace(options, flags=flags), splits)

    def target(self, record: Record) -> np.ndarray:
        return ((record.target - self.codec.offset(record.item)) / self.codec.scale).astype(np.float32)

    def loss(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """The paper's loss: the absolute error on standardised targets. A missing target adds nothing."""
        outputs = network(batch.inputs)
        return ((outputs - batch.targets.nan_to_num()).abs() * ~batch.targets.isnan()).mean(), outputs

    def scores(self, outputs: list[np.ndarray], records: list[Record]) -> Iterator[Score]:
        items, targets = [record.item for record in records], [record.target for record in records]
        trivial = "sum over node labels" if any(target.per_label for target in self.targets) else "training mean"
        for method, answers in (("model", outputs), (trivial, self.codec.trivial_outputs(items, targets))):
            found = self.codec.errors(answers, targets)
            ours, truth = (
                np.concatenate([np.reshape(x, (-1, len(self.targets))) for x in xs]) for xs in (answers, targets)
            )
            for k, target in enumerate(self.targets):
                if (known := ~np.isnan(truth[:, k])).any():
                    own = regression_measures(truth[known, k], ours[known, k])
                    found |= {f"{name}_{target.name}": own[name] for name in ("rmse", "r2")}
            yield Score(method, len(records), found)


def target_names(records: Sequence[Record], data: GraphData) -> list[str]:
    columns = {key: None for record in records[:1000] for key in named_values(record)}
    for name in (*data.additive, *data.units) if isinstance(data, RegressionData) else ():
        find_field(columns, name)  # A misspelt one would be passed over.
    if data.targets:
        return [find_field(columns, name) for name in data.targets]
    if "attribute_0" not in columns and (names := _usual_targets(records)):  # A TUDataset may have both.
        return names
    raise InputError(f"choose what to learn with --target; the columns are: {', '.join(columns) or 'none'}")


def _usual_targets(records: Sequence[Record]) -> list[str]:
    columns = {key: None for record in records[:1000] for key in named_values(record)}
    return [name for name in columns if name == "target" or name.startswith("target_")]


def fit_targets(
    names: Sequence[str], records: Sequence[Record], encoding: GraphEncoding, data: Any
) -> tuple[Target, ...]:
    counts = np.array([encoding.count_labels(record.item) for record in records])
    columns = np.array([record.target for record in records]).T
    return tuple(fit_target(name, x, counts, data) for name, x in zip(names, columns, strict=True))


def fit_target(name: str, values: np.ndarray, counts: np.ndarray, data: RegressionData) -> Target:
    known = ~np.isnan(values)
    if not known.any():
        raise InputError(f"no training item has a value for {name}; leave that target out")
    values, per_label = values[known], np.zeros(0)
    if name.casefold() in map(str.casefold, data.additive):
        per_label = np.linalg.lstsq(counts[known] - counts[known].mean(axis=0), values - values.mean())[0]
        values = values - counts[known] @ per_label
    unit = next((unit for key, unit in data.units.items() if key.casefold() == name.casefold()), "")
    return Target(name, float(values.mean()), float(values.std()) or 1.0, unit, tuple(per_label.tolist()))
