"""Where a bucket's tensors lie in one buffer, so that all inputs cross to the GPU in a single copy."""

import math
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.store.bundle import OUTPUT, Bucket
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Tensors

ALIGNMENT = 256  # TensorRT requires this of every tensor.


@dataclass(frozen=True)
class Slot:
    offset: int
    size: int  # In bytes.
    shape: tuple[int, ...]
    dtype: str


class Staging:
    """The inputs in the layout's order, then the output."""

    def __init__(self, codec: Codec, bucket: Bucket) -> None:
        self.slots: dict[str, Slot] = {}
        self.size = 0
        for name, spec in (codec.forms[bucket.form] | {OUTPUT: codec.output}).items():
            shape = (bucket.batch, *spec.shape(bucket.dims))
            self.slots[name] = Slot(self.size, math.prod(shape) * np.dtype(spec.dtype).itemsize, shape, spec.dtype)
            self.size += -(-self.slots[name].size // ALIGNMENT) * ALIGNMENT
        self.output = self.slots[OUTPUT]
        self.input_size = self.output.offset

    def views(self, buffer: np.ndarray) -> Tensors:
        """Each tensor as an array over the bytes of `buffer`."""
        return {
            name: buffer[slot.offset : slot.offset + slot.size].view(slot.dtype).reshape(slot.shape)
            for name, slot in self.slots.items()
        }
