"""Ten-fold cross-validation, as in section 7 of the PPGN paper.

Graph classification gets two figures from the same runs. The paper's measure chooses the epoch on the test folds, and
the honest one chooses it on validation items.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.progress import Report
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.store.atomic import check_target
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.loop.claims import claim
from graphkiln.train.loop.devices import Run, finish
from graphkiln.train.loop.training import check_free, training_run
from graphkiln.train.original import predict_batched
from graphkiln.train.recipe import load_recipe
from graphkiln.train.task import task_class
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from graphkiln.train.tasks.graphs.data import FOLDS
from graphkiln.train.tasks.graphs.properties import PropertyTask
from graphkiln.train.tasks.graphs.task import GraphTask


@dataclass(frozen=True)
class Measure:
    accuracy: float
    deviation: float  # Over the folds.
    epochs: tuple[int, ...]  # The epoch that is scored, in each fold.


@dataclass(frozen=True)
class CrossValidation:
    # The one epoch whose mean over the ten *test* folds is best. It is chosen on the test data, so it flatters.
    papers_measure: Measure
    # Each fold's epoch is chosen on validation items, which are held out from that fold's training items.
    honest: Measure
    seconds: float
    histories: tuple[list[dict[str, float]], ...]


@dataclass(frozen=True)
class FoldScores:
    """Each fold's test scores, at the epoch that its validation items chose."""

    mean: dict[str, float]
    deviation: dict[str, float]
    folds: tuple[dict[str, float], ...]
    targets: dict[str, dict[str, dict[str, float]]]  # Each target's mean and deviation, for several molecule targets.
    seconds: float
    histories: tuple[list[dict[str, float]], ...]


def cross_validate(
    recipe: str, data: Path | None, out: Path, settings: Mapping[str, Any], *, resume: bool, force: bool, report: Report
) -> CrossValidation | FoldScores:
    """Train into `out`/fold-1 to fold-10. With `resume`, finished folds are kept and an unfinished one goes on."""
    if not issubclass(task := task_class((loaded := load_recipe(recipe, settings)).task), GraphTask):
        raise InputError(f"cross-validation is for graphs and molecules, which {recipe} is not; leave it out")
    if (out / "manifest.json").exists():
        raise InputError(f"{out} is a checkpoint or a bundle, and the folds need a folder of their own; choose another")
    folders = {fold: out / f"fold-{fold}" for fold in range(1, FOLDS + 1)}
    for folder in folders.values():
        check_target(folder, force=True, folder=True, inputs=[recipe, data])
    steps = dict[int, int]()

    def of_fold(fold: int) -> Run[Checkpoint]:
        def tell(what: str, done: int, total: int) -> None:
            steps[fold] = done
            report(f"fold {fold}, {what}", sum(steps.get(k, total) for k in range(1, max(steps) + 1)), FOLDS * total)

        own = load_recipe(recipe, {**settings, "data.fold": fold})
        return training_run(own, data, folders[fold], resume=resume, force=force, report=tell)

    with claim(out):
        # Whether `resume` may keep a fold is known only once its data is read.
        for folder in reversed(folders.values()):  # An unfinished fold comes last, and its message offers `resume`.
            check_free(folder, resume=resume, force=force or resume)
        runs = finish(list(map(of_fold, folders)), loaded.train)
    return summarise([each.training for each in runs]) if task is ClassificationTask else _fold_scores(runs, data)


def _fold_scores(runs: list[Checkpoint], data: Path | None) -> FoldScores:
    folds = tuple(run.training["scores"]["test"] for run in runs)
    return FoldScores(
        **_over_folds(folds),
        folds=folds,
        targets={name: _over_folds(own) for name, own in _by_target(runs, data).items()},
        seconds=sum(run.training["seconds"] for run in runs),
        histories=tuple(run.training["history"] for run in runs),
    )


def _over_folds(folds: Sequence[dict[str, float]]) -> dict[str, dict[str, float]]:
    """Each score's mean and deviation. A fold that lacks a score is skipped, as for ROC-AUC without positives."""
    columns = defaultdict(list)
    for name, value in (pair for fold in folds for pair in fold.items() if math.isfinite(pair[1])):
        columns[name].append(value)
    mean, deviation = ({name: float(of(values)) for name, values in columns.items()} for of in (np.mean, np.std))
    return {"mean": mean, "deviation": deviation}


def _by_target(runs: list[Checkpoint], data: Path | None) -> dict[str, list[dict[str, float]]]:
    """Each target's test scores in each fold. Training reports only their mean, which may mix units."""
    first = runs[0].task
    if not isinstance(first, PropertyTask) or len(first.targets) == 1:
        return {}
    records = [record for record in first.examples(data, ReadOptions(), 0) if record.target is not None]
    found: dict[str, list[dict[str, float]]] = {target.name: [] for target in first.targets}
    for run in runs:
        assert isinstance(run.task, PropertyTask)
        assert run.splits
        test = [records[k] for k in run.splits.test]
        for score in run.task.each_target("model", predict_batched(run, test), [record.target for record in test]):
            found[score.condition["target"]].append({"items": score.items} | score.metrics)
    return found


def summarise(runs: list[dict[str, Any]]) -> CrossValidation:
    accuracy = np.array([[1 - epoch["test_error_rate"] for epoch in run["history"]] for run in runs])

    def at(epochs: list[int]) -> Measure:
        chosen = accuracy[np.arange(len(runs)), np.array(epochs) - 1]
        return Measure(float(chosen.mean()), float(chosen.std()), tuple(epochs))

    papers = at([int(accuracy.mean(axis=0).argmax()) + 1] * len(runs))
    seconds = sum(run["seconds"] for run in runs)
    return CrossValidation(
        papers, at([run["best_epoch"] for run in runs]), seconds, tuple(run["history"] for run in runs)
    )
