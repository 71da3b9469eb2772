"""Checks the operators by exporting the network again, with random weights under which every unit fires.

A trained network has units that hardly ever fire, so its answers would not show a wrong operator there. The copy is
checked in fp32, on one bucket of each kind, with eight invented items and the edge cases.
"""

import copy
import dataclasses
import math
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphkiln.export.capture.raising import raise_program
from graphkiln.export.cases.choice import make_cases, records_for
from graphkiln.export.cases.steadiness import OF_A_DRAWN_CASE, own_errors
from graphkiln.export.checking import new_backends
from graphkiln.export.trials import answering_alike
from graphkiln.export.writing import write_network
from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.errors import CheckFailed, GraphkilnWarning, InputError
from graphkiln.runtime.parity.check import check_parity
from graphkiln.runtime.parity.comparison import measure_spread
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.progress import silent
from graphkiln.runtime.store.bundle import GOLDEN, Bucket, BundleManifest, open_bundle
from graphkiln.runtime.store.golden import Case, write_cases
from graphkiln.runtime.store.manifest import write_manifest
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.own_module import OwnModule, explained
from graphkiln.train.original import Original

_ITEMS = 8  # Invented items, in addition to the edge cases.
# How much of each unit's mean is taken away. That wakes the units, but in a deep network it makes rounding grow too.
_CENTRINGS = 1.0, 0.5, 0.0


