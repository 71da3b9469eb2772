"""The original network's answers: the reference for parity, and the source of a checkpoint's scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graphkiln.runtime.tasks.tensors import dims_of
from graphkiln.runtime.text.records import Record
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.data.batches import Collator, to_torch

_WINDOW = 512


class Original:
    """The training module, unpadded, one item at a time."""

    def __init__(self, checkpoint: Checkpoint, real: str = "float64") -> None:
        self.task, self.real = checkpoint.task, real
        self.network = checkpoint.network.frozen(getattr(torch, real))
        self.layout = next(iter(self.task.codec.forms.values()))

    @torch.inference_mode()
    def __call__(self, item: Any, nudge: np.random.Generator | None = None) -> np.ndarray:
        """`nudge` raises some of the inputs by float32's last bit, so that all rounding falls out otherwise."""
        codec = self.task.codec
        item = codec.accept(item)
        tensors = codec.encode(item)
        if nudge:
            reals = (name for name, spec in self.layout.items() if spec.dtype == "float32" and "mask" not in name)
            tensors |= {
                name: tensors[name] * (1 + 2.0**-23 * nudge.integers(2, size=tensors[name].shape)) for name in reals
            }
        inputs = self.task.unpadded(to_torch(self.layout, [tensors], self.real))
        output = self.network(self.task.with_structure(inputs))
        return codec.finish(item, dims_of(self.layout, tensors), output[0].numpy())


@torch.inference_mode()
def predict_batched(checkpoint: Checkpoint, records: Sequence[Record]) -> list[np.ndarray]:
    """The network's outputs in float32, in padded batches."""
    task = checkpoint.task
    collator = Collator(task.codec, next(iter(task.codec.forms)), task.cost)
    outputs = []
    for start in range(0, len(records), _WINDOW):
        examples = [collator.encode(record) for record in records[start : start + _WINDOW]]
        found = {}
        for batch in collator.passes(examples):
            rows = checkpoint.network(task.with_structure(batch.inputs)).numpy()
            for example, row in zip(batch.examples, rows, strict=True):
                found[id(example)] = task.codec.finish(example.record.item, example.dims, row)
        outputs += [found[id(example)] for example in examples]
    return outputs
