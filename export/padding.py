"""Decides what keeps padding out of a user's module: the masks that its program inserts, or else the module's own.

A module that relies on its own masks is tested here. Its answer must not depend on the padding, on the rest of the
batch, or on chance. If it does, the error names the first submodule that leaks.

The test runs in float64, where a sound module's answers agree to about 1e-15. So even a leak far below the tolerance of
parity shows.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from graphkiln.export.onnx.writers import program_writer
from graphkiln.export.trials import answering_alike
from graphkiln.runtime.errors import CheckFailed, WorkFailed
from graphkiln.runtime.parity.comparison import compare, measure_spread
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.runtime.tasks.tensors import Dims, Tensors, cover, dims_of, pad
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.base import Network
from graphkiln.train.task import Task
from graphkiln.train.tasks.tensors.task import TensorTask

_LEAK = FP32_TOLERANCE / 100
_SAME_VALUE = 1e-9  # Values this close are equal, as a share of the tensor's largest.
_ONE_IN = 8  # One case in this many also runs a second time, and in a batch with another item.
_REMEDIES = {
    "chance": "Dropout and other noise must be off in evaluation mode (pass training=self.training to F.dropout), "
    "and a call must leave no state behind.",
    "padding": "Whatever mixes nodes must leave the padding out, and a bias makes the padding non-zero. Multiply by "
    "the mask before a sum or a matrix product; divide by the mask's sum, not by a size; and fill the padding with "
    "-inf before a max or a softmax. PPGNBlock, pool_graph, pool_nodes, standardise and masked_softmax do so.",
    "the rest of the batch": "Take no sum, max or statistic over the batch's dimension; a BatchNorm needs "
    "track_running_stats=True. A batch may have empty slots, whose mask is all zeros.",
}


@dataclass(frozen=True)
class _Call:
    path: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def tried(
    checkpoint: Checkpoint,
    program: Program | Declined,
    cases: Sequence[Case],
    spread: np.ndarray,
    buckets: Sequence[Bucket],
    report: Report,
) -> Program | Declined:
    """Return the program if it answers as the module does.

    Otherwise return the reason, if the module can be exported without a program. If it cannot, raise.
    """
    task, largest = checkpoint.task, cover([bucket.dims for bucket in buckets])
    try:
        if isinstance(program, Declined):
            raise program
        program = answering_alike(program, checkpoint, cases, spread)
        program_writer(program, task.codec, Bucket(buckets[0].form, 1, largest, 0), "fp32")
        return program
    except Declined as error:
        declined = error
    if isinstance(task, TensorTask) and largest:
        raise refusal(declined)
    if not isinstance(task, TensorTask):
        with checkpoint.network.borrowed():
            if leak := _first_leak(task, checkpoint.network, cases, largest, report):
                raise CheckFailed(f"{refusal(declined)}. With no masks but the module's own, {leak}")
    return declined


def refusal(declined: Declined) -> WorkFailed:
    remedy = declined.remedy or "write that step with other operators"
    return WorkFailed(f"no bundle was written, because of {declined.cause}; {remedy}")


def _first_leak(task: Task, module: Network, cases: Sequence[Case], largest: Dims, report: Report) -> str | None:
    codec, network = task.codec, module.frozen(torch.float64)
    layout, spread = next(iter(codec.forms.values())), measure_spread(codec, cases)
    items = [codec.encode(case.item) for case in cases]
    sizes = [dims_of(layout, item) for item in items]

    def trials(k: int) -> Iterator[tuple[str, list[Tensors], Dims, int]]:
        """(what differs, the items, their shape, the slots). The case is the last item."""
        own, mate = cover([sizes[k]]), (k + 1) % len(items)
        if k % _ONE_IN == 0:
            yield "chance", [items[k]], own, 1
        yield "padding", [items[k]], {axis: size + 1 + k % 3 for axis, size in own.items()}, 1
        if k == 0:
            yield "padding", [items[k]], cover([own, largest]), 1
        if k % _ONE_IN == 0:
            yield "padding", [items[k]], cover([own, sizes[mate]]), 1
            yield "the rest of the batch", [items[mate], items[k]], cover([own, sizes[mate]]), 3

    def run(batch: list[Tensors], dims: Dims, slots: int) -> np.ndarray:
        inputs = {name: torch.from_numpy(x) for name, x in pad(layout, batch, dims, slots, "float64").items()}
        return network(inputs)[len(batch) - 1].numpy()

    run([items[0]], cover([sizes[0]]), 1)  # State that a call leaves behind then shows in the first trial.
    for k, case in enumerate(cases):
        report("checking that padding changes nothing", k, len(cases))
        for cause, batch, dims, slots in trials(k):
            changed = partial(run, batch, dims, slots)
            found = compare(codec, spread, case, codec.finish(case.item, sizes[k], changed()))
            if found.worst > _LEAK:
                alone = partial(run, [items[k]], cover([sizes[k]]), 1)
                where = _first_to_move(*(_calls(module.own, each) for each in (alone, changed)))
                return f"{cause} changes its answer. {where}. On {case.name}, {found.describe()}. {_REMEDIES[cause]}"
    return None


def _calls(module: nn.Module, run: Any) -> list[_Call]:
    """Every call of a submodule, in the order in which they end."""
    calls, started = list[_Call](), list[list[np.ndarray]]()

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        started.append(_reals((args, kwargs)))

    def after(path: str, _: nn.Module, args: Any, output: Any) -> None:
        calls.append(_Call(path, started.pop(), _reals(output)))

    with ExitStack() as stack:
        for path, each in module.named_modules():
            if not isinstance(each, torch.jit.ScriptModule):  # Those take no hooks.
                stack.enter_context(each.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                stack.enter_context(each.register_forward_hook(partial(after, path)))
        run()
    return calls


def _reals(value: Any) -> list[np.ndarray]:
    leaves = (x for x in tree_leaves(value) if isinstance(x, Tensor) and x.is_floating_point())
    return [x.detach().double().numpy().flatten() for x in leaves]


def _first_to_move(alone: list[_Call], changed: list[_Call]) -> str:
    last = ""
    for call in (call for call in alone if call.path):
        again = [other for other in changed if other.path == call.path]
        if _moved(call.outputs, [x for other in again for x in other.outputs]):
            found = f"The first submodule whose output moved is `{call.path}`"
            if not _moved(call.inputs, [x for other in again for x in other.inputs]):
                return found
            return (
                f"{found}; its input had moved already, in the code that runs before it{last and f' and after {last}'}"
            )
        last = f"`{call.path}`"
    return (
        f"No submodule's output moved, so the cause is in the module's own forward or hook{last and f', after {last}'}"
    )


def _moved(before: list[np.ndarray], after: list[np.ndarray]) -> bool:
    """Whether some value of `before` is missing from `after`. This works wherever a tensor has its padding."""
    there = np.concatenate([[-np.inf, np.inf], *after])
    there = np.sort(there[~np.isnan(there)])
    for values in (x[np.isfinite(x)] for x in before):
        above = np.searchsorted(there, values)
        nearest = np.minimum(there[above] - values, values - there[above - 1])
        if (nearest > _SAME_VALUE * np.abs(values[np.abs(values) < 1e8]).max(initial=1e-3)).any():  # Less any -1e9.
            return True
    return False
