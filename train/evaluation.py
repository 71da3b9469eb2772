"""A checkpoint's or a bundle's scores, beside its task's baselines."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import CheckFailed, GraphkilnWarning, InputError
from graphkiln.runtime.model import load, stream
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.bundle import CHECKPOINT, open_bundle
from graphkiln.runtime.store.manifest import WEIGHTS, CheckpointManifest, kind_of, read_manifest, sha256
from graphkiln.runtime.tasks.codec import dump_codec
from graphkiln.train.checkpoint import read_checkpoint, read_task
from graphkiln.train.data.seen import FEWEST_TO_NOTICE
from graphkiln.train.data.splits import Splits, read_splits
from graphkiln.train.original import predict_batched
from graphkiln.train.task import Predict, Score


@dataclasses.dataclass(frozen=True)
class Evaluation:
    task: str
    backend: str  # "pytorch" for a checkpoint.
    scores: tuple[Score, ...]


def evaluate(
    path: Path,
    data: Path | None,
    settings: Mapping[str, Any],
    options: ReadOptions,
    *,
    backend: str = "auto",
    precision: str | None = None,
    engine_dir: Path | None = None,
    beside: Sequence[Path] = (),
    source: Path | None = None,
    gating: bool = False,
) -> Evaluation:
    """Score the checkpoint or bundle at `path`.

    `source` is the checkpoint that a bundle was exported from, which knows the training items. With `gating` the scores
    decide a release, so data that may well be the training data is refused.
    """
    task, splits = read_task(path), read_splits(source or path)
    if source and weights_hash(source) != weights_hash(path):
        raise InputError(f"{source} has other weights than {path}; give the checkpoint that it was exported from")
    chosen = parse(task.EvaluationSettings, dict(settings))
    with ExitStack() as stack:
        predict: Predict
        if kind_of(path) == "bundle":
            model = stack.enter_context(load(path, backend, precision=precision, engine_dir=engine_dir))
            if dump_codec(open_bundle(path).codec) != dump_codec(task.codec):
                raise CheckFailed(f"{path} encodes or answers unlike its checkpoint; export it again")
            backend, predict = model.backend, lambda records: [output for _, output in stream(model, records)]
        elif backend != "auto" or precision:
            raise InputError(f"{path} is a checkpoint, which runs in PyTorch; export it to choose a backend")
        else:
            checkpoint = dataclasses.replace(read_checkpoint(path), task=(task := task.bind(data)))
            backend, predict = "pytorch", partial(predict_batched, checkpoint)
        scores = tuple(task.evaluate(predict, chosen, data, options, splits))
    split = scores[0].condition.get("split") if scores and splits else None
    if split == "all" and "split" not in settings and splits:
        doubt_all(path, data, splits, scores[0].items, gating=gating)
    own = [score for score in scores if score.method == "model"]
    for other in beside:
        alone = {**settings, "baselines": False} if hasattr(chosen, "baselines") else settings
        theirs = [score for score in evaluate(other, data, alone, options).scores if score.method == "model"]
        alike = [(s.condition, s.items) for s in theirs] == [(s.condition, s.items) for s in own]
        if not alike or _chosen_by(read_splits(other), split) != _chosen_by(splits, split):
            raise InputError(f"{other} is not scored on the same items as {path}; choose them with --set")
        scores += tuple(dataclasses.replace(score, method=other.resolve().name) for score in theirs)
    conditions = [score.condition for score in scores]
    scores = tuple(sorted(scores, key=lambda score: conditions.index(score.condition)))
    return Evaluation(task.name, backend, scores)


def doubt_all(path: Path, data: Path | None, splits: Splits, items: int, *, gating: bool) -> None:
    """Warn or refuse if no training item was found in the data, but the record is too weak to rule them out."""
    if not (seen := splits.seen):
        doubt = f"{path} is from a release that kept no record of its training items, so {data} may hold them"
        trained_on = read_manifest(_folder(path), "checkpoint", CheckpointManifest, check=False)[0].training.get("data")
        refused = gating or bool(data and data.resolve().name == trained_on)
        remedy = "train it again"
    elif seen.sketches:
        doubt = f"{path} can notice only a large overlap with its training items, so {data} may hold some"
        refused, remedy = gating and items < FEWEST_TO_NOTICE, "give its checkpoint with --checkpoint"
    else:
        return
    message = f"{doubt}; {remedy}, or pass --set split=all"
    if refused:
        raise InputError(message)
    warnings.warn(message, GraphkilnWarning, stacklevel=3)


def _chosen_by(splits: Splits | None, split: str | None) -> object:
    """What identifies a split's items. Its size is not enough, since two splits of one size may differ."""
    return getattr(splits, "seen" if split == "unseen" else split or "all", None)


def weights_hash(path: Path) -> str:
    return sha256(_folder(path) / WEIGHTS)


def _folder(path: Path) -> Path:
    """The checkpoint's folder, which may be inside a bundle."""
    return path / CHECKPOINT if kind_of(path) == "bundle" else path
