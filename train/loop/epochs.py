"""The one training loop."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphkiln.runtime.errors import BackendUnavailable, InputError, WorkFailed, located
from graphkiln.runtime.progress import Report
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.data.batches import Batch
from graphkiln.train.loop.distributed import Gradients, leading, rank
from graphkiln.train.loop.optimisers import make_optimisers
from graphkiln.train.loop.state import Progress, State
from graphkiln.train.networks.base import Network
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Task


def fit(
    experiment: Experiment, settings: TrainSettings, identity: dict[str, Any], folder: Path, report: Report
) -> tuple[Network, Progress]:
    """Train, going on from `folder` if it exists, and return the network of the best epoch.

    Each epoch's randomness comes from (seed, epoch) alone, so a resumed run needs no generator state.
    """
    task, steps, device = experiment.task, experiment.batches.steps, choose_device(settings.device)
    with _reproducible(settings, device):
        network = (experiment.learner or task.network)().to(device)
        state = State(network, make_optimisers(network, settings), Progress(identity))
        if folder.exists():
            state.restore(folder)
        elif settings.start_from:
            _start_from(task, network, settings.start_from)
        progress, note, gradients = state.progress, "training", Gradients(task, network, bf16=settings.bf16)

        for epoch in range(len(progress.history), settings.epochs):
            started, losses = time.perf_counter(), []
            rng = np.random.default_rng([settings.seed, epoch])
            torch.manual_seed(int(rng.integers(2**63)) + rank())
            network.train()
            for step, passes in enumerate(experiment.batches.epoch(rng), start=epoch * steps):
                for optimiser in state.optimisers:
                    optimiser.param_groups[0]["lr"] = settings.rate(step, steps)
                losses.append(take_step(gradients, state, [batch.to(device) for batch in passes], settings))
                if not rank():
                    report(note, step + 1, settings.epochs * steps)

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
    return network.cpu().eval().finished(), progress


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


def take_step(gradients: Gradients, state: State, passes: list[Batch], settings: TrainSettings) -> Tensor:
    state.network.zero_grad()
    total = gradients.accumulate(passes)
    if total.is_cpu:  # To read it from a GPU would stall every step, so there the epoch's end checks it.
        _require_finite(total.item())
    if settings.clip:
        nn.utils.clip_grad_norm_(state.network.parameters(), settings.clip, foreach=True)
    for optimiser in state.optimisers:
        optimiser.step()
    return total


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


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise BackendUnavailable("train.device is cuda, but PyTorch sees no GPU; set it to auto or cpu")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    local, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    # Every process refuses, or those with a GPU would wait for the others.
    if (needed := int(os.environ.get("LOCAL_WORLD_SIZE", local + 1))) > gpus:
        raise BackendUnavailable(
            f"{needed} processes need a GPU each, and PyTorch sees {gpus}; "
            f"pass --nproc-per-node {gpus} to torchrun, or set train.device to cpu"
        )
    return torch.device("cuda", local)


@contextmanager
def _reproducible(settings: TrainSettings, device: torch.device) -> Iterator[None]:
    """Seed PyTorch, and give the caller's own settings back afterwards."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    memory: Any = torch.utils.deterministic
    fill = memory.fill_uninitialized_memory
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(settings.seed)
            torch.set_num_threads(settings.threads or threads)
            if device.type == "cuda":  # There a gather's gradient adds in any order by default.
                torch.use_deterministic_algorithms(True, warn_only=True)
                memory.fill_uninitialized_memory = False  # That mode would write most new tensors twice.
            yield
    finally:
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
            memory.fill_uninitialized_memory = fill
