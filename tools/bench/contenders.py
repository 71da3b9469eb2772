"""What the benchmark times. Each contender goes from raw items to their outputs, and clocks its own network."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends import BACKENDS
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.static import StaticBackend
from graphkiln.runtime.model import Model, stream
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Tensors, cover, dims_of, pad

EAGER, COMPILED, PLAIN_ONNX, OPENVINO = "eager PyTorch", "torch.compile", "plain ONNX", "OpenVINO"
PEERS = {"eager": EAGER, "compile": COMPILED, "onnx": PLAIN_ONNX, "openvino": OPENVINO}
_ANY_BATCH = 256  # Reported for a backend that takes any number of items.


class Contender(ABC):
    name: str
    precision = "fp32"
    device = "cpu"
    batches: tuple[int, ...] = (1, 4, 16, 64, 256)  # The batch sizes that are tried for throughput.
    _seconds = 0.0

    @abstractmethod
    def answer(self, items: Sequence[Any], batch: int = 1) -> Sequence[np.ndarray]: ...

    def spent(self) -> float:
        """In the network, over all its calls: from host arrays to host arrays."""
        return self._seconds

    def clocked(self, network: Callable[..., np.ndarray], *inputs: Any) -> np.ndarray:
        started = time.perf_counter()
        output = network(*inputs)
        self._seconds += time.perf_counter() - started
        return output


class Ours(Contender):
    """`Model.predict`, as a user calls it. It makes its own batches."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.precision, self.backend = backend.name, backend.precision, backend
        self.device = "cuda" if BACKENDS[backend.name].gpu else "cpu"
        self.batches = (max(b.batch for b in backend.buckets) if isinstance(backend, StaticBackend) else _ANY_BATCH,)
        self.model = Model(backend)

    def answer(self, items: Sequence[Any], batch: int = 1) -> Sequence[np.ndarray]:
        if type(self.backend.codec).results is not Codec.results:  # Parity needs the outputs behind them.
            return [outputs for _, outputs in stream(self.model, map(Record, items))]
        outputs: Sequence[np.ndarray] = self.model.predict(list(items))
        return outputs

    def spent(self) -> float:
        return self.backend.network_seconds


class Peer(Contender):
    """Runs the network on the codec's first input layout. One item needs no padding; batches are sorted by size."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self.layout = codec, next(iter(codec.forms.values()))

    @abstractmethod
    def run(self, feeds: Tensors, padded: bool) -> np.ndarray: ...

    def answer(self, items: Sequence[Any], batch: int = 1) -> Sequence[np.ndarray]:
        tensors = [self.codec.encode(self.codec.accept(item)) for item in items]
        dims = [dims_of(self.layout, each) for each in tensors]
        order, outputs = [0], {}
        if len(items) > 1:
            order = sorted(range(len(items)), key=lambda k: sum(x.size for x in tensors[k].values()))
        for start in range(0, len(items), batch):
            mates = order[start : start + batch]
            feeds = pad(self.layout, [tensors[k] for k in mates], cover([dims[k] for k in mates]), len(mates))
            for k, row in zip(mates, self.clocked(self.run, feeds, batch > 1), strict=True):
                outputs[k] = self.codec.finish(items[k], dims[k], row, tensors[k])
        return [outputs[k] for k in range(len(items))]


class PlainOnnx(Peer):
    """What torch.onnx.export makes with dynamic shapes, in ONNX Runtime with its default settings."""

    name = PLAIN_ONNX

    def __init__(self, codec: Codec, folder: Path, threads: int) -> None:
        super().__init__(codec)
        self.folder, self.threads = folder, threads
        self.sessions: dict[bool, tuple[Any, list[str]]] = {}

    @staticmethod
    def file(folder: Path, padded: bool) -> Path:
        return folder / ("padded.onnx" if padded else "unpadded.onnx")

    def run(self, feeds: Tensors, padded: bool) -> np.ndarray:
        if padded not in self.sessions:
            self.sessions[padded] = self.open(self.file(self.folder, padded))
        run, names = self.sessions[padded]
        output: np.ndarray = run({name: feeds[name] for name in names})[0]
        return output

    def open(self, file: Path) -> tuple[Callable[[Tensors], Any], list[str]]:
        """What runs the file, and the names of its inputs."""
        from graphkiln.runtime.backends.onnxruntime.library import ort

        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        session = ort.InferenceSession(file, options, ["CPUExecutionProvider"])
        return partial(session.run, None), [each.name for each in session.get_inputs()]


class OpenVino(PlainOnnx):
    """The same files in OpenVINO. It is held to fp32, since it takes bf16 where the CPU has that."""

    name = OPENVINO

    def open(self, file: Path) -> tuple[Callable[[Tensors], Any], list[str]]:
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Turns its telemetry off.
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        model = openvino.Core().compile_model(file, "CPU", settings | {"INFERENCE_NUM_THREADS": self.threads})
        return model.create_infer_request().infer, [each.any_name for each in model.inputs]


ON_PLAIN_ONNX = {PLAIN_ONNX: PlainOnnx, OPENVINO: OpenVino}
