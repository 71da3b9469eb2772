"""PPGN with an answer for each node, or for each ordered pair of nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.graphs import nodes_and_pairs as codecs
from graphkiln.runtime.tasks.graphs.codec import Source
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.train.data.batches import Batch
from graphkiln.train.data.splits import labelled, with_targets
from graphkiln.train.networks.ppgn.network import PPGN
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Score
from graphkiln.train.tasks.graphs.classification import ClassificationTask, fit_classes, roc_auc
from graphkiln.train.tasks.graphs.data import GraphData, data_path, load_records, make_splits
from graphkiln.train.tasks.graphs.regression import RegressionData, RegressionTask, fit_target
from graphkiln.train.tasks.graphs.task import fit_encoding


@dataclass(frozen=True)
class NodeClassificationTask(ClassificationTask):
    Codec: ClassVar[Any] = codecs.NodeClassificationCodec
    name: ClassVar[str] = Codec.name

    @classmethod
    def prepare(cls, model: PPGNConfig, data: GraphData, train: TrainSettings, path: Path | None) -> Experiment:
        records, source = _read(path, data, codecs.classes_of, len(cls.Codec.axes))
        with located(path):
            classes = fit_classes({label for r in records for label in np.array(r.target, object).flat} - {None})
            splits = make_splits(records, [0] * len(records), data, data_path(path))
            encoding = fit_encoding(records, model, data, train)
        return cls(model, encoding, classes, source=source).experiment(records, splits, data, train)

    def target(self, record: Record) -> Any:
        """One above the class's index, so that the padding's 0 means "no label"."""
        return self.codec.class_indices(record.target) + 1

    def loss(self, network: PPGN, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = network(batch.inputs)
        each = functional.cross_entropy(logits.movedim(-1, 1), batch.targets - 1, ignore_index=-1, reduction="none")
        return _mean_over_items(each, batch.targets > 0), logits

    def scores(self, outputs: list[np.ndarray], records: list[Record]) -> Iterator[Score]:
        items, targets = [record.item for record in records], [record.target for record in records]
        for method, logits in (("model", outputs), ("commonest class", self.codec.trivial_outputs(items, targets))):
            error = self.codec.errors(logits, targets)["error_rate"]
            area = roc_auc(*self.codec.known(logits, targets))
            yield Score(method, len(records), {"accuracy": 1 - error, "error_rate": error, "roc_auc": area})


@dataclass(frozen=True)
class PairClassificationTask(NodeClassificationTask):
    Codec: ClassVar[Any] = codecs.PairClassificationCodec
    name: ClassVar[str] = Codec.name


@dataclass(frozen=True)
class NodeRegressionTask(RegressionTask):
    Codec: ClassVar[Any] = codecs.NodeRegressionCodec
    name: ClassVar[str] = Codec.name

    @classmethod
    def prepare(cls, model: PPGNConfig, data: RegressionData, train: TrainSettings, path: Path | None) -> Experiment:
        require(not data.additive, "data.additive", list(data.additive), "empty: it is for a graph's targets")
        records, source = _read(path, data, codecs.values_of, len(cls.Codec.axes))
        with located(path):
            if len(widths := {np.shape(record.target)[-1] for record in records}) > 1:
                raise InputError(f"the graphs' targets have rows of {sorted(widths)} values; give all the same number")
            [width] = widths
            names = [f"target_{k}" for k in range(width)] if width > 1 else ["target"]
            require(set(data.units) <= set(names), "data.units", data.units, f"for the targets {names}")
            splits = make_splits(records, [0] * len(records), data, data_path(path))
            encoding = fit_encoding(records, model, data, train)
            columns = np.concatenate([np.reshape(records[k].target, (-1, width)) for k in splits.train]).T
            targets = tuple(fit_target(name, x, np.zeros(0), data) for name, x in zip(names, columns, strict=True))
        return cls(model, encoding, targets, source=source).experiment(records, splits, data, train)

    def loss(self, network: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        outputs, nodes = network(batch.inputs), batch.inputs["node_mask"] > 0
        real = nodes if outputs.ndim == 3 else nodes[:, :, None] & nodes[:, None]
        known = real[..., None] & ~batch.targets.isnan()
        return _mean_over_items((outputs - batch.targets.nan_to_num()).abs(), known), outputs


@dataclass(frozen=True)
class PairRegressionTask(NodeRegressionTask):
    Codec: ClassVar[Any] = codecs.PairRegressionCodec
    name: ClassVar[str] = Codec.name


def _read(path: Path | None, data: GraphData, label: Any, axes: int) -> tuple[list[Record], Source]:
    require(not data.targets, "data.targets", list(data.targets), "empty: the labels are in the key `target`")
    records, source = load_records(path, data)
    return labelled(with_targets(records, lambda record: label(record, axes)), path), source


def _mean_over_items(each: Tensor, known: Tensor) -> Tensor:
    """Average within each item first, so that the loss does not depend on how items are grouped into passes."""
    return ((each * known).flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)).mean()
