"""Raises a network to its program.

It runs twice, on one small item of random numbers, with other sizes each time. Whatever does not depend on the item
is taken as a constant. So the two programs differ if the code has used a size or a value in any way that was not seen.
"""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from graphkiln.export.capture.aten import Call, numbers
from graphkiln.export.capture.recorder import Guard, Recorder
from graphkiln.export.capture.views import Sizes, View, whole
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes import tidied
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.stored import dump_program
from graphkiln.runtime.program.types import Declined, IllTyped, rows_of
from graphkiln.runtime.tasks.factors.edges import edge_lists
from graphkiln.runtime.tasks.tensors import Layout, TensorSpec
from graphkiln.train.data.batches import structure_inputs
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.operators import RECORDER
from graphkiln.train.task import Task

_RUNS = 3  # One may fail because a length in the module happens to be a multiple of a size.


def raise_program(task: Task, network: Network) -> Program:
    """Or Declined, which names the operator and the submodule."""
    layout = task.codec.program_inputs
    if network.iteration:
        inputs = {name: o.Input(name, spec.type) for name, spec in layout.items()}
        weights = {name: numbers(value) for name, value in network.state_dict().items()}
        return Program(network.iteration.of(inputs, weights, network.rounds))  # type: ignore[arg-type]
    structure, programs, failures = _listed(task.structure), list[Program](), list[Declined]()
    shapes = [x.shape for x in (*network.parameters(), *network.buffers(), *structure.values())]
    lengths = {axis for shape in (*shapes, *(spec.axes for spec in layout.values())) for axis in shape}
    primes = _primes({axis for axis in lengths if isinstance(axis, int) and axis})
    names = sorted((axis for axis in lengths if isinstance(axis, str)), key=lambda name: (name != "nodes", name))
    drawn = {name: [next(primes) for _ in range(_RUNS)] for name in names}
    for run in range(_RUNS):
        try:
            found = _record(task, network, structure, {name: own[run] for name, own in drawn.items()}, run)
        except Declined as failure:
            failures.append(failure)
            continue
        if any(_same(found, other) for other in programs):
            return found
        programs.append(found)
    raise failures[0] if failures else _first_difference(*programs[:2])


def _listed(tables: dict[str, Tensor]) -> dict[str, Tensor]:
    """A fixed factor graph, with its edges in lists too."""
    if "members" not in tables:
        return tables
    members = tables["members"][0].numpy()
    mask = tables["member_mask"][0].numpy() if "member_mask" in tables else np.ones(members.shape)
    return tables | structure_inputs(edge_lists(members, mask, pairs=True))


def _primes(avoided: set[int]) -> Iterator[int]:
    odd = (n for n in count(5, 2) if all(n % k for k in range(3, math.isqrt(n) + 1)))
    return (n for n in odd if all(length % n for length in avoided))


@torch.inference_mode(False)  # In that mode the recorder would see operations before they are decomposed.
def _record(task: Task, network: Network, structure: dict[str, Tensor], sizes: Sizes, seed: int) -> Program:
    codec, rng = task.codec, np.random.default_rng(seed)
    layout: Layout = next(iter(codec.forms.values())) | codec.program_inputs
    bulk = [network.own.get_submodule(name).weight for name in network.bulk_layers()]
    recorder, inputs = Recorder(network.own, sizes, bulk), {}  # type: ignore[arg-type]
    for name, spec in layout.items():
        is_mask = name not in codec.program_inputs
        inputs[name] = torch.from_numpy(
            np.ones(spec.shape(sizes), np.float32) if is_mask else _random(spec, sizes, rng)
        )[None]
        source = o.Spread(o.constant(np.ones(spec.type.width)), spec.type.axes) if is_mask else o.Input(name, spec.type)
        recorder.bind(inputs[name], whole(source, spec.axes, sizes))
    token = RECORDER.set(recorder)
    try:
        with network.borrowed(), torch.no_grad(), recorder, Guard(recorder):
            output, blocks = network.trace(inputs | structure)
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"code that fails on a random item ({str(error).strip()[-200:]})") from error
    finally:
        RECORDER.reset(token)
    view = Call(None, sizes, recorder.traced, bool).view
    try:
        return tidied(Program(_output(view(output), codec.output), tuple(_block(view(block)) for block in blocks)))
    except IllTyped as error:
        raise Declined(f"the layout of its output ({error})") from None


def _random(spec: TensorSpec, sizes: Sizes, rng: np.random.Generator) -> np.ndarray:
    if spec.dtype == "float32":
        return rng.uniform(0.5, 1.5, spec.shape(sizes)).astype(np.float32)
    return rng.integers(rows_of((spec.indexes,), sizes) if spec.indexes else 1, size=spec.shape(sizes), dtype=np.int32)


def _output(view: View, spec: TensorSpec) -> o.Op:
    rows = view.parts[: len(spec.type.axes)]
    return view.laid_out(rows, view.parts[len(rows) :])


def _block(view: View) -> o.Op:
    channels = [part for part in view.dims[-1] if not part.named]
    return view.laid_out(
        sorted((part for part in view.parts if part not in channels), key=lambda p: not p.named), channels
    )


def _same(one: Program, other: Program) -> bool:
    (text, arrays), (other_text, other_arrays) = (dump_program(each, {}) for each in (one, other))
    return text == other_text and all(x.tobytes() == other_arrays[name].tobytes() for name, x in arrays.items())


def _first_difference(one: Program, other: Program) -> Declined:
    pairs = zip(one.ops, other.ops, strict=False)
    place = next((a.place for a, b in pairs if not _same(Program(a), Program(b))), "")
    return Declined("a size that is used as a number, or a constant that changes from call to call", place)
