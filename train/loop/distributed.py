"""Training under torchrun. Every process draws the same batches, and takes its share of each.

This is DistributedDataParallel, over Gloo on CPUs and NCCL on GPUs. The weights equal those of a single process up to
rounding, unless the network has dropout. Only the first process writes. To resume on several machines, all of them must
see the output's folder.
"""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from graphkiln.train.data.batches import Batch
from graphkiln.train.task import Task


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if processes() > 1 else 0


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join(device: torch.device) -> None:
    if processes() > 1 and not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)


@contextmanager
def leading() -> Iterator[bool]:
    """Whether this process is the one that writes. The others read nothing while it does."""
    if processes() > 1:
        distributed.barrier()
    yield rank() == 0
    if processes() > 1:
        distributed.barrier()


class _Loss(nn.Module):
    """DistributedDataParallel sees only what goes through `forward`."""

    def __init__(self, task: Task, network: nn.Module) -> None:
        super().__init__()
        self.task, self.network = task, network

    def forward(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        return self.task.loss(self.network, Batch(inputs, targets))[0]


class Gradients:
    """Adds up the gradient of a step's mean loss, over its passes and over all processes."""

    def __init__(self, task: Task, network: nn.Module, *, bf16: bool) -> None:
        self.loss: nn.Module = _Loss(task, network)
        self.bf16 = bf16
        if processes() > 1:
            self.loss = DistributedDataParallel(self.loss, broadcast_buffers=False, find_unused_parameters=True)

    def accumulate(self, passes: Sequence[Batch]) -> Tensor:
        """Return the loss. A process that gets no item must still take part, so it runs a pass with a weight of 0."""
        count, total = sum(len(batch.targets) for batch in passes), passes[0].targets.new_zeros((), dtype=torch.float)
        shares = [(share, len(share.targets) / count) for share in _shares(passes)] or [(passes[-1], 0.0)]
        for k, (batch, weight) in enumerate(shares, start=1):
            later = isinstance(self.loss, DistributedDataParallel) and k < len(shares)
            with self.loss.no_sync() if later else nullcontext():  # type: ignore[operator]
                with torch.autocast(batch.targets.device.type, torch.bfloat16, enabled=self.bf16):
                    loss = self.loss(batch.inputs, batch.targets) * weight
                (loss * processes()).backward()  # The processes' gradients are averaged.
            total += loss.detach()
        if processes() > 1:
            distributed.all_reduce(total)
        return total


def _shares(passes: Sequence[Batch]) -> Iterator[Batch]:
    """This process's share of each pass. Items are dealt to the processes in turn."""
    dealt = 0
    for batch in passes:
        own = slice((rank() - dealt) % processes(), None, processes())
        if size := len(batch.targets[own]):
            yield batch if size == len(batch.targets) else batch.part(own)
        dealt += len(batch.targets)
