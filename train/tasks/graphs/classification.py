"""Graph classification with PPGN."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.text.records import Record, field_name, find_field, normal
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.graphs.classification import ClassificationCodec, class_of
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.train.data.batches import Batch
from graphkiln.train.data.splits import labelled, with_targets
from graphkiln.train.networks.ppgn.network import PPGN
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Score
from graphkiln.train.tasks.graphs.data import GraphData, data_path, load_records, make_splits
from graphkiln.train.tasks.graphs.task import GraphTask, fit_encoding


@dataclass(frozen=True)
class ClassificationTask(GraphTask):
    Codec: ClassVar[Any] = ClassificationCodec
    name: ClassVar[str] = Codec.name
    selection: ClassVar[tuple[str, ...]] = ("error_rate", "loss")

    classes: tuple[int | str, ...]
    column: str = "target"  # Where a table has the class.

    @cached_property
    def codec(self) -> Any:
        return self.Codec(self.encoding, self.rounds, self.classes, self.column, source=self.source)

    @classmethod
    def prepare(cls, model: PPGNConfig, data: GraphData, train: TrainSettings, path: Path | None) -> Experiment:
        require(len(data.targets) <= 1, "data.targets", list(data.targets), "one column, that of the class")
        records, source = load_records(path, data)
        with located(path):
            column = find_field(records[0].fields, data.targets[0]) if data.targets else "target"
        signs = any(str(r.fields.get(field_name(r.fields, column) or "")).strip() == "+" for r in records)
        known = ("-",) if signs else ()  # In a column that has "+", a "-" is a class and not a missing value.
        records = labelled(with_targets(records, lambda record: class_of(record, column, known)), path)
        with located(path):
            classes = fit_classes({record.target for record in records})
            strata = [classes.index(record.target) for record in records]
            splits = make_splits(records, strata, data, data_path(path))
            encoding = fit_encoding(records, model, data, train)
        return cls(model, encoding, classes, column, source=source).experiment(records, splits, data, train)

    def target(self, record: Record) -> int:
        return self.codec.class_index(record.target)

    def loss(self, network: PPGN, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = network(batch.inputs)
        return functional.cross_entropy(logits, batch.targets), logits

    def scores(self, outputs: list[np.ndarray], records: list[Record]) -> Iterator[Score]:
        targets = [record.target for record in records]
        truth = np.array([self.target(record) for record in records])
        for method, logits in (("model", outputs), ("commonest class", self.codec.trivial_outputs(records, targets))):
            error = self.codec.errors(logits, targets)["error_rate"]
            yield Score(
                method,
                len(records),
                {"accuracy": 1 - error, "error_rate": error, "roc_auc": roc_auc(np.array(logits), truth)},
            )


def fit_classes(labels: set[Any]) -> tuple[int | str, ...]:
    classes = tuple(sorted(labels, key=lambda c: (isinstance(c, str), c)))
    if len(classes) < 2:
        raise InputError(f"every graph has the class {classes[0]}; training needs two classes or more")
    if len({type(name) for name in classes}) > 1:
        raise InputError(f"the classes {list(classes)} mix numbers and text; leave a missing one empty")
    if len({normal(unicodedata.normalize("NFKC", str(name))).rstrip(".") for name in classes}) < len(classes):
        raise InputError(f"some of the classes {list(classes)} differ only in case or form; spell each one way")
    return classes


def roc_auc(logits: np.ndarray, truth: np.ndarray) -> float:
    """The chance that an item of a class outranks one of another, ties counting half; the mean over classes."""
    areas = []
    for k in np.unique(truth) if len(set(truth)) > 1 else ():
        odds = logits[:, k] - np.logaddexp.reduce(np.delete(logits, k, axis=1), axis=1)
        others = np.sort(odds[truth != k])
        below = sum(np.searchsorted(others, odds[truth == k], side).mean() for side in ("left", "right"))
        areas.append(below / 2 / len(others))
    return float(np.mean(areas)) if areas else np.nan
