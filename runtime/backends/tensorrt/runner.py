"""TensorRT 10 and 11 and TensorRT-RTX: one CUDA graph a bucket, which copies in, computes and copies out."""

import threading
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends.base import GpuBackend, Runner
from graphkiln.runtime.bundle import OUTPUT, Bucket, Bundle
from graphkiln.runtime.cuda.driver import Driver
from graphkiln.runtime.cuda.lane import Lane
from graphkiln.runtime.cuda.staging import Staging
from graphkiln.runtime.cuda.tensorrt_library import import_tensorrt, shared_logger
from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.tensors import Tensors


class TensorRt(GpuBackend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self._device = _Device(import_tensorrt(self.name))
        self._free = weakref.finalize(self, self._device.close)  # Also if the model is dropped unclosed.
        try:
            self._device.load({b: (self.engines / f"{b.name}.engine", Staging(bundle.codec, b)) for b in self.buckets})
        except BaseException:
            self._free()
            raise

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return import_tensorrt(cls.name).__version__, Driver().describe()

    @classmethod
    def caveat(cls, precision: str) -> str | None:
        if precision == "bf16" and Driver().capability() < (8, 0):
            raise BackendUnavailable("this GPU has no bf16, which came with Ampere; export with --precision fp16")
        return None

    def open(self, bucket: Bucket) -> Runner:
        return partial(self._device.run, bucket)

    def after_fork(self) -> None:
        super().after_fork()
        self._free.detach()

    def close(self) -> None:
        super().close()
        self._free()


class TensorRtRtx(TensorRt):
    name = "tensorrt-rtx"

    @classmethod
    def identify(cls) -> tuple[str, str]:
        """Its engines are built without a GPU, and finish compiling on the one that loads them."""
        return import_tensorrt(cls.name).__version__, "portable"

    @classmethod
    def check(cls) -> None:
        super().check()
        if Driver().capability() < (8, 0):
            raise BackendUnavailable("its engines need an Ampere GPU or a later one; use --backend tensorrt")


class _Device:
    """The engines, and a pool of workers. A thread borrows a worker for one call, so none is ever shared."""

    def __init__(self, trt: Any) -> None:
        self.trt, self.logger, self.driver = trt, shared_logger(trt), Driver()
        self.engines: dict[Bucket, tuple[Any, Staging]] = {}
        self._runtime: Any = None
        self._idle: list[_Worker] = []
        self._busy, self._closed, self._changed = 0, False, threading.Condition()
        self.driver.retain()

    def load(self, files: dict[Bucket, tuple[Path, Staging]]) -> None:
        with self.driver:
            self._runtime = self.checked(self.trt.Runtime(self.logger), "start")
            for bucket, (file, staging) in files.items():
                engine = self._runtime.deserialize_cuda_engine(file.read_bytes())
                self.engines[bucket] = (
                    self.checked(engine, f"load {file}, perhaps since it does not support this GPU"),
                    staging,
                )

    def checked(self, result: Any, what: str) -> Any:
        """TensorRT reports a failure as None or False, and its cause to the logger."""
        if result is None or result is False:
            raise BackendUnavailable(f"TensorRT failed to {what} ({self.logger.cause()})")
        return result

    def run(self, bucket: Bucket, feeds: Tensors) -> np.ndarray:
        with self._changed:
            if self._closed:
                raise InputError("the model is closed; load it again")
            worker = self._idle.pop() if self._idle else None
            self._busy += 1
        try:
            with self.driver:
                worker = worker or _Worker(self)
                return worker.run(bucket, feeds)
        finally:
            with self._changed:
                self._idle += [worker] if worker else []
                self._busy -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._busy)
        with self.driver:  # Contexts go before their engines, and engines before their runtime.
            while self._idle:
                self._idle.pop().close()
            self.engines.clear()
            self._runtime = None
        self.driver.release()


class _Worker:
    """A lane, with an execution context and a CUDA graph for each bucket that it has run."""

    def __init__(self, device: _Device) -> None:
        self.device = device
        engines, stagings = zip(*device.engines.values(), strict=True)
        sizes = max(staging.size for staging in stagings), max(engine.device_memory_size_v2 for engine in engines)
        self.lane = Lane(device.driver, *sizes)
        self._prepared: dict[Bucket, tuple[Tensors, Any]] = {}
        self._contexts: list[Any] = []

    def run(self, bucket: Bucket, feeds: Tensors) -> np.ndarray:
        views, launch = self._prepared.get(bucket) or self._prepared.setdefault(bucket, self._prepare(bucket))
        for name, array in feeds.items():
            views[name][...] = array
        try:
            launch()
        finally:
            self.lane.synchronise()
        return views[OUTPUT].copy()

    def _prepare(self, bucket: Bucket) -> tuple[Tensors, Any]:
        (engine, staging), lane, checked = self.device.engines[bucket], self.lane, self.device.checked
        strategy = self.device.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = checked(engine.create_execution_context(strategy), "create an execution context")
        self._contexts.append(context)
        context.set_device_memory(lane.activations, lane.activation_size)
        # An input that the network never reads may be missing from the engine, so the engine says which.
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            checked(context.set_tensor_address(name, lane.buffer + staging.slots[name].offset), f"bind {name}")

        def work() -> None:
            lane.enqueue(staging, lambda: checked(context.execute_async_v3(int(lane.stream)), f"run {bucket.name}"))

        # TensorRT finishes its set-up in the first enqueue, which therefore cannot be the captured one.
        lane.host[: staging.size] = 0
        try:
            work()
        finally:
            lane.synchronise()
        capturable = getattr(context, "is_stream_capturable", None)  # Only TensorRT-RTX may say no.
        launch = lane.capture(work) if capturable is None or capturable(int(lane.stream)) else work
        return staging.views(lane.host), launch

    def close(self) -> None:
        self.lane.close()
        self._prepared.clear()
        self._contexts.clear()
