"""From a recipe and data to a checkpoint."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.store.atomic import check_target, discard
from graphkiln.runtime.store.manifest import is_ours
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.loop.claims import claim
from graphkiln.train.loop.devices import Run, finish
from graphkiln.train.loop.distributed import leading
from graphkiln.train.loop.epochs import fit, score
from graphkiln.train.loop.state import with_split_seed
from graphkiln.train.recipe import Recipe, load_recipe
from graphkiln.train.task import Experiment, task_class


def train(
    recipe: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    force: bool = False,
    report: Report = silent,
) -> Checkpoint:
    """Train a recipe, and write its best epoch to the checkpoint `out`.

    `recipe` is a built-in name or a TOML file, and `settings` changes its values. While the run lasts, its state is in
    `OUT.partial`. `resume` goes on from there.
    """
    loaded, path = load_recipe(os.fspath(recipe), settings or {}), None if data is None else Path(data)
    check_target(Path(out), force=force or resume, folder=True, inputs=[recipe, data])
    run = training_run(loaded, path, Path(out), resume=resume, force=force, report=report)
    return finish([run], loaded.train)[0]


def training_run(
    recipe: Recipe, data: Path | None, out: Path, *, resume: bool, force: bool, report: Report
) -> Run[Checkpoint]:
    with claim(out):
        experiment = task_class(recipe.task).prepare(recipe.model, recipe.data, recipe.train, data)
        return (yield from _run_experiment(recipe, experiment, data, out, resume=resume, force=force, report=report))


def check_free(out: Path, *, resume: bool, force: bool) -> None:
    """Refuse a path at which a run would replace another, finished or not."""
    check_target(out, force=force, folder=True)
    check_target(partial := _partial(out), force=True, folder=True)
    if is_ours(partial) and not resume and not force:
        raise InputError(f"{partial} holds an unfinished run; pass --resume to go on, or --force to restart")


def _run_experiment(
    recipe: Recipe,
    experiment: Experiment,
    data: Path | None,
    out: Path,
    *,
    resume: bool,
    force: bool,
    report: Report,
) -> Run[Checkpoint]:
    partial, identity = _partial(out), _identity(recipe, experiment)
    done = read_checkpoint(out) if resume and is_ours(out) else None
    finished = done is not None and with_split_seed(done.training.get("settings", {})) == with_split_seed(identity)
    if not finished:
        check_free(out, resume=resume, force=force)
    with leading() as leader:
        if leader and (is_ours(partial) if finished else partial.exists() and not (resume and is_ours(partial))):
            discard(partial)
    if done and finished:
        return done

    network, progress = yield from fit(experiment, recipe.train, identity, partial, report)
    scores = {
        name: {"items": sum(len(batch.examples) for batch in batches)} | score(experiment.task, network, batches)
        for name, batches in experiment.held_out.items()
        if batches
    }
    training = {
        "data": data.resolve().name if data else None,
        "settings": identity,
        "best_epoch": progress.best_epoch,
        "seconds": round(progress.seconds, 1),
        "scores": scores,
        "history": list(progress.history),
    }
    checkpoint = Checkpoint(experiment.task, network.cpu(), training, experiment.splits)
    with leading() as leader:
        if leader:
            write_checkpoint(checkpoint, out, force=force)
            discard(partial)
    return checkpoint


def _partial(out: Path) -> Path:
    return out.resolve().with_name(out.resolve().name + ".partial")


def _identity(recipe: Recipe, experiment: Experiment) -> dict[str, Any]:
    """Everything that decides the weights, as JSON values by dotted name. The device and threads are left out."""
    sections = json.loads(json.dumps(dataclasses.asdict(recipe)))
    identity = {"task": sections.pop("task"), "data.fingerprint": experiment.fingerprint}
    identity |= {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}
    del identity["train.device"], identity["train.threads"]
    files = {"train.start_from", "data.llrs", "data.sent"}  # A checkpoint holds no path of its maker's machine.
    return {key: Path(value).name if key in files else value for key, value in identity.items()}
