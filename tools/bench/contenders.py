"""What the benchmark times. Each contender goes from a raw item to its outputs, and clocks its own network."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.bundle import Bucket
from graphkiln.runtime.model import Model
from graphkiln.runtime.tensors import Tensors, dims_of, pad
from graphkiln.train.checkpoint import Checkpoint

EAGER = "eager PyTorch"


class Contender(ABC):
    name: str
    precision = "fp32"
    network_seconds = 0.0  # Summed over its calls: from host arrays to host arrays.

    @abstractmethod
    def answer(self, item: Any) -> np.ndarray: ...

    def clocked(self, network: Callable[..., np.ndarray], *inputs: Any) -> np.ndarray:
        started = time.perf_counter()
        output = network(*inputs)
        self.network_seconds += time.perf_counter() - started
        return output


class Ours(Contender):
    """`Model.predict`, as a user calls it."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.precision = backend.name, backend.precision
        timed = copy.copy(backend)

        def run(bucket: Bucket, feeds: Tensors) -> np.ndarray:
            return self.clocked(backend.run, bucket, feeds)

        timed.run = run  # type: ignore[method-assign]
        self.model = Model(timed)

    def answer(self, item: Any) -> np.ndarray:
        output: np.ndarray = self.model.predict([item])[0]
        return output


class PyTorch(Contender):
    """The training module in float32, unpadded and without masks: eager, or under torch.compile."""

    def __init__(self, checkpoint: Checkpoint, device: str, *, compiled: bool) -> None:
        self.task, self.device = checkpoint.task, device
        self.name = ("torch.compile" if compiled else EAGER) + (" on the GPU" if device == "cuda" else "")
        self.layout = next(iter(self.task.codec.forms.values()))
        self.structure = {name: tensor.to(device) for name, tensor in self.task.structure.items()}
        self.network: Any = copy.deepcopy(checkpoint.network).to(device).requires_grad_(False)
        if compiled:
            torch.compiler.reset()
            options: Any = {"triton.cudagraphs": True} if device == "cuda" else {"freezing": True, "cpp_wrapper": False}
            self.network = torch.compile(self.network, options=options)

    def answer(self, item: Any) -> np.ndarray:
        codec = self.task.codec
        tensors = codec.encode(codec.accept(item))
        dims = dims_of(self.layout, tensors)
        return codec.finish(item, dims, self.clocked(self._run, pad(self.layout, [tensors], dims, 1))[0])

    @torch.no_grad()
    def _run(self, feeds: Tensors) -> np.ndarray:
        needed = self.task.unpadded({name: torch.from_numpy(array) for name, array in feeds.items()})
        inputs = {name: tensor.to(self.device) for name, tensor in needed.items()}
        output: np.ndarray = self.network(inputs | self.structure).cpu().numpy()
        return output
