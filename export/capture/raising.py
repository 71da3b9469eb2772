"""Raises a network to its program, by recording it on small random items of different sizes.

Whatever does not depend on the item becomes a constant. So if the code uses a size or a value in a way that the
recorder cannot see, the recordings differ, and that shows it.
"""

import dis
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphkiln.export.capture.guard import Guard
from graphkiln.export.capture.ranges import guarded
from graphkiln.export.capture.recorder import ByValues, Recorder
from graphkiln.export.capture.rules.base import numbers
from graphkiln.export.capture.sizes import first_difference, with_sizes
from graphkiln.export.capture.views import Sizes, View, of_leaf, whole
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes import tidied
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined, IllTyped, rows_of
from graphkiln.runtime.tasks.factors.edges import edge_lists
from graphkiln.runtime.tasks.modules.leaves import Leaf
from graphkiln.runtime.tasks.tensors import Layout, TensorSpec
from graphkiln.train.data.batches import structure_inputs
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.checks import Checks, Site
from graphkiln.train.networks.operators import RECORDER
from graphkiln.train.networks.own_module import OwnModule, explained
from graphkiln.train.task import Task
from graphkiln.train.tasks.tensors.network import TensorModule

_RUNS = 5  # At most. Fitting a formula of sizes needs four, and one run may fail on an unlucky size.
_LARGEST_START = 128


@dataclass(frozen=True)
class Raised:
    program: Program
    outputs: tuple[Leaf, ...]  # The results of a module that has no encoding.
    recorded: Program  # The recording on the first item, unchanged.
    lines: dict[o.Op, str]  # The source line of each operator in `recorded`.

    def declined(self, what: str, op: o.Op, remedy: str) -> Declined:
        op = next((op for op in Program(op).ops[::-1] if op in self.lines), op)
        return Declined(what, op.place, self.lines.get(op, ""), remedy)


class _Raises(Declined):
    """The module has come to an `assert` or a `raise`."""


def raise_program(task: Task, network: Network) -> Program:
    """Return the network's program, or raise Declined, which names the operator and the submodule at fault."""
    if not network.iteration:
        return raise_network(task, network).program
    inputs = {name: o.Input(name, spec.type) for name, spec in task.codec.program_inputs.items()}
    weights = {name: numbers(value) for name, value in network.state_dict().items()}
    return Program(network.iteration.of(inputs, weights, network.rounds))  # type: ignore[arg-type]


def raise_network(task: Task, network: Network, least: int = 0) -> Raised:
    """Record on items no smaller than `least`. A user's module also keeps a note of how to pass its own checks."""
    structure, checks, known = _listed(task.structure), Checks(), Checks()
    recordings, tidy, sizes, failures = list[Raised](), list[Program](), list[Sizes](), list[Declined]()
    for run, own in enumerate(_sizes(task, network, structure, least)):
        try:
            found = _Trial(task, network, structure, own, run).settled(answers := dict(known), known, checks)
            known = answers
        except Declined as failure:
            failures.append(failure)
            if isinstance(failure, ByValues) or (len(failures) == 2 and not recordings):
                raise (failure if isinstance(failure, ByValues) else failures[0]) from None
            continue
        finally:
            if isinstance(network, OwnModule):
                network.checks = checks
        program = tidied(found.program)
        if any(not first_difference([program, other]) for other in tidy):
            return replace(found, program=program)
        recordings, tidy, sizes = [*recordings, found], [*tidy, program], [*sizes, own]
    if len(recordings) < _RUNS - 1:
        raise failures[0]
    fitted = with_sizes([each.program for each in recordings], sizes)
    if isinstance(fitted, Program):
        return replace(recordings[0], program=tidied(fitted))
    what = "a loop over a size, a size in an unusual formula, or a number that changes from call to call"
    remedy = (
        "use tensor operations in place of the loop, or take the size as a tensor, with (torch.arange(n) >= 0).sum()"
    )
    raise recordings[0].declined(what, fitted, remedy)


def _sizes(task: Task, network: Network, structure: dict[str, Tensor], least: int) -> Iterator[Sizes]:
    """For each run, a prime for each size. None divides a length that is known."""
    shapes: list[Any] = [x.shape for x in (*network.parameters(), *network.buffers(), *structure.values())]
    shapes += [leaf.axes for leaf in network.codec.inputs] if isinstance(network, TensorModule) else []
    lengths = {axis for shape in (*shapes, *(x.axes for x in task.codec.program_inputs.values())) for axis in shape}
    least = max(least, min(_LARGEST_START, network.smallest.get("nodes", 0)) if isinstance(network, OwnModule) else 0)
    odd = (n for n in count(max(5, least | 1), 2) if all(n % k for k in range(3, math.isqrt(n) + 1)))
    primes = (n for n in odd if all(length % n for length in lengths if isinstance(length, int) and length))
    names = sorted((axis for axis in lengths if isinstance(axis, str)), key=lambda name: (name != "nodes", name))
    first = {name: [next(primes) for _ in range(3)] for name in names}
    for run in range(_RUNS):
        yield {name: own[run] if run < 3 else next(primes) for name, own in first.items()}


def _listed(tables: dict[str, Tensor]) -> dict[str, Tensor]:
    """A fixed factor graph, with its edges in lists too."""
    if "members" not in tables:
        return tables
    members = tables["members"][0].numpy()
    mask = tables["member_mask"][0].numpy() if "member_mask" in tables else np.ones(members.shape)
    return tables | structure_inputs(edge_lists(members, mask, pairs=True))


