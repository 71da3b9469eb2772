"""Chooses how a network becomes ONNX: from its program, or by PyTorch's exporter if there is no usable program."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir
from torch import nn

from graphkiln.export.onnx.decoder import BLOCKS, decoder_graph
from graphkiln.export.onnx.foreign import Converted, converted
from graphkiln.export.onnx.graph import TYPES
from graphkiln.export.onnx.int8 import Quantised
from graphkiln.export.onnx.lean import for_onnx, lean_graph
from graphkiln.export.onnx.submodules import explained
from graphkiln.export.onnx.traced import block_names, convert, specialise
from graphkiln.export.static import StaticNetwork
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.store.bundle import Bucket, Bundle, program_names
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.train.checkpoint import Checkpoint


@dataclass(frozen=True)
class Writer:
    """Writes the ONNX graphs of one form in one precision."""

    write: Callable[[Bucket], ir.Model]
    blocks: tuple[str, ...] = ()
    any_shape: ir.Model | None = None  # The graph with symbolic sizes, if the network was traced.
    program: Program | None = None  # The source of the graphs, unless the network was traced.


def lean_writer(program: Program, codec: Codec, sample: Bucket, precision: str) -> Writer | None:
    """A writer from the program, for the form of `sample`. None if the program cannot be written in that form."""
    if rounds := Rounds.of(program, codec):
        return Writer(partial(decoder_graph, rounds), BLOCKS, program=program)
    if precision not in TYPES:
        return None
    with suppress(Declined):
        return program_writer(program, codec, sample, precision, own=False)
    return None


def program_writer(program: Program, codec: Codec, sample: Bucket, precision: str, *, own: bool = True) -> Writer:
    """A writer from the program. It may raise Declined. For int8, the program must be quantised already."""
    layout, program = codec.forms[sample.form], converted(program)
    write = partial(
        lean_graph, for_onnx(program, layout, precision), layout, codec.output, precision=precision, own=own, met={}
    )
    write(sample)
    return Writer(write, tuple(f"block{k}" for k in range(len(program.blocks))), program=program)


def onnx_program(precision: str) -> str:
    """The name under which a module's program is stored for its ONNX files, if the kernels run a different one."""
    return f"onnx-{precision}"


def stored_writer(bundle: Bundle, sample: Bucket, precision: str) -> Writer | None:
    if (bundle.path / program_names(name := onnx_program(precision))[0]).exists():
        return program_writer(bundle.program(name, [Converted, Quantised]), bundle.codec, sample, precision)
    with suppress(BackendUnavailable):
        write = program_writer if bundle.checkpoint_manifest().module else lean_writer
        return write(bundle.program(), bundle.codec, sample, precision)
    return None


def traced_writer(checkpoint: Checkpoint, form: str, precision: str, int8: Mapping[str, nn.Module]) -> Writer:
    """Code that needs its sizes as numbers, such as a loop over the batch, is traced again for each bucket."""
    network = StaticNetwork(checkpoint, form, precision, int8)

    def traced(bucket: Bucket | None) -> ir.Model:
        with checkpoint.network.borrowed(), explained(network.network.own):
            model = convert(network, bucket)
            return specialise(model, network.layout, bucket) if bucket else model

    def write(bucket: Bucket) -> ir.Model:
        try:
            return specialise(symbolic, network.layout, bucket)
        except CheckFailed:
            return traced(bucket)

    try:
        symbolic = traced(None)
    except CheckFailed:
        return Writer(traced)
    return Writer(write, block_names(symbolic), symbolic)
