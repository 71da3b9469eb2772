"""The one training loop."""

import math
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from graphkiln.runtime.errors import InputError, WorkFailed, located
from graphkiln.runtime.progress import Report
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.data.batches import Batch, Shuffled
from graphkiln.train.loop.devices import choose_device
from graphkiln.train.loop.distributed import leading, processes, rank
from graphkiln.train.loop.optimisers import make_optimisers
from graphkiln.train.loop.state import Progress, State
from graphkiln.train.loop.updates import Eager, Replayed, Updates
from graphkiln.train.networks.base import Network
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Task


def fit(
    experiment: Experiment, settings: TrainSettings, identity: dict[str, Any], folder: Path, report: Report
) -> Generator[None, float, tuple[Network, Progress]]:
    """Train, going on from `folder` if it exists, and return the network of the best epoch. It is a `devices.Run`.

    Each epoch's randomness comes from (seed, epoch) alone, so a resumed run needs no generator state.
    """
    task, steps = experiment.task, experiment.batches.steps
    torch.manual_seed(settings.seed)
    network = (experiment.learner or task.network)().to(choose_device(settings.device))
    state = State(network, make_optimisers(network, settings), Progress(identity))
    if folder.exists():
        state.restore(folder)
    elif settings.start_from:
        _start_from(task, network, settings.start_from)
    progress, note, updates = state.progress, "training", _updates(experiment, state, settings)

    for epoch in range(len(progress.history), settings.epochs):
        started, losses = time.perf_counter(), []
        rng = np.random.default_rng([settings.seed, epoch])
        torch.manual_seed(int(rng.integers(2**63)) + rank())
        network.train()
        for loss in updates.epoch(rng, (settings.rate(epoch * steps + step, steps) for step in range(steps))):
            losses.append(loss)
            if loss.is_cpu:  # To read it from a GPU would stall every step, so there the epoch's end checks it.
                _require_finite(loss.item())
            if not rank():
                report(note, epoch * steps + len(losses), settings.epochs * steps)
        started += yield

        train_loss = float(np.mean(torch.stack(losses).tolist()))
        _require_finite(train_loss)
        scores = score(task, network, experiment.held_out["validation"])
        entry = {"train_loss": train_loss} | {f"validation_{k}": v for k, v in scores.items()}
        if experiment.watch_test:
            entry |= {f"test_{k}": v for k, v in score(task, network, experiment.held_out["test"]).items()}
        _require_finite(sum(entry.values()))
        progress.history += (entry,)
        if task.best_epoch(progress.history) == epoch + 1:
            progress.best_epoch = epoch + 1
            state.best = {name: value.detach().clone() for name, value in network.state_dict().items()}
        progress.seconds += time.perf_counter() - started
        with leading() as leader:
            if leader:
                state.save(folder)
        chosen_by = next((name for each in task.selection if (name := each.lstrip("-")) in scores), "loss")
        note = f"epoch {epoch + 1}: loss {entry['train_loss']:.4g}, validation {chosen_by} {scores[chosen_by]:.4g}"

    network.load_state_dict(state.best)
    network.zero_grad()
    return network.cpu().finished().to(updates.device).eval(), progress


def _updates(experiment: Experiment, state: State, settings: TrainSettings) -> Updates:
    batches = experiment.batches
    if isinstance(batches, Shuffled) and batches.collator.for_gpu and processes() == 1:
        return Replayed(experiment.task, batches, state, settings)
    return Eager(experiment.task, batches, state, settings)


@torch.no_grad()
def score(task: Task, network: nn.Module, batches: Sequence[Batch]) -> dict[str, float]:
    """The loss and the task's own errors on held-out batches."""
    network.eval()
    device = next(network.parameters()).device
    total, outputs, targets = 0.0, [], []
    for batch in batches:
        loss, rows = task.loss(network, batch.to(device))
        total += loss.item() * len(batch.examples)
        for example, row in zip(batch.examples, rows.cpu().numpy(), strict=True):
            outputs.append(task.codec.finish(example.record.item, example.dims, row))
            targets.append(example.record.target)
    return {"loss": total / len(outputs)} | task.measures(outputs, targets)


def _start_from(task: Task, network: nn.Module, path: str) -> None:
    source, fresh = read_checkpoint(path), {name: value.cpu() for name, value in network.state_dict().items()}
    with located(f"train.start_from: {path}"):
        weights = task.inherit(source.task, source.network.state_dict(), fresh)
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"train.start_from: {path} has another architecture; match its [model] settings") from None


def _require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise WorkFailed(f"training diverged: the loss is {loss}; lower train.learning_rate, or set train.clip")
