"""The original network's answers: the reference for parity, and the source of a checkpoint's scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.tensors import dims_of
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
    def __call__(self, item: Any) -> np.ndarray:
        codec = self.task.codec
        item = codec.accept(item)
        tensors = codec.encode(item)
        inputs = self.task.with_structure(self.task.unpadded(to_torch(self.layout, [tensors], self.real)))
        output = self.network(inputs)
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