@dataclass
class _Trial:
    task: Task
    network: Network
    structure: dict[str, Tensor]
    sizes: Sizes
    seed: int
    varied: bool = False  # Whether its whole numbers differ. All alike, they may add up to too large a degree.

    def settled(self, answers: Checks, given: Collection[Site], checks: Checks) -> Raised:
        """Try both outcomes of each branch on a value that is not `given`, and add the mere checks to `checks`.

        A branch is a mere check if the module raises an error on one outcome. Any other branch must give the same
        program both ways.
        """
        given = set(given)
        while True:
            try:
                found = self._recorded(answers)
                break
            except _Raises:
                if not self.guard.asked or (last := self.guard.asked[-1]) in given:
                    raise
                answers[last] = checks[last] = not answers[last]
                given.add(last)
        checks |= {site: None for site, answer in answers.items() if answer is None}
        for site, branch in self.guard.branches.items():
            if site in given:
                continue
            try:
                other = self.settled(answers | {site: not answers[site]}, answers, more := Checks())
            except _Raises:
                checks[site] = answers[site]
                continue
            except Declined:
                raise branch from None
            if first_difference([found.program, other.program]):
                raise branch
            checks |= more
        return found

    @torch.inference_mode(False)  # In that mode the recorder would see operations before they are decomposed.
    def _recorded(self, checks: Checks) -> Raised:
        network, rng = self.network, np.random.default_rng(self.seed)
        bulk: list[Any] = [network.own.get_submodule(name).weight for name in network.bulk_layers()]
        bulk += network.parameters() if isinstance(network, OwnModule) else ()
        recorder = Recorder(network.own, self.sizes, bulk)
        self.guard, token = Guard(recorder, checks), RECORDER.set(recorder)
        if isinstance(network, OwnModule):
            network = network.frozen()
            network.checks = {}
        inputs = (
            self._tensors(network, recorder, rng) if isinstance(network, TensorModule) else self._encoded(recorder, rng)
        )
        try:
            with (
                network.borrowed(),
                explained("code that"),
                sdpa_kernel(SDPBackend.MATH),
                torch.no_grad(),
                recorder,
                self.guard,
            ):
                ends = (
                    network.results(inputs, dict(self.sizes))
                    if isinstance(network, TensorModule)
                    else network.trace(inputs)
                )
        except InputError as error:
            if recorder.escaped and not self.guard.asked:
                raise recorder.escaped from None
            if isinstance(error.__cause__, IndexError) and not self.varied:
                self.varied = True
                return self._recorded(checks)
            remedy = "let it take any sizes, each apart from the others; or give examples of one shape"
            kind = _Raises if _is_deliberate(error.__cause__) else Declined
            raise kind(
                f"{error} (on a random item with the sizes {list(self.sizes.values())})", remedy=remedy
            ) from error
        finally:
            RECORDER.reset(token)
        if recorder.escaped:
            raise recorder.escaped
        view, leaves = recorder.call().view, tuple[Leaf, ...]()
        try:
            if isinstance(network, TensorModule):
                each = zip(ends, network.codec.outputs, strict=True)
                results, leaves = zip(*(view(x).as_leaf(leaf.name, leaf.dtype) for x, leaf in each), strict=True)
                program = Program(o.Outputs(results))
            else:
                program = Program(
                    _output(view(ends[0]), self.task.codec.output), tuple(_block(view(x)) for x in ends[1])
                )
        except IllTyped as error:
            raise Declined(f"the layout of its output ({error})") from None
        checked = network.whole if isinstance(network, TensorModule) else ()
        safe = guarded(program, checked, recorder.products) if isinstance(network, OwnModule) else program
        return Raised(safe, leaves, program, recorder.lines)

    def _tensors(self, network: TensorModule, recorder: Recorder, rng: np.random.Generator) -> Any:
        """Where the examples hold whole numbers, the smallest of them is likeliest to be a valid index."""
        tensors = []
        for name, leaf in zip(network.codec.program_inputs, network.codec.inputs, strict=True):
            values = rng.uniform(0.5, 1.5, leaf.shape(dict(self.sizes)))
            if name in network.whole:
                least, most = network.whole[name]
                most = max(least, min([most, *(size - 1 for size in self.sizes.values())])) if self.varied else least
                values = np.asarray(rng.integers(least, most + 1, values.shape))
            tensors.append(torch.tensor(values.astype(leaf.dtype)))
            recorder.bind(tensors[-1], of_leaf(o.Input(name, leaf.spec.type), leaf, self.sizes))
        return tensors

    def _encoded(self, recorder: Recorder, rng: np.random.Generator) -> Any:
        codec, sizes, inputs = self.task.codec, self.sizes, {}
        layout: Layout = next(iter(codec.forms.values())) | codec.program_inputs
        for name, spec in layout.items():
            if name in codec.program_inputs:
                inputs[name], source = torch.from_numpy(_random(spec, sizes, rng))[None], o.Input(name, spec.type)
                recorder.bind(inputs[name], whole(source, spec.axes, sizes))
            elif spec.dtype == "float32":
                inputs[name], ones = torch.ones(1, *spec.shape(sizes)), o.constant(np.ones(spec.type.width))
                recorder.bind(inputs[name], whole(o.Spread(ones, spec.type.axes), spec.axes, sizes))
            else:
                inputs[name] = torch.zeros(1, *spec.shape(sizes), dtype=torch.int32)
                recorder.bind(inputs[name], Declined(f"a lookup in the padded table {name}"))
        return inputs | self.structure


def _is_deliberate(error: BaseException | None) -> bool:
    last = error.__traceback__ if error else None
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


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
