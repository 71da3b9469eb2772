"""An epoch's updates of the weights: made one by one, or replayed as CUDA graphs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphkiln.train.data.batches import Batch, Batches, Shuffled
from graphkiln.train.data.resident import Resident, Shape
from graphkiln.train.loop.distributed import Gradients
from graphkiln.train.loop.state import State
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Task


class Updates:
    def __init__(self, task: Task, batches: Batches, state: State, settings: TrainSettings) -> None:
        self.task, self.batches, self.state, self.settings = task, batches, state, settings
        self.weights = list(state.network.parameters())
        self.device = self.weights[0].device

    def epoch(self, rng: np.random.Generator, rates: Iterator[float]) -> Iterator[Tensor]:
        """Makes each step, and gives its loss."""
        raise NotImplementedError

    def _update(self) -> None:
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.weights, self.settings.clip, foreach=True)
        for optimiser in self.state.optimisers:
            optimiser.step()


class Eager(Updates):
    def __init__(self, task: Task, batches: Batches, state: State, settings: TrainSettings) -> None:
        super().__init__(task, batches, state, settings)
        self.gradients = Gradients(task, state.network, bf16=settings.bf16)

    def epoch(self, rng: np.random.Generator, rates: Iterator[float]) -> Iterator[Tensor]:
        for passes, rate in zip(self.batches.epoch(rng), rates, strict=False):
            for optimiser in self.state.optimisers:
                optimiser.param_groups[0]["lr"] = rate
            yield self.step([batch.to(self.device) for batch in passes])

    def step(self, passes: list[Batch]) -> Tensor:
        self.state.network.zero_grad()
        loss = self.gradients.accumulate(passes)
        self._update()
        return loss


class Replayed(Updates):
    """The same steps as `Eager`, replayed as CUDA graphs on data that stays on the device.

    Launching a small network's kernels takes far longer than running them, and a replay avoids that cost. It requires a
    fixed address for everything that a pass reads or writes.
    """

    batches: Shuffled

    def __init__(self, task: Task, batches: Shuffled, state: State, settings: TrainSettings) -> None:
        super().__init__(task, batches, state, settings)
        self.data, on_gpu = Resident(batches, self.device), self.device.type == "cuda"
        self.loss, self.rate = (torch.zeros((), device=self.device) for _ in range(2))
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        for optimiser in state.optimisers:
            optimiser.param_groups[0] |= {"lr": self.rate, "capturable": on_gpu}
        # One tensor for each shape: the number of items in the step, the number in this pass, and their positions.
        self.orders = [torch.zeros(2 + shape.slots, dtype=torch.long, device=self.device) for shape in self.data.shapes]
        replay: Any = partial(_Replay, pool=torch.cuda.graph_pool_handle()) if on_gpu else lambda work: work
        self.passes = [replay(partial(self._pass, *each)) for each in zip(self.orders, self.data.shapes, strict=True)]
        self.update = replay(self._update)

    def epoch(self, rng: np.random.Generator, rates: Iterator[float]) -> Iterator[Tensor]:
        steps, orders = [], []
        for items in self.batches.positions(rng):
            steps.append(passes := list(self.data.passes(items)))
            for shape, own in passes:
                orders.append([len(items), len(own), *own, *[own[0]] * (self.data.shapes[shape].slots - len(own))])
        queue = iter(torch.from_numpy(np.concatenate(orders)).to(self.device).split(list(map(len, orders))))
        for passes, rate in zip(steps, rates, strict=False):
            self.loss.zero_()
            for shape, _ in passes:
                self.orders[shape].copy_(next(queue))
                self.passes[shape]()
            self.rate.fill_(rate)
            self.update()
            yield self.loss.clone()

    def _pass(self, order: Tensor, shape: Shape) -> None:
        """Spare slots repeat the first item. They get no gradient, and their loss is taken off again."""
        batch, spare = self.data.batch(order[2:], shape), shape.slots - order[1]
        first = Batch({name: x[:1] for name, x in batch.inputs.items()}, batch.targets[:1])
        with torch.autocast(self.device.type, torch.bfloat16, self.settings.bf16, cache_enabled=False):
            outputs = self.state.network(batch.inputs)
            real = (torch.arange(shape.slots, device=self.device) < order[1]).view(-1, *[1] * (outputs.ndim - 1))
            loss = shape.slots * self.task.loss(lambda _: torch.where(real, outputs, outputs.detach()), batch)[0]
            loss = (loss - spare * self.task.loss(lambda _: outputs[:1].detach(), first)[0]) / order[0]
        torch._foreach_add_(self._gradients(), torch.autograd.grad(loss, self.weights, materialize_grads=True))
        self.loss += loss.detach()

    def _update(self) -> None:
        super()._update()
        torch._foreach_zero_(self._gradients())

    def _gradients(self) -> list[Any]:
        return [weight.grad for weight in self.weights]


@dataclass
class _Replay:
    """Work that is captured as a CUDA graph on the first call, and replayed on later ones.

    The first call runs the work before capturing it, so that the libraries and optimisers can set themselves up.
    """

    work: Callable[[], None]
    pool: Any
    graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.graph:
            return self.graph.replay()
        self.work()
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            self.work()
        finally:
            self.graph.capture_end()
