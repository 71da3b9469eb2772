"""Finds the first block at which an ONNX file departs from the original, on items of which the bundle has no record."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from graphkiln.runtime.parity.fingerprints import Fingerprints, tolerance
from graphkiln.runtime.store.bundle import Bucket, Bundle
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.tensors import Tensors, pad
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint
from graphkiln.train.networks.base import Network


class OriginalBlocks(Fingerprints):
    def __init__(self, bundle: Bundle, cases: Sequence[Case]) -> None:
        super().__init__(bundle.path)
        self.bundle, self.cases = bundle, cases

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return read_checkpoint(self.bundle.path)

    @cached_property
    def network(self) -> Network:
        return self.checkpoint.network.frozen(torch.float64)

    @torch.inference_mode()
    def first_to_diverge(self, precision: str, bucket: Bucket, cases: Sequence[int], blocks: Tensors) -> str | None:
        if not blocks or self.bundle.checkpoint_manifest().module:
            return None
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


def _real_entries(inputs: Tensors, block: int) -> np.ndarray:
    """(batch, entries): the pairs, or the colours, that are no padding in this block's output."""
    if (size := inputs.get(f"size{block + 1}")) is not None:
        return np.asarray(size.any(axis=2))
    mask = inputs["node_mask"] > 0
    return (mask[:, :, None] & mask[:, None]).reshape(len(mask), -1)
