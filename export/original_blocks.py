"""Finds the first block in which an ONNX file differs from the original, on items that the bundle does not store."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch

from graphkiln.export.capture.blocks import with_blocks
from graphkiln.export.capture.raising import raise_program
from graphkiln.export.onnx.lean import has_channels_first
from graphkiln.export.trials import program_inputs
from graphkiln.runtime.parity.fingerprints import Fingerprints, tolerance
from graphkiln.runtime.program.interpreter import interpret
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Declined, lengths
from graphkiln.runtime.store.bundle import Bucket, Bundle
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.tensors import Tensors, corner, pad
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint
from graphkiln.train.networks.base import Network


class OriginalBlocks(Fingerprints):
    def __init__(self, bundle: Bundle, cases: Sequence[Case], original: Checkpoint | None) -> None:
        super().__init__(bundle.path)
        self.bundle, self.cases, self.original = bundle, cases, original

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.original or read_checkpoint(self.bundle.path)

    @cached_property
    def network(self) -> Network:
        return self.checkpoint.network.frozen(torch.float64)

    @torch.inference_mode()
    def first_to_diverge(self, precision: str, bucket: Bucket, cases: Sequence[int], blocks: Tensors) -> str | None:
        if not blocks:
            return None
        if self.bundle.checkpoint_manifest().module:
            return self._first_submodule(precision, bucket, cases, blocks)
        task, codec = self.checkpoint.task, self.checkpoint.task.codec
        items = [codec.convert(codec.encode(codec.accept(self.cases[k].item)), bucket.form) for k in cases]
        inputs = pad(codec.forms[bucket.form], items, bucket.dims, bucket.batch, "float64")
        _, theirs = self.network.trace(task.with_structure({name: torch.from_numpy(x) for name, x in inputs.items()}))
        for k, ((name, found), block) in enumerate(zip(blocks.items(), theirs, strict=False)):
            wanted = block.numpy()
            if bucket.form in ("dense", "colour") and found.ndim == 4:  # Lean: channels first, and other padding.
                real = _real_entries(inputs, k)
                found, wanted = found.reshape(*found.shape[:2], -1).swapaxes(1, 2)[real], wanted[real]
            limit = tolerance(precision) * np.linalg.norm(wanted)
            if found.shape == wanted.shape and not np.linalg.norm(found - wanted) <= limit:
                return name
        return None

    @cached_property
    def program(self) -> Program | None:
        """The program of the user's module, captured afresh."""
        with suppress(Declined):
            if self.original:
                network = self.original.network
                program, names = with_blocks(raise_program(self.original.task, network), network.own)
                return program if names == self.bundle.manifest.submodules else None
        return None

    def _first_submodule(self, precision: str, bucket: Bucket, cases: Sequence[int], blocks: Tensors) -> str | None:
        """On the first of the cases."""
        if not self.program:
            return None
        codec, ops = self.bundle.codec, self.program.blocks
        values = interpret(self.program, *program_inputs(codec, self.cases[cases[0]].item))
        first = has_channels_first(self.program, codec.forms[bucket.form])
        for (name, padded), op in zip(blocks.items(), ops, strict=True):
            wanted, rows = np.nan_to_num(values[op], posinf=0, neginf=0), lengths(op.axes, bucket.dims)
            if padded[0].size == math.prod(rows) * op.width:
                found = (padded[0].reshape(op.width, -1).T if first else padded[0]).reshape(*rows, op.width)
                if np.linalg.norm(found[corner(wanted.shape)] - wanted) > tolerance(precision) * np.linalg.norm(wanted):
                    return name
        return None


def _real_entries(inputs: Tensors, block: int) -> np.ndarray:
    """(batch, entries): the pairs, or the colours, that are no padding in this block's output."""
    if (size := inputs.get(f"size{block + 1}")) is not None:
        return np.asarray(size.any(axis=2))
    mask = inputs["node_mask"] > 0
    return (mask[:, :, None] & mask[:, None]).reshape(len(mask), -1)
