"""Graph classification with PPGN."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.graphs.classification import ClassificationCodec
from graphkiln.runtime.graphs.encoding import GraphEncoding
from graphkiln.runtime.readers.graphs import read_graphs
from graphkiln.runtime.records import ReadOptions, Record
from graphkiln.train.batches import Batch
from graphkiln.train.networks.ppgn import PPGN, PPGNConfig
from graphkiln.train.settings import TrainSettings
from graphkiln.train.splits import Splits, choose_split, fingerprint, random_split
from graphkiln.train.tasks.base import Experiment, Predict, Score
from graphkiln.train.tasks.graphs import GraphData, GraphTask, SplitChoice, data_path, require_labels


@dataclass(frozen=True)
class ClassificationTask(GraphTask):
    name: ClassVar[str] = ClassificationCodec.name
    selection: ClassVar[tuple[str, ...]] = ("error_rate", "loss")

    classes: tuple[int | str, ...]

    @cached_property
    def codec(self) -> ClassificationCodec:
        return ClassificationCodec(self.encoding, len(self.model.widths), self.classes)

    @classmethod
    def prepare(cls, model: PPGNConfig, data: GraphData, train: TrainSettings, path: Path | None) -> Experiment:
        records = list(read_graphs(data_path(path), ReadOptions(ignore=data.ignore)))
        require_labels(records, path)
        targets = [record.target for record in records]
        with located(path):
            if isinstance(targets[0], list):
                raise InputError("its graphs have real-valued attributes, not classes")
            if len(set(targets)) < 2:
                raise InputError(f"every graph has the class {targets[0]}; training needs two classes or more")
            splits = Splits(fingerprint(records), *random_split(targets, data.validation, data.test, train.seed))
            encoding = GraphEncoding.fit([record.item for record in records], data.encoding)
        return cls(model, encoding, tuple(sorted(set(targets)))).experiment(records, splits, data, train)

    def target(self, record: Record) -> int:
        return self.codec.class_index(record.target)

    def loss(self, network: PPGN, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = network(batch.inputs)
        return functional.cross_entropy(logits, batch.targets), logits

    def evaluate(
        self,
        predict: Predict,
        settings: SplitChoice,
        path: Path | None,
        options: ReadOptions,
        splits: Splits | None,
    ) -> Iterator[Score]:
        split, records = choose_split(self.examples(path, options, 0), splits, settings.split)
        require_labels(records, path)
        outputs, targets = predict(records), [record.target for record in records]
        with located(path):
            errors = {
                "model": self.codec.errors(outputs, targets)["error_rate"],
                "commonest class": self.codec.errors(self.codec.trivial_outputs(records, targets), targets)[
                    "error_rate"
                ],
            }
        for method, error in errors.items():
            yield Score(method, len(records), {"accuracy": 1 - error, "error_rate": error}, {"split": split})
