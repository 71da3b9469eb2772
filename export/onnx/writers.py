"""Chooses how a network becomes ONNX: from its list of steps, by a trace, or as a user's module."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir
from torch import nn

from graphkiln.export.onnx.decoder import BLOCKS, decoder_graph
from graphkiln.export.onnx.graph import TYPES
from graphkiln.export.onnx.lean import lean_graph
from graphkiln.export.onnx.submodules import explained
from graphkiln.export.onnx.traced import block_names, convert, specialise
from graphkiln.export.static import StaticNetwork
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.decoding.rounds import Decode
from graphkiln.runtime.tasks.steps import Network
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.live import Live, borrowed


@dataclass(frozen=True)
class Writer:
    """Of one form in one precision."""

    write: Callable[[Bucket], ir.Model]
    blocks: tuple[str, ...] = ()
    any_shape: ir.Model | None = None  # With symbolic sizes, where the checkpoint could not give the graph again.


def writer(checkpoint: Checkpoint, form: str, precision: str, int8: Mapping[str, nn.Module]) -> Writer:
    layout = checkpoint.task.codec.forms[form]
    if isinstance(checkpoint.network, Live):
        return _of_a_module(StaticNetwork(checkpoint, form, precision, int8), checkpoint.network)
    steps = _steps(checkpoint)
    if steps and isinstance(steps.steps[0], Decode):
        return Writer(partial(decoder_graph, steps.steps[0]), BLOCKS)
    if steps and precision in TYPES:
        blocks = tuple(f"block{t}" for t in range(len(steps.blocks)))
        return Writer(partial(lean_graph, steps, layout, precision=precision), blocks)
    symbolic = convert(StaticNetwork(checkpoint, form, precision, int8))
    return Writer(
        partial(specialise, symbolic, layout), block_names(symbolic), symbolic if precision == "int8" else None
    )


def _of_a_module(network: StaticNetwork, live: Live) -> Writer:
    """Code that needs its sizes as numbers, such as a loop over the batch, is traced again for each bucket."""

    def at_its_size(bucket: Bucket) -> ir.Model:
        with borrowed(live.module), explained(live.module):
            return specialise(convert(network, bucket), network.layout, bucket)

    def write(bucket: Bucket) -> ir.Model:
        try:
            return specialise(symbolic, network.layout, bucket)
        except CheckFailed:
            return at_its_size(bucket)

    try:
        with borrowed(live.module), explained(live.module):
            symbolic = convert(network)
    except CheckFailed:
        return Writer(at_its_size)
    return Writer(write, any_shape=symbolic)


def _steps(checkpoint: Checkpoint) -> Network | None:
    """A PPGN that has a list of steps is written from that, as is the step Decode. Any other network is traced."""
    weights = {name: value.numpy() for name, value in checkpoint.network.state_dict().items()}
    try:
        network = checkpoint.task.codec.network(
            json.loads(json.dumps(dataclasses.asdict(checkpoint.task).get("model", {}))), weights
        )
    except BackendUnavailable:
        return None
    return network if network.pools_a_graph or isinstance(network.steps[0], Decode) else None
