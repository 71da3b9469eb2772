"""The PyTorch half of a task: all that training, export, evaluation and the benchmark need to know of it."""

import pkgutil
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from torch import Tensor

from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.registry import registered
from graphkiln.train.data.batches import Batch, Batches, Collator, Shuffled
from graphkiln.train.data.seen import Seen
from graphkiln.train.data.splits import Splits, choose_split, read_splits
from graphkiln.train.exporting import Cases, Shapes
from graphkiln.train.networks.base import Network
from graphkiln.train.settings import TrainSettings

Predict: TypeAlias = Callable[[Sequence[Record]], list[np.ndarray]]


class Stream(IntEnum):
    """Training seeds its draws with (seed, epoch). Other draws add one of these as a third entry, to stay apart."""

    VALIDATION, TEST, EXAMPLES, EVALUATION = 1, 2, 3, 4


@dataclass(frozen=True)
class Experiment:
    """A task fitted to its data, ready for the loop."""

    task: "Task"
    batches: Batches
    held_out: dict[str, list[Batch]]  # "validation" chooses the epoch; "test" is scored once.
    fingerprint: str  # Of the data, so that a resumed run can tell that it is the same.
    splits: Splits | None = None
    watch_test: bool = False  # Score the test items after every epoch too, for cross-validation.
    learner: Callable[[], Network] | None = None  # Makes the network to train, if not `task.network()`.


@dataclass(frozen=True)
class Score:
    method: str  # "model", or a baseline.
    items: int
    metrics: dict[str, float]
    condition: dict[str, Any] = field(default_factory=dict)  # Which items: a split, a noise level.
    points: tuple[np.ndarray, ...] = field(default=(), repr=False, compare=False)  # Truth and answers, for a plot.


@dataclass(frozen=True)
class Task(Shapes, Cases):
    """One kind of problem: its network, data, loss and scores. The checkpoint stores its fields as JSON."""

    name: ClassVar[str]
    ModelSettings: ClassVar[type[Any]]  # A recipe's [model].
    DataSettings: ClassVar[type[Any]]  # A recipe's [data].
    EvaluationSettings: ClassVar[type[Any]]  # What `evaluate --set` takes.
    module_settings: ClassVar[dict[str, Any]] = {}  # These stand in for [model] when the network is a user's module.
    # The validation scores that choose the epoch to keep. The lowest wins, or the highest if the name starts with "-".
    # Later scores break ties. With no scores, the last epoch is kept.
    selection: ClassVar[tuple[str, ...]] = ("loss",)

    @property
    @abstractmethod
    def codec(self) -> Codec: ...

    # The network.

    @abstractmethod
    def network(self) -> Network:
        """A new network with random weights."""

    @property
    def structure(self) -> dict[str, Tensor]:
        """Inputs that are the same for every item. An export bakes them in."""
        return {}

    def with_structure(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The codec's inputs and `structure`, on one device and with one type of float."""
        like = next(tensor for tensor in inputs.values() if tensor.is_floating_point())
        moved = {k: v.to(like if v.is_floating_point() else like.device) for k, v in self.structure.items()}
        return inputs | moved

    def unpadded(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """One item's inputs, less the masks that only padding needs."""
        return inputs

    # Training and evaluation.

    @classmethod
    @abstractmethod
    def prepare(cls, model: Any, data: Any, train: TrainSettings, path: Path | None) -> Experiment: ...

    def inherit(self, source: "Task", weights: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
        """The first weights of a run that starts from `source`'s, given those of a new network."""
        return weights

    @abstractmethod
    def loss(self, network: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean loss of the batch's items, and the network's output."""

    def measures(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        """What training reports of held-out items, beside the loss. All are finite."""
        return self.codec.errors(outputs, targets)

    @classmethod
    def best_epoch(cls, history: Sequence[dict[str, float]]) -> int:
        """The epoch to keep, counted from 1. A score that is undefined on the validation items is ignored."""
        signs = {f"validation_{name.lstrip('-')}": -1 if name.startswith("-") else 1 for name in cls.selection}
        ranks = [[sign * epoch.get(name, 0) for name, sign in signs.items()] for epoch in history]
        return ranks.index(min(ranks)) + 1 if signs else len(history)

    @abstractmethod
    def evaluate(
        self, predict: Predict, settings: Any, path: Path | None, options: ReadOptions, splits: Splits | None
    ) -> Iterator[Score]:
        """The model's scores, and its baselines' on the same items."""

    def to_compare(self, path: Path, options: ReadOptions, count: int) -> list[Record]:
        """The items on which two releases are compared."""
        return self.examples(path, options, count)

    def unseen(self, records: list[Record], splits: Splits) -> list[Record]:
        """The records that training has not learnt from."""
        return choose_split(records, splits, "auto")[1]

    # A structure that is no part of the checkpoint.

    def bind(self, path: Path | None) -> Self:
        """The task with whatever structure `--data` fixes, such as a code."""
        return self

    def adopt(self, codec: Codec) -> Self:
        """The task with the structure that a bundle's codec has fixed."""
        return self

    def storable(self) -> Self:
        """The task as a checkpoint holds it, without the structure that `bind` or `adopt` added."""
        return self


def task_class(name: object) -> type[Task]:
    found: type[Task] = pkgutil.resolve_name(registered(name).task)
    return found


def seen_by(start_from: str) -> Seen:
    """The items that the checkpoint `start_from` has already learnt from."""
    splits = read_splits(Path(start_from)) if start_from else None
    return (splits and splits.seen) or Seen()


def finite_experiment(
    task: Task, collator: Collator, records: Sequence[Record], splits: Splits, train: TrainSettings
) -> Experiment:
    """For a data set that is encoded once, and shuffled in each epoch."""
    seen = seen_by(train.start_from)
    test = tuple(splits.test[k] for k in seen.unseen([records[k] for k in splits.test]))
    if lost := len(splits.test) - len(test):
        note = f"leaving out {lost} of {len(splits.test)} test items, on which {train.start_from} was trained"
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    seen = seen.with_items([records[k].item for k in splits.train + splits.validation], [records[k] for k in test])
    splits = replace(splits, test=test, seen=seen)
    parts = {
        name: [collator.encode(records[k]) for k in getattr(splits, name)] for name in ("train", "validation", "test")
    }
    batches = Shuffled(collator, parts.pop("train"), train.batch_size)
    held_out = {name: collator.passes(examples) for name, examples in parts.items()}
    return Experiment(task, batches, held_out, splits.fingerprint, splits)
