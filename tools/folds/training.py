"""The training loop's own network, splits, batches and optimisers, for ten folds. On a GPU each has a stream."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from graphkiln.runtime.errors import InputError, WorkFailed
from graphkiln.runtime.schema import require
from graphkiln.tools.folds.counted import Counted
from graphkiln.tools.folds.resident import Resident
from graphkiln.train.data.splits import Splits
from graphkiln.train.loop.epochs import choose_device
from graphkiln.train.loop.optimisers import make_optimisers
from graphkiln.train.networks.ppgn.network import PPGN
from graphkiln.train.recipe import Recipe
from graphkiln.train.settings import TrainSettings
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from graphkiln.train.tasks.graphs.cross_validation import CrossValidation, summarise
from graphkiln.train.tasks.graphs.data import FOLDS, load_records, make_splits
from graphkiln.train.tasks.graphs.task import fit_encoding

Work = Callable[[], object]


class Fold:
    """Everything that a pass reads or writes has a fixed address, so that the pass can be replayed."""

    def __init__(self, network: PPGN, data: Resident | Counted, splits: Splits, settings: TrainSettings) -> None:
        self.data, self.splits, self.settings, device = data, splits, settings, data.classes.device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.network = network.to(device).eval()  # All that the mode changes is that no block is recomputed.
        self.weights: list[torch.Tensor] = list(network.parameters())
        self.initial = [weight.detach().clone() for weight in self.weights]
        self.gradients = [torch.zeros_like(weight) for weight in self.weights]
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            weight.grad = gradient
        self.optimisers = make_optimisers(network, settings)
        self.optimisers[0].param_groups[0]["capturable"] = device.type == "cuda"
        self.count, self.unused_rate = torch.ones((), device=device), torch.ones((), device=device)
        self.graphs = {n: torch.zeros(slots, dtype=torch.long, device=device) for n, slots in data.slots.items()}
        self.logits = torch.zeros(len(data.classes), int(data.classes.max()) + 1, device=device)  # The latest.
        self.replays: dict[tuple[int, bool], Work] = {}
        self.update: Work = self._update

    def capture(self) -> None:
        pool = torch.cuda.graph_pool_handle()

        def captured(work: Work) -> Work:
            with torch.cuda.stream(self.stream):
                work()
            # cuBLAS has a workspace for each stream of capture, and folds that run at once must not share one.
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, self.stream):
                work()
            return graph.replay

        torch.cuda.synchronize()
        for learn in (True, False):
            self.replays |= {(n, learn): captured(partial(self._pass, own, n, learn)) for n, own in self.graphs.items()}
        self.update = captured(self._update)

    @torch.no_grad()
    def reset(self) -> None:
        torch._foreach_copy_(self.weights, self.initial)
        moments = [value for one in self.optimisers for state in one.state.values() for value in state.values()]
        for tensor in self.gradients + moments:
            tensor.zero_()

    def epoch(self, number: int, settings: TrainSettings) -> Iterator[None]:
        """Queues one step at a time, and then the held-out graphs."""
        rng, train = np.random.default_rng([settings.seed, number]), np.array(self.splits.train)
        rng.integers(2**63)  # The loop's seed for PyTorch.
        steps = -(-len(train) // settings.batch_size)
        batches = np.array_split(train[rng.permutation(len(train))], steps)
        batches.append(np.array(self.splits.validation + self.splits.test))
        plan = [list(self.data.passes(batch)) for batch in batches]
        flat = [graphs for passes in plan for _, graphs in passes]
        queue = iter(torch.from_numpy(np.concatenate(flat)).to(self.logits.device).split(list(map(len, flat))))
        for step, passes in enumerate(plan):
            self.count.fill_(len(batches[step]))
            for n, _ in passes:
                if self.replays:
                    self.graphs[n].copy_(next(queue))
                    self.replays[n, step < steps]()
                else:
                    self._pass(next(queue), n, step < steps)
            if step < steps:
                self.unused_rate.fill_(1 - settings.rate(number * steps + step, steps) / self.settings.learning_rate)
                self.update()
            yield

    def scores(self) -> dict[str, float]:
        """The training graphs are scored as the epoch met them."""
        logits, classes, found = self.logits.cpu(), self.data.classes.cpu(), {}
        if not logits.isfinite().all():
            raise WorkFailed("training diverged; lower train.learning_rate, or set train.clip")
        for part in ("train", "validation", "test"):
            own = torch.tensor(getattr(self.splits, part))
            found[f"{part}_loss"] = functional.cross_entropy(logits[own], classes[own]).item()
            found[f"{part}_error_rate"] = (logits[own].argmax(1) != classes[own]).double().mean().item()
        return found

    def _pass(self, graphs: torch.Tensor, n: int, learn: bool) -> None:
        bf16 = self.settings.bf16
        x, pairs = self.data.gather(graphs, n, torch.bfloat16 if bf16 else torch.float32)
        with torch.set_grad_enabled(learn), torch.autocast(x.device.type, torch.bfloat16, bf16, cache_enabled=False):
            logits, _ = self.network._run(x, [pairs] * len(self.network.blocks))
        self.logits.index_copy_(0, graphs, logits.detach())
        if learn:
            loss = functional.cross_entropy(logits, self.data.classes[graphs], reduction="sum") / self.count
            torch._foreach_add_(self.gradients, torch.autograd.grad(loss, self.weights))

    @torch.no_grad()
    def _update(self) -> None:
        """A replay cannot change the rate. Both optimisers are linear in it, so take the whole step and go back."""
        before = [weight.clone() for weight in self.weights]
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.weights, self.settings.clip, foreach=True)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = self.settings.learning_rate
            optimiser.step()
        for weight, old in zip(self.weights, before, strict=True):
            weight.lerp_(old, self.unused_rate)
        torch._foreach_zero_(self.gradients)


class Folds:
    def __init__(self, recipe: Recipe, path: Path) -> None:
        require(recipe.task == ClassificationTask.name, "task", recipe.task, ClassificationTask.name)
        records, _ = load_records(path, recipe.data)
        encoding = fit_encoding(records, recipe.model, recipe.data, recipe.train)
        plain = recipe.model.order == 2 and not (encoding.distances or recipe.data.targets or recipe.train.start_from)
        if not plain or any(record.target is None for record in records):
            raise InputError("this takes only data and networks like the paper's; use train --cross-validate")
        names, device = sorted({record.target for record in records}), choose_device(recipe.train.device)
        classes = [names.index(record.target) for record in records]
        graphs, model = [encoding.encode(record.item) for record in records], recipe.model
        counted = device.type == "cpu" and len(model.widths) == 1 and model.on_colours
        data = Counted(graphs, classes) if counted else Resident(graphs, classes, recipe.train.batch_size, device)
        self.folds = []
        for fold in range(1, FOLDS + 1):
            splits = make_splits(records, classes, dataclasses.replace(recipe.data, fold=fold), path)
            torch.manual_seed(recipe.train.seed)
            network = PPGN(recipe.model, encoding.channels, len(names))
            self.folds.append(Fold(network, data, splits, recipe.train))
            if device.type == "cuda":
                self.folds[-1].capture()

    def cross_validate(self, settings: TrainSettings) -> CrossValidation:
        """Trains from the initial weights. Only the schedule may differ from the recipe's."""
        started = time.perf_counter()
        histories = list(zip(*self.epochs(settings), strict=True))
        seconds, best = (time.perf_counter() - started) / FOLDS, ClassificationTask.best_epoch
        return summarise([{"history": list(h), "best_epoch": best(h), "seconds": seconds} for h in histories])

    def epochs(self, settings: TrainSettings) -> Iterator[list[dict[str, float]]]:
        self._wait()
        for fold in self.folds:
            fold.reset()
        self._wait()
        for number in range(settings.epochs):
            for _ in zip_longest(*(_on(fold.stream, fold.epoch(number, settings)) for fold in self.folds)):
                pass
            self._wait()
            yield [fold.scores() for fold in self.folds]

    def _wait(self) -> None:
        if self.folds[0].stream is not None:
            torch.cuda.synchronize()


def _on(stream: torch.cuda.Stream | None, steps: Iterator[None]) -> Iterator[None]:
    while True:
        with torch.cuda.stream(stream):
            if next(steps, StopIteration):
                return
        yield
