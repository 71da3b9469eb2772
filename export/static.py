"""The network as a function of padded tensors alone, which is what PyTorch's exporters take."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count

import torch
from torch import Tensor, nn

from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import Dims, Layout, pad
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.base import Network

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16}


def in_precision(network: Network, precision: str, int8: Mapping[str, nn.Module]) -> Network:
    """A copy for inference. `int8` has the layers from `calibrate`."""
    network = network.lowered(_FLOATS[precision]) if precision in _FLOATS else network.frozen()
    for name, layer in int8.items() if precision == "int8" else ():
        network.set_submodule(name, layer)
    return network


class StaticNetwork(nn.Module):
    """One form's inputs, in its layout's order -> (output, *blocks). The task's structure is baked in."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        form: str,
        precision: str = "fp32",
        int8: Mapping[str, nn.Module] | None = None,
        *,
        blocks: bool = True,
    ) -> None:
        super().__init__()
        self.layout = checkpoint.task.codec.forms[form]
        self.network = in_precision(checkpoint.network, precision, int8 or {})
        self.blocks = blocks
        self.structure = nn.Module()
        for name, tensor in checkpoint.task.structure.items():
            self.structure.register_buffer(name, tensor)
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.layout, tensors, strict=True)) | dict(self.structure.named_buffers())
        output, blocks = self.network.trace(inputs)
        return (output, *blocks) if self.blocks else (output,)


def capture(
    module: nn.Module, layout: Layout, typical: Dims | None = None, device: str = "cpu"
) -> torch.export.ExportedProgram:
    """The module's graph, with the batch and every named dimension symbolic. One capture serves all buckets."""
    axes = dict.fromkeys(axis for spec in layout.values() for axis in spec.axes if isinstance(axis, str))
    # Distinct sizes above 1, so that the tracer takes none as a constant or as equal to another.
    dims: Dims = {}
    for axis in axes:
        dims[axis] = next(size for size in count(max(5, (typical or {}).get(axis, 0))) if size not in dims.values())
    example = tuple(torch.from_numpy(array).to(device) for array in pad(layout, [], dims, batch=2).values())
    free = torch.export.Dim.DYNAMIC
    dynamic = tuple(
        {k: free for k, axis in enumerate(("batch", *spec.axes)) if isinstance(axis, str)} for spec in layout.values()
    )
    with quiet():
        return torch.export.export(module, example, dynamic_shapes=(dynamic,))


def capture_at(module: nn.Module, layout: Layout, bucket: Bucket) -> torch.export.ExportedProgram:
    example = tuple(map(torch.from_numpy, pad(layout, [], bucket.dims, bucket.batch).values()))
    with quiet():
        return torch.export.export(module, example)


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back PyTorch's notes on its own internals, about which a user can do nothing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)
