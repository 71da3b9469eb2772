"""Ten-fold cross-validation; for classes, by the paper's measure and by an honest one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.progress import Report
from graphkiln.train.loop.training import train
from graphkiln.train.recipe import load_recipe
from graphkiln.train.task import task_class
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from graphkiln.train.tasks.graphs.data import FOLDS
from graphkiln.train.tasks.graphs.task import GraphTask


@dataclass(frozen=True)
class Measure:
    accuracy: float
    deviation: float  # Over the folds.
    epochs: tuple[int, ...]  # The one that counts, in each fold.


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
    seconds: float
    histories: tuple[list[dict[str, float]], ...]


def cross_validate(
    recipe: str, data: Path | None, out: Path, settings: Mapping[str, Any], *, resume: bool, force: bool, report: Report
) -> CrossValidation | FoldScores:
    """Train into `out`/fold-1 to fold-10. With `resume`, finished folds are kept and an unfinished one goes on."""
    if not issubclass(task := task_class(load_recipe(recipe, settings).task), GraphTask):
        raise InputError(f"cross-validation is for graphs and molecules, which {recipe} is not; leave it out")
    if (out / "manifest.json").exists():
        raise InputError(f"{out} is a checkpoint or a bundle, and the folds need a folder of their own; choose another")
    runs = []
    for fold in range(1, FOLDS + 1):

        def tell(what: str, done: int, total: int, fold: int = fold) -> None:
            report(f"fold {fold}, {what}", (fold - 1) * total + done, FOLDS * total)

        changes = {**settings, "data.fold": fold}
        run = train(recipe, data, out=out / f"fold-{fold}", settings=changes, resume=resume, force=force, report=tell)
        runs.append(run.training)
    return summarise(runs) if task is ClassificationTask else _fold_scores(runs)


def _fold_scores(runs: list[dict[str, Any]]) -> FoldScores:
    folds = tuple(run["scores"]["test"] for run in runs)
    columns = {name: [fold[name] for fold in folds if name in fold] for fold in folds for name in fold}
    mean, deviation = ({name: float(of(values)) for name, values in columns.items()} for of in (np.mean, np.std))
    return FoldScores(
        mean, deviation, folds, sum(run["seconds"] for run in runs), tuple(run["history"] for run in runs)
    )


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
