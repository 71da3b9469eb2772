"""An answer for each node, or for each ordered pair of nodes. A file's `target` has a label or null for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.text.records import Record, field_name
from graphkiln.runtime.tasks.graphs.classification import ClassificationCodec, class_of
from graphkiln.runtime.tasks.graphs.regression import RegressionCodec, real_targets


def classes_of(record: Record, axes: int, known: Sequence[int | str] = ()) -> list[Any] | None:
    labels = _labels(record, axes, lambda value: class_of(Record(None, value), "target", known), columns=False)
    return None if labels is None or all(label is None for label in labels.flat) else labels.tolist()


def values_of(record: Record, axes: int) -> list[Any] | None:
    """With a last axis for the targets, and NaN where a value is missing."""
    values = _labels(
        record, axes, lambda value: (real_targets(Record(None, value), ["target"]) or [np.nan])[0], columns=True
    )
    return None if values is None or np.isnan(values.astype(float)).all() else values.tolist()


def _labels(record: Record, axes: int, read: Callable[[Any], Any], *, columns: bool) -> np.ndarray | None:
    key, n = field_name(record.fields, "target"), record.item.num_nodes
    if key is None or record.fields[key] is None:
        return None
    labels = np.array(record.fields[key], object)
    ragged = any(isinstance(label, list) for label in labels.flat)
    if ragged or labels.shape[:axes] != (n,) * axes or labels.ndim > axes + columns or not labels.size:
        each = "a number or null, or a row of those," if columns else "a class or null"
        raise InputError(
            f"target must be {f'{n} lists, each ' * (axes - 1) or 'a list '}with {each} for each of {n} nodes"
        )
    return np.frompyfunc(read, 1, 1)(labels[..., None] if columns and labels.ndim == axes else labels)


@dataclass(frozen=True)
class NodeClassificationCodec(ClassificationCodec):
    name: ClassVar[str] = "node-classification"
    axes: ClassVar[tuple[str, ...]] = ("nodes",)

    def label(self, record: Record) -> Any:
        return classes_of(record, len(self.axes), self.classes)

    def class_indices(self, labels: Any) -> np.ndarray:
        """-1 where the label is unknown."""
        index = np.frompyfunc(lambda label: -1 if label is None else self.class_index(label), 1, 1)
        return index(np.array(labels, object)).astype(np.int64)

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.argmax(axis=-1), np.diff(np.sort(outputs)[..., -2:])[..., 0]

    def known(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The logits and the class index of every node or pair that has a label."""
        truth = np.concatenate([self.class_indices(labels).ravel() for labels in targets])
        return _rows(outputs)[truth >= 0], truth[truth >= 0]

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        logits, truth = self.known(outputs, targets)
        return {"error_rate": float(np.mean(logits.argmax(axis=1) != truth))}

    def trivial_outputs(self, items: Sequence[Graph], targets: Sequence[Any]) -> list[np.ndarray]:
        truth = np.concatenate([self.class_indices(labels).ravel() for labels in targets])
        counts = np.bincount(truth[truth >= 0], minlength=len(self.classes))
        return [np.broadcast_to(counts, self.output.shape({"nodes": item.num_nodes})) for item in items]

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        probability = 1 / np.exp(outputs - outputs.max(axis=-1, keepdims=True)).sum(axis=-1)
        classes = np.array(self.classes, object)[outputs.argmax(axis=-1)]
        return {"class": classes.tolist(), "probability": probability.tolist()}


@dataclass(frozen=True)
class PairClassificationCodec(NodeClassificationCodec):
    name: ClassVar[str] = "pair-classification"
    axes: ClassVar[tuple[str, ...]] = ("nodes", "nodes")


@dataclass(frozen=True)
class NodeRegressionCodec(RegressionCodec):
    name: ClassVar[str] = "node-regression"
    axes: ClassVar[tuple[str, ...]] = ("nodes",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(target.per_label for target in self.targets):
            raise InputError("per_label is a sum over a graph's nodes, so only a graph's target can have it")

    def label(self, record: Record) -> Any:
        values = values_of(record, len(self.axes))
        if values is not None and (found := np.shape(values)[-1]) != len(self.targets):
            raise InputError(f"target has rows of {found} values, and the model has {len(self.targets)} targets")
        return values

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        return super().errors(list(_rows(outputs)), list(_rows(targets)))

    def trivial_outputs(self, items: Sequence[Graph], targets: Sequence[Any]) -> list[np.ndarray]:
        return [np.broadcast_to(self.offset(item), self.output.shape({"nodes": item.num_nodes})) for item in items]

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        return {target.name: outputs[..., k].tolist() for k, target in enumerate(self.targets)}


@dataclass(frozen=True)
class PairRegressionCodec(NodeRegressionCodec):
    name: ClassVar[str] = "pair-regression"
    axes: ClassVar[tuple[str, ...]] = ("nodes", "nodes")


def _rows(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.reshape(each, (-1, np.shape(each)[-1])) for each in arrays])