def check_structure(
    checkpoint: Checkpoint, has_program: bool, manifest: BundleManifest, sizes: dict[str, list[Dims]]
) -> str:
    """Raise CheckFailed if the copy fails. Return "" if it passes, or the reason why it could not be checked."""
    task, buckets, reason = checkpoint.task, _one_of_each_kind(checkpoint, manifest.buckets, sizes), ""
    typical, edges = records_for(task, sizes, buckets, _ITEMS)
    for seed, centring in enumerate(_CENTRINGS):
        with warnings.catch_warnings(action="ignore", category=GraphkilnWarning):
            try:
                twin = redrawn(checkpoint, typical[0].item, centring, seed)
                cases = make_cases(twin, typical, edges, silent, spare_all=True)
                if sum(not case.edge for case in cases) < min(len(typical), _ITEMS // 2):
                    raise InputError("it has no finite answers")
                program = raise_program(task, twin.network) if has_program else Declined("")
                _require_parity(twin, program, dataclasses.replace(manifest, buckets=buckets), cases)
                return ""
            except (Declined, InputError) as error:
                reason = f"with other weights, {getattr(error, 'cause', error)}"
    return reason


def _one_of_each_kind(
    checkpoint: Checkpoint, buckets: Sequence[Bucket], sizes: dict[str, list[Dims]]
) -> tuple[Bucket, ...]:
    """In each form, for one item and for a batch: the cheapest that holds an item of the median size."""
    chosen: dict[tuple[str, bool], Bucket] = {}
    for bucket in buckets:
        own = sorted(sizes[bucket.form], key=lambda dims: checkpoint.task.cost(bucket.form, dims))
        kind, median = (bucket.form, bucket.batch > 1), own[len(own) // 2]
        chosen[kind] = min(chosen.get(kind, bucket), bucket, key=lambda b: (not b.holds(median), b.cost))
    return tuple(chosen.values())


def _require_parity(twin: Checkpoint, program: Program | Declined, manifest: BundleManifest, cases: list[Case]) -> None:
    """Check the copy. After a failure, check again without the cases on which PyTorch's float32 is itself wrong."""
    spread = measure_spread(twin.task.codec, cases)
    if not (complaint := _complaint(twin, program, manifest, cases, spread)):
        return
    steady = [
        case for case, error in zip(cases, own_errors(twin, cases, spread), strict=True) if error <= OF_A_DRAWN_CASE
    ]
    if 2 * len(steady) < len(cases) or all(case.edge for case in steady):
        raise InputError("PyTorch's own answers differ between float32 and float64")
    if len(steady) == len(cases) or (complaint := _complaint(twin, program, manifest, steady, spread)):
        raise CheckFailed(f"with weights that wake every unit, {complaint}")


def _complaint(
    twin: Checkpoint, program: Program | Declined, manifest: BundleManifest, cases: list[Case], spread: np.ndarray
) -> str:
    codec = twin.task.codec
    items = [Forms(codec, codec.encode(codec.accept(case.item))) for case in cases]
    buckets = tuple(bucket for bucket in manifest.buckets if any(item.fits(bucket) for item in items))
    if isinstance(twin.network, OwnModule) and isinstance(program, Program):
        try:
            program = answering_alike(program, twin, cases, spread)
        except Declined as declined:
            return f"the program is not the module, because of {declined.cause}, so no bundle was written"
    with tempfile.TemporaryDirectory() as name:
        written = write_network(folder := Path(name), twin, program, buckets, ["fp32"], cases, silent)
        write_cases(folder / GOLDEN, codec, [])
        own = BundleManifest(manifest.codec, ("fp32",), buckets, written.blocks, manifest.budget, (*spread.tolist(),))
        write_manifest(
            folder, "bundle", dataclasses.replace(own, declined=written.declined, smallest=manifest.smallest)
        )
        for backend in new_backends(open_bundle(folder), "fp32"):
            with closing(backend):
                if not (found := check_parity(backend, cases)).passed:
                    return found.complaint("so no bundle was written")
    return ""


def redrawn(checkpoint: Checkpoint, item: Any, centring: float, seed: int) -> Checkpoint:
    """A copy with random weights, scaled and centred so that its units fire on `item`."""
    held = (x for each in checkpoint.network.modules() for x in vars(each).values() if isinstance(x, Tensor))
    with explained("a copy of the module"):  # PyTorch copies no tensor that has been computed with gradients.
        network = copy.deepcopy(checkpoint.network, {id(x): x.detach().clone() for x in held if not x.is_leaf})
    original = Original(dataclasses.replace(checkpoint, network=network), "float32")
    network, generator = original.network, torch.Generator().manual_seed(seed)
    named: list[tuple[str, Tensor]] = list(network.named_parameters())
    named += [(name, x) for name, x in network.named_buffers() if name.endswith(("running_mean", "running_var"))]
    for name, x in named:
        if x.is_floating_point() and not x.is_sparse:
            x.data = _drawn(name, x, generator).to(x.dtype)
    with network.borrowed(), _Waking({id(x) for _, x in named}, centring):
        original(item)
    return dataclasses.replace(checkpoint, network=network)


def _drawn(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    if "bias" in name.rpartition(".")[2] or name.endswith("running_mean"):
        return 0.2 * torch.randn(like.shape, generator=generator)
    if like.ndim > 1:
        return torch.randn(like.shape, generator=generator) / math.sqrt(max(1, *like.shape[1:]))
    return torch.where(like < 0, -1, 1) * (0.5 + torch.rand(like.shape, generator=generator))  # A gain, or a variance.


class _Waking(TorchFunctionMode):
    """When a layer first runs, its results are brought to a size of 1, and each unit's mean to about 0."""

    def __init__(self, waiting: set[int], centring: float) -> None:
        super().__init__()
        self.waiting, self.centring = waiting, centring

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = function in (functional.linear, functional.conv1d, functional.conv2d)
        if layer and len(args) > 2 and id(weight := args[1]) in self.waiting and args[0].numel():
            self.waiting.remove(id(weight))
            y = function(args[0], weight, None, *args[3:], **kwargs or {})
            y = y.movedim(-1 if function is functional.linear else 1 - weight.ndim, -1).reshape(-1, len(weight))
            if 0 < (size := y.square().mean().sqrt()) < math.inf:
                weight.data /= size
                if id(bias := args[2]) in self.waiting:
                    bias.data *= (y.std(0, correction=0).mean() / size).clamp(min=0.1)
                    bias.data -= self.centring * y.mean(0) / size
        return function(*args, **kwargs or {})
