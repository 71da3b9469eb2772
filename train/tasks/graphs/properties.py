"""The molecule recipes: measured values or assays, with blanks, from one network or an ensemble.

A regression learns standardised targets with the Huber loss, and keeps the epoch with the least validation loss. Assays
learn with the cross-entropy, and keep the epoch with the best mean ROC-AUC.

For an ensemble, `spread_correlation` is Spearman's correlation between the members' spread and the absolute error. It
flatters an assay, since a probability near 0 or 1 tends to have both a small spread and a small error.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.chemistry.features import PAIR_LABELS
from graphkiln.runtime.chemistry.molecules import compound
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.properties import AssayCodec, PropertyCodec, assay_results
from graphkiln.runtime.tasks.graphs.regression import Target, real_targets
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train.data.batches import Batch, Shuffled
from graphkiln.train.data.splits import labelled, with_targets
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.ppgn.ensemble import Ensemble, resized
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Score, Task
from graphkiln.train.tasks.graphs.data import GraphData, data_path, load_records, make_splits
from graphkiln.train.tasks.graphs.descriptors import standardised_descriptors
from graphkiln.train.tasks.graphs.measures import assay_measures, rank_correlation, regression_measures
from graphkiln.train.tasks.graphs.regression import RegressionData, RegressionTask, fit_targets, target_names
from graphkiln.train.tasks.graphs.task import GraphTask, fit_encoding

_OTHER = "other"
_MOST_MEMBERS = 32
_HUBER = 0.5  # In standard deviations. A larger error counts linearly, so one wrong measurement pulls little.


@dataclass(frozen=True)
class PropertyModel(PPGNConfig):
    members: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.members <= _MOST_MEMBERS, "members", self.members, f"from 1 to {_MOST_MEMBERS}")
        require(self.order == 2, "order", self.order, "2 in the molecule recipes")
        require(not self.linear, "linear", self.linear, "false in the molecule recipes")


@dataclass(frozen=True)
class AssayData(GraphData):
    salts: Literal["strip", "keep"] = "strip"
    descriptors: float = 1.0  # The weight of RDKit's descriptors as further targets; 0 for none.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.descriptors < math.inf, "data.descriptors", self.descriptors, "at least 0")
        require(not self.ignore, "data.ignore", list(self.ignore), "empty in the molecule recipes")


@dataclass(frozen=True)
class PropertyData(AssayData, RegressionData):
    pass


@dataclass(frozen=True)
class PropertyTask(RegressionTask):
    """`model` describes all members joined into one network. Training keeps them apart, in an `Ensemble`."""

    Codec: ClassVar[Any] = PropertyCodec
    name: ClassVar[str] = Codec.name
    ModelSettings: ClassVar[type[Any]] = PropertyModel
    DataSettings: ClassVar[type[Any]] = PropertyData

    members: int = 1
    descriptors: float = 0.0

    @cached_property
    def codec(self) -> PropertyCodec:
        return self.Codec(self.encoding, self.rounds, self.targets, self.members, source=self.source)

    # Training.

    @classmethod
    def prepare(cls, model: Any, data: Any, train: TrainSettings, path: Path | None) -> Experiment:
        records, source = load_records(
            path, data, features="rich", salts=data.salts, mixtures=True, redraw=True, rings="relevant"
        )
        if source.molecules is None:
            raise InputError(f"{path} holds no molecules; give SMILES or SDF, or use a recipe for graphs")
        with located(path):
            names = target_names(records, data)
        records = labelled(with_targets(records, partial(cls.read_targets, names=names)), path)
        with located(path):
            compounds = [compound(vars(record)["molecule"], source.molecules) for record in records]
            splits = make_splits(records, cls.strata(records), data, data_path(path), compounds)
            fitted = [records[k] for k in splits.train]
            encoding = _open_to_others(fit_encoding(fitted, model, data, train))
            targets = cls.fit_targets(names, fitted, encoding, data)
            molecules = [vars(record)["molecule"] for record in fitted]
            extras = standardised_descriptors(molecules, source.molecules) if data.descriptors else [()] * len(fitted)
        # A network that never met several fragments at once has no answer for them.
        style = dataclasses.replace(source.molecules, mixtures=any("." in smiles for smiles in compounds))
        source = dataclasses.replace(source, molecules=style)
        task = cls(resized(model, model.members), encoding, targets, model.members, data.descriptors, source=source)

        experiment = task.experiment(records, splits, data, train)
        batches = experiment.batches
        assert isinstance(batches, Shuffled)
        examples = [
            dataclasses.replace(example, target=np.concatenate([example.target, np.array(extra, np.float32)]))
            for example, extra in zip(batches.examples, extras, strict=True)
        ]
        used = [*np.any([example.tensors["table"].any(axis=0) for example in examples], axis=0)]
        start = torch.tensor(used + [True] * encoding.distances), task.first_outputs(fitted), len(extras[0])
        learner = partial(Ensemble, resized(model, 1), model.members, *start)
        return dataclasses.replace(experiment, batches=dataclasses.replace(batches, examples=examples), learner=learner)

    read_targets = staticmethod(real_targets)
    fit_targets = staticmethod(fit_targets)

    @staticmethod
    def strata(records: Sequence[Record]) -> list[Any]:
        return [0] * len(records)

    def first_outputs(self, records: Sequence[Record]) -> Tensor:
        """The outputs that the untrained network should give."""
        return torch.zeros(len(self.targets))

    def inherit(self, source: Task, weights: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every member starts from the one network of `source`."""
        if not isinstance(source, PropertyTask) or source.members > 1:
            raise InputError("it must be a single network (members=1) from a molecule recipe; choose another")
        one, found = dataclasses.replace(self, model=resized(self.model, 1 / self.members), members=1), dict(fresh)
        for prefix in (f"members.{k}." for k in range(self.members)):
            own = {key.removeprefix(prefix): x for key, x in fresh.items() if key.startswith(prefix)}
            own = {key: x for key, x in own.items() if ".extra." not in key}
            inherited = GraphTask.inherit(one, source, weights, own)
            found = {key: x for key, x in found.items() if key.removeprefix(prefix) not in own}
            found |= {prefix + key: x for key, x in inherited.items()}
        return found

    def target(self, record: Record) -> np.ndarray:
        own = slice(len(self.targets))
        return ((record.target - self.codec.offset(record.item)[own]) / self.codec.scale[own]).astype(np.float32)

    def loss(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean over the members. A blank adds nothing, and only training items have descriptors."""
        count, wanted = len(self.targets), batch.targets[:, None]
        outputs = network(batch.inputs).reshape(len(wanted), self.members, -1)[..., : wanted.shape[-1]]
        known, wanted = ~wanted.isnan(), wanted.nan_to_num().expand_as(outputs)
        loss = (self.each_loss(outputs[..., :count], wanted[..., :count]) * known[..., :count]).mean()
        if wanted.shape[-1] > count:
            each = PropertyTask.each_loss(outputs[..., count:], wanted[..., count:])
            loss = loss + self.descriptors * (each * known[..., count:]).mean()
        return loss, outputs[..., :count].flatten(1)

    @staticmethod
    def each_loss(outputs: Tensor, wanted: Tensor) -> Tensor:
        return functional.smooth_l1_loss(outputs, wanted, reduction="none", beta=_HUBER)

    # Scores.

    measures_of = staticmethod(regression_measures)

    def measures(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        """Each measure's mean, over the targets for which it is defined."""
        return _finite(_mean([score.metrics for score in self.each_target("model", outputs, targets)]))

    def scores(self, outputs: list[np.ndarray], records: list[Record]) -> Iterator[Score]:
        items, targets = [record.item for record in records], [record.target for record in records]
        trivial = "sum over atoms" if any(target.per_label for target in self.targets) else "training mean"
        yield from self.each_target("model", outputs, targets)
        for score in self.each_target(trivial, self.codec.trivial_outputs(items, targets), targets):
            yield dataclasses.replace(score, metrics=self.measures_of(*score.points), points=())

    def each_target(self, method: str, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> Iterator[Score]:
        results, count = self.codec.results(np.array(outputs)).T, len(self.targets)
        for k, (target, truth) in enumerate(zip(self.targets, np.array(targets, np.float64).T, strict=True)):
            if (known := ~np.isnan(truth)).any():
                points = truth[known], results[k, known]
                found = self.measures_of(*points)
                if self.members > 1:
                    errors = np.abs(points[1] - points[0])
                    found["spread_correlation"] = rank_correlation(results[count + k, known], errors)
                yield Score(method, int(known.sum()), found, {"target": target.name}, points)


@dataclass(frozen=True)
class AssayTask(PropertyTask):
    Codec: ClassVar[Any] = AssayCodec
    name: ClassVar[str] = Codec.name
    DataSettings: ClassVar[type[Any]] = AssayData
    # A few confident mistakes raise the loss while the ranking still improves, so the loss alone stops too early.
    selection: ClassVar[tuple[str, ...]] = ("-roc_auc", "loss")

    read_targets = staticmethod(assay_results)
    measures_of = staticmethod(assay_measures)

    @staticmethod
    def fit_targets(
        names: Sequence[str], records: Sequence[Record], encoding: GraphEncoding, data: Any
    ) -> tuple[Target, ...]:
        for name, results in zip(names, np.transpose([record.target for record in records]), strict=True):
            if lacking := [result for result in (0, 1) if result not in results]:
                raise InputError(f"no training molecule has {lacking[0]} for {name}; leave that target out")
        return tuple(map(Target, names))

    @staticmethod
    def strata(records: Sequence[Record]) -> list[Any]:
        """For each molecule, the rarest assay in which it is positive. So each part gets positives of every assay."""
        positive = np.array([record.target for record in records]) == 1
        ranked = positive[:, np.argsort(positive.sum(axis=0), kind="stable")]
        return list(np.where(ranked.any(axis=1), ranked.argmax(axis=1), -1))

    def first_outputs(self, records: Sequence[Record]) -> Tensor:
        return torch.tensor([record.target for record in records]).nanmean(0).logit().float()

    @staticmethod
    def each_loss(outputs: Tensor, wanted: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, wanted, reduction="none")

    def scores(self, outputs: list[np.ndarray], records: list[Record]) -> Iterator[Score]:
        """A guess has a ROC-AUC of a half, and the share of positives as its PR-AUC, so there is no baseline."""
        yield from (each := list(self.each_target("model", outputs, [record.target for record in records])))
        if len(each) > 1:
            yield Score("model", len(records), _mean([score.metrics for score in each]), {"target": "mean of all"})


def _open_to_others(encoding: GraphEncoding) -> GraphEncoding:
    """Prepare the encoding for new molecules: a channel for every kind of pair, and one for all unseen elements.

    The features are already near 1, so they are not scaled.
    """
    return dataclasses.replace(
        encoding,
        node_labels=(*encoding.node_labels, _OTHER),
        node_label_counts=(*encoding.node_label_counts, 0),
        unknown_label=_OTHER,
        edge_labels=PAIR_LABELS,
        node_features=Scaling.identity(encoding.node_features.width),
        edge_features=Scaling.identity(encoding.edge_features.width),
    )


def _finite(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}


def _mean(rows: list[dict[str, float]]) -> dict[str, float]:
    columns = {name: [row[name] for row in rows if not math.isnan(row[name])] for name in rows[0]}
    return {name: float(np.mean(values)) if values else math.nan for name, values in columns.items()}
