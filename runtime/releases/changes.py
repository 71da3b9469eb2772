"""How two models' answers differ on the same items: which decisions changed, and how the task's errors did."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.golden import FP32_TOLERANCE
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.graphs.properties import AssayCodec

CONFIDENCE = 0.95  # For all the intervals together.
_GROUPS = 100


class Answered(NamedTuple):
    record: Record
    outputs: np.ndarray


@dataclass(frozen=True)
class Change:
    """How one item's answer changed.

    `size` is the largest change of any output, in standard deviations. It is infinite if the shape changed.
    """

    id: str | int
    old: str
    new: str
    decisions: int  # How many differ. An item has several decisions if each node, bit or assay gets one.
    size: float
    effect: str  # "better" or "worse" by the item's label, if it has one.
    held_out: bool  # Whether neither model was trained on it.
    scored: bool = field(repr=False)  # Whether it has a label that both models know.


@dataclass(frozen=True)
class Metric:
    """An error, so lower is better. The true change from `old` to `new` is likely between `low` and `high`."""

    name: str
    old: float
    new: float
    low: float
    high: float


def decisions(codec: Any, outputs: np.ndarray) -> np.ndarray:
    """The decisions as a user reads them: a class by its name, and an assay by the ensemble's mean."""
    if isinstance(codec, AssayCodec):
        return np.where(codec.results(outputs)[: len(codec.targets)] > 0.5, "positive", "negative")
    decided = codec.decide(outputs)[0].astype(int)
    return np.array(list(map(str, codec.classes)))[decided] if hasattr(codec, "classes") else decided


def on_the_old_outputs(old: Any, new: Any, answered: Sequence[Answered]) -> tuple[Any, list[Answered]]:
    """The new codec and its answers, less any targets that it has added. Those would count in its errors alone."""
    if not (count := len(getattr(old, "targets", ()))) or len(new.targets) <= count:
        return new, list(answered)
    kept = np.arange(members := getattr(new, "members", 1))[:, None] * len(new.targets) + np.arange(count)
    cut = [Answered(record, outputs[..., kept.reshape(members * count)]) for record, outputs in answered]
    return replace(new, targets=new.targets[:count]), cut


def change_of(old: Bundle, new: Codec, before: Answered, after: Answered, *, held_out: bool) -> Change:
    pairs = (old.codec, before), (new, after)
    a, b = (
        each.outputs.reshape(k, -1).mean(0) if (k := getattr(codec, "members", 1)) > 1 else each.outputs
        for codec, each in pairs
    )
    columns, spread = old.codec.columns(before.record.item), np.array(old.manifest.spread)
    b = b[..., : a.shape[-1]]
    sizes = (
        np.abs(b - a) / (spread[: a.shape[-1]] if columns is None else spread[columns]) if a.shape == b.shape else None
    )
    size = math.inf if sizes is None else float(sizes.max(initial=0))
    x, y = (decisions(codec, each.outputs) for codec, each in pairs)
    tie = size <= 2 * FP32_TOLERANCE and getattr(old.codec, "classes", ()) == getattr(new, "classes", ())
    changed = 0 if tie else int((x != y).sum()) if x.shape == y.shape else x.size
    if x.size:
        texts = [str(each.item()) if x.size == each.size == 1 else "" for each in (x, y)]
    else:
        texts = ["" if sizes is None or not sizes.size else f"{each.flat[sizes.argmax()]:.4g}" for each in (a, b)]
    errors = [next(iter(_errors(codec, [each]).values()), math.nan) for codec, each in pairs]
    effect = "better" if errors[1] < errors[0] else "worse" if errors[1] > errors[0] else ""
    return Change(before.record.id, texts[0], texts[1], changed, size, effect, held_out, not np.isnan(errors).any())


def paired_metrics(old: Codec, new: Codec, before: Sequence[Answered], after: Sequence[Answered]) -> list[Metric]:
    """Each of the task's errors for both models, with an interval for its change.

    The intervals come from a jackknife: the change is worked out again without each group of items in turn. A group is
    a stretch of the file, since neighbouring items may be alike and so are not independent.
    """
    from scipy.special import stdtrit

    whole, theirs = _errors(old, before), _errors(new, after)
    names, ends = [name for name in whole if name in theirs], np.linspace(0, len(before), min(len(before), _GROUPS) + 1)
    changes = []
    for start, end in zip(ends.astype(int), ends[1:].astype(int), strict=False):
        a, b = (_errors(codec, [*each[:start], *each[end:]]) for codec, each in ((old, before), (new, after)))
        changes.append([b.get(name, math.nan) - a.get(name, math.nan) for name in names])
    found = []
    for name, column in zip(names, np.transpose(changes), strict=True):
        change, margin = theirs[name] - whole[name], math.inf
        if len(column) > 1 and not np.isnan(column).any():
            quantile = stdtrit(len(column) - 1, 1 - (1 - CONFIDENCE) / 2 / len(names))
            margin = float(quantile * column.std() * math.sqrt(len(column) - 1))
        found.append(Metric(name, whole[name], theirs[name], change - margin, change + margin))
    return found


def _errors(codec: Codec, items: Sequence[Answered]) -> dict[str, float]:
    """Empty for no items, for one with no label, or for labels that do not fit the model's outputs."""
    targets = [each.record.target for each in items]
    if not items or any(target is None for target in targets):
        return {}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        try:
            return codec.errors([each.outputs for each in items], targets)
        except (InputError, ValueError, IndexError):
            return {}
