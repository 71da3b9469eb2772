"""Graph regression: one output for each target, in the target's own unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.text.cells import real_cell
from graphkiln.runtime.readers.text.records import Record, field_name
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.graphs.codec import GraphCodec


@dataclass(frozen=True)
class Target:
    """The answer is `output * deviation + mean`, plus `per_label[k]` for each node that has the k-th label."""

    name: str
    mean: float = 0.0
    deviation: float = 1.0
    unit: str = ""
    per_label: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name in ("mean", "deviation"):  # They may come as tensors or NumPy scalars.
            object.__setattr__(self, name, float(getattr(self, name)))
        require(math.isfinite(self.mean), f"the mean of {self.name}", self.mean, "finite")
        require(0 < self.deviation < math.inf, f"the deviation of {self.name}", self.deviation, "positive")


def named_values(record: Record) -> dict[str, Any]:
    """A record's columns. A file's own label, or each entry of a list of them, is called target or target_K."""
    fields = dict(record.fields)
    label = fields.pop(field_name(fields, "target") or "", record.target)
    if isinstance(label, list) and len(label) != 1:
        return fields | {f"target_{k}": value for k, value in enumerate(label)}
    has_label = label is not None or len(fields) < len(record.fields)
    return fields | {"target": label[0] if isinstance(label, list) else label} if has_label else fields


def real_targets(record: Record, names: Sequence[str]) -> list[float] | None:
    """NaN where a value is missing; None if all are."""
    values = named_values(record)
    keys = [field_name(values, name) for name in names]
    row = [real_cell(values[key], key, record.decimal_comma) if key else math.nan for key in keys]
    return None if all(map(math.isnan, row)) else row


@dataclass(frozen=True)
class RegressionCodec(GraphCodec):
    name: ClassVar[str] = "graph-regression"
    targets: tuple[Target, ...]

    def __post_init__(self) -> None:
        names = [target.name for target in self.targets]
        if not names or len({*names, "id"}) <= len(names):
            raise InputError(f"the targets {names} must be one or more, all different, and none called 'id'")

    @cached_property
    def scale(self) -> np.ndarray:
        return np.array([target.deviation for target in self.targets])

    @cached_property
    def offsets(self) -> tuple[np.ndarray, np.ndarray]:
        labels = max(len(target.per_label) for target in self.targets)
        per_label = [target.per_label or (0.0,) * labels for target in self.targets]
        return np.array([target.mean for target in self.targets]), np.array(per_label)

    def offset(self, item: Graph) -> np.ndarray:
        mean, per_label = self.offsets
        return mean + per_label @ self.encoding.count_labels(item) if per_label.size else mean

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(f"target {target.name}" for target in self.targets)

    @property
    def result_names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.targets)

    def label(self, record: Record) -> list[float] | None:
        return real_targets(record, [target.name for target in self.targets])

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        """Each target's mean absolute error, over the items that have it."""
        columns = zip(self.targets, self.results(np.array(outputs)).T, np.array(targets, np.float64).T, strict=False)
        return {
            f"mae_{target.name}": float(np.abs(ours - truth)[~np.isnan(truth)].mean())
            for target, ours, truth in columns
            if not np.isnan(truth).all()
        }

    def trivial_outputs(self, items: Sequence[Graph], targets: Sequence[Any]) -> list[np.ndarray]:
        return [self.offset(item) for item in items]

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.result_names, self.results(outputs).tolist(), strict=True))
