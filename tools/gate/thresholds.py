"""Bounds on a model's metrics, by which `evaluate` can fail."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from graphkiln.runtime.readers.text.records import field_name
from graphkiln.runtime.schema import require, unknown
from graphkiln.tools.options import text_pairs


@dataclass(frozen=True)
class Threshold:
    metric: str
    kind: Literal["min", "max"]
    bound: float


@dataclass(frozen=True)
class Outcome(Threshold):
    value: float
    condition: dict[str, Any]
    met: bool


def parse_thresholds(least: Sequence[str], most: Sequence[str]) -> list[Threshold]:
    found = []
    for kind, pairs in (("min", least), ("max", most)):
        for metric, text in text_pairs(f"--{kind}", pairs):
            try:
                bound = float(text)
            except ValueError:
                bound = math.nan
            require(math.isfinite(bound), f"--{kind} {metric}", text, "a number, as 0.85")
            found.append(Threshold(metric, "min" if kind == "min" else "max", bound))
    return found


def apply_thresholds(thresholds: Sequence[Threshold], scores: Sequence[Any]) -> list[Outcome]:
    """Each of the model's rows must meet each threshold. Baselines need not. NaN meets no threshold."""
    outcomes = []
    for threshold in thresholds:
        for score in (score for score in scores if score.method == "model"):
            if (metric := field_name(score.metrics, threshold.metric)) is None:
                raise unknown("metric", threshold.metric, score.metrics)
            value = score.metrics[metric]
            met = value >= threshold.bound if threshold.kind == "min" else value <= threshold.bound
            outcomes.append(Outcome(metric, threshold.kind, threshold.bound, value, score.condition, bool(met)))
    return outcomes
