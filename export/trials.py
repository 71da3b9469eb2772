"""Tests a user's module on items of many sizes, since its code may treat some sizes differently.

Every number of nodes up to 64 is tried, and up to 512 for a cheap module. With several sizes, their smallest and
largest values are mixed too.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from graphkiln.export.capture.raising import raise_network
from graphkiln.export.capture.sizes import first_difference, with_sizes_of_one_at_least
from graphkiln.export.cases.choice import invented_records, make_cases
from graphkiln.export.cases.steadiness import steady
from graphkiln.runtime.parity.comparison import compare
from graphkiln.runtime.program.interpreter import answer
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Dims, Tensors, dims_of
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.checks import Site, line_of, run_from_here, site
from graphkiln.train.original import Original
from graphkiln.train.task import Task
from graphkiln.train.tasks.tensors.task import TensorTask

_EVERY_SIZE = 64  # Nodes. Larger sizes are tried too, for as long as they take little work.
_MOST_SIZES, _WORK = 512, 3e10
_FEW = 12


def cases_of_every_size(checkpoint: Checkpoint, largest: Dims, spread: np.ndarray, report: Report) -> list[Case]:
    task, smallest = checkpoint.task, getattr(checkpoint.network, "smallest", {})
    shapes = _shapes(task, smallest, largest) if "nodes" in largest else []
    records = invented_records(task, shapes, len(shapes), np.random.default_rng(2))
    codec = task.codec
    names = (
        f"an item of {' and '.join(f'{n} {codec.size_name(axis)}' for axis, n in codec.sizes(x.item).items())}"
        for x in records
    )
    named = [replace(record, id=name, place=name) for name, record in zip(names, records, strict=True)]
    return steady(checkpoint, make_cases(checkpoint, [], named, report), spread)


def _shapes(task: Task, smallest: Dims, largest: Dims) -> list[Dims]:
    """The shapes to try: each number of nodes, and each size's extremes combined with those of the other sizes."""
    axes = sorted(largest) if isinstance(task, TensorTask) else ["nodes"]
    ranges = {axis: range(smallest.get(axis, 1), 1 + largest[axis]) for axis in axes}
    nodes = ranges["nodes"][:_MOST_SIZES]
    costs = np.cumsum([task.cost("dense", largest | {"nodes": n}) for n in nodes])
    ranges["nodes"] = nodes[: max(3, _EVERY_SIZE + 1 - nodes.start, int(costs.searchsorted(_WORK)))]
    rng, found = np.random.default_rng(0), list[Dims]()
    for axis, own in ranges.items():
        for size in own if axis == "nodes" else own[:_FEW]:
            found.append({other: int(rng.choice(each)) for other, each in ranges.items()} | {axis: size})
        for size, end in product([*own[:4], own[-1]], (0, 1, -1)):
            found.append({other: each[min(end, len(each) - 1)] for other, each in ranges.items()} | {axis: size})
    return [largest | dims for dims in {tuple(dims.values()): dims for dims in found}.values()]


def answering_alike(program: Program, checkpoint: Checkpoint, cases: Sequence[Case], spread: np.ndarray) -> Program:
    """Return a program that answers the cases as the module does, or raise Declined.

    The program was captured on a few items, on which code such as `x[:, :16]` or `max(n, 1)` may have had no effect.
    """
    codec = checkpoint.task.codec

    def first_wrong(program: Program) -> Case | None:
        return next(
            (x for x in cases if compare(codec, spread, x, interpreted(program, codec, x.item)).worst > FP32_TOLERANCE),
            None,
        )

    if not (case := first_wrong(program)):
        return program
    if not first_wrong(other := with_sizes_of_one_at_least(program)):
        return other
    sizes = codec.sizes(case.item)
    what = f"code that takes another course on {case.name}"
    remedy = "take out any branch on a size or on a number's type, and any state that a call leaves behind"
    remedy += "; or leave out the examples that are so small" * (min(sizes.values(), default=9) < 4)
    small, large = (raise_network(checkpoint.task, checkpoint.network, n) for n in (0, sizes.get("nodes", 0)))
    both = large.recorded, small.recorded
    if op := first_difference(both, but_constants=True) or first_difference(both):
        raise large.declined(what, op, remedy)
    usual = max(
        cases, key=lambda other: (other is not case, not other.edge, min(codec.sizes(other.item).values(), default=0))
    )
    steps = zip(_course(checkpoint, case.item), _course(checkpoint, usual.item), strict=False)
    raise Declined(what, "", next((line_of(own or other) for own, other in steps if own != other), ""), remedy)


def _course(checkpoint: Checkpoint, item: Any) -> list[Site]:
    """Where in the user's code each operation is called."""
    sites: list[Site] = []

    class Following(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            sites.append(site())
            return function(*args, **kwargs or {})

    with checkpoint.network.borrowed(), Following():
        run_from_here(Original(checkpoint, "float32"), [item], {})
    return [each for each in sites if each] + [()]


def program_inputs(codec: Codec, item: Any) -> tuple[Tensors, Dims]:
    inputs = codec.for_a_program(codec.encode(item), codec.program_inputs)
    return inputs, dims_of(codec.program_inputs, inputs)


def interpreted(program: Program, codec: Codec, item: Any) -> np.ndarray:
    inputs, sizes = program_inputs(codec, item)
    return codec.finish(item, sizes, answer(program, inputs, sizes).reshape(codec.output.shape(sizes)))
