"""TensorRT 10 and 11 and TensorRT-RTX: one CUDA graph a bucket, which copies in, computes and copies out."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends.cuda.captures import between_captures
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.cuda.lane import LaneWorker
from graphkiln.runtime.backends.pool import Pool
from graphkiln.runtime.backends.staging import Staging
from graphkiln.runtime.backends.static import BucketWorker, GpuBackend, Runner, StaticBackend
from graphkiln.runtime.backends.tensorrt.library import import_tensorrt, shared_logger, start
from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.bundle import OUTPUT, Bucket, Bundle, explain_bucket
from graphkiln.runtime.tasks.tensors import Dims, Tensors

_RTX_TARGETS = {(8, 0), (8, 6), (8, 9), (12, 0), (12, 1)}  # The GPUs that TensorRT-RTX supports with default engines.


class TensorRt(GpuBackend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        cache = self.engines / ".runtime-cache" if self.name == "tensorrt-rtx" else None
        self._device = _Device(import_tensorrt(self.name), self.workers, self.stagings, cache)
        self._free = weakref.finalize(self, self._device.close)  # Also if the model is dropped unclosed.
        try:
            self._device.load(self.engines)
        except BaseException:
            self._free()
            raise

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return import_tensorrt(cls.name).__version__, Driver().describe()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        if precision == "bf16" and Driver().capability() < (8, 0):
            raise BackendUnavailable("this GPU has no bf16, which came with Ampere; export with --precision fp16")
        return None

    def open(self, bucket: Bucket) -> Runner:
        return partial(self._device.run, bucket)

    def new_worker(self) -> BucketWorker:
        return _Worker(self._device)

    def warmup(self) -> None:
        super().warmup()
        self._device.save_cache()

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
        if (driver := Driver()).capability() not in _RTX_TARGETS:
            raise BackendUnavailable(
                f"NVIDIA does not support it on {driver.describe()}; use --backend native-cuda or tensorrt"
            )


class _Device:
    """The loaded engines. TensorRT-RTX compiles their kernels as they load, and caches them for the next time."""

    def __init__(self, trt: Any, workers: Pool[Any], stagings: dict[Bucket, Staging], cache_file: Path | None) -> None:
        self.trt, self.logger, self.driver = trt, shared_logger(trt), Driver()
        self.workers, self.stagings, self._cache_file = workers, stagings, cache_file
        self.engines: dict[Bucket, Any] = {}
        self._configs: dict[Bucket, Any] = {}
        self._runtime: Any = None
        self._cache: Any = None
        self._saved = b""
        self.driver.retain()

    def load(self, folder: Path) -> None:
        with self.driver.current():
            self._runtime = start(self.trt, self.trt.Runtime)
            for bucket in self.stagings:
                file = folder / f"{bucket.name}.engine"
                engine = self._runtime.deserialize_cuda_engine(file.read_bytes())
                self.engines[bucket] = self.checked(engine, f"load {file}, which may not support this GPU")
                if self._cache_file:
                    self._configs[bucket] = self._rtx_config(engine, self._cache_file)

    def _rtx_config(self, engine: Any, file: Path) -> Any:
        rtx_config = self.checked(engine.create_runtime_config(), "create a runtime configuration")
        rtx_config.set_execution_context_allocation_strategy(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._cache is None:
            self._cache = self.checked(rtx_config.create_runtime_cache(), "create a runtime cache")
            if file.exists():  # A cache from another GPU or version is refused, and this one starts empty.
                self._saved = file.read_bytes()
                self._cache.deserialize(self._saved)
        self.checked(rtx_config.set_runtime_cache(self._cache), "attach the runtime cache")
        return rtx_config

    def save_cache(self) -> None:
        if self._cache is not None and self._cache_file:
            with self.driver.current(), suppress(OSError, InputError):  # The engines may be read-only.
                if (data := bytes(self._cache.serialize())) != self._saved:
                    with publish(self._cache_file, force=True, folder=False) as draft:
                        draft.write_bytes(data)
                    self._saved = data

    def new_context(self, bucket: Bucket) -> Any:
        engine, strategy = self.engines[bucket], self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return self.checked(engine.create_execution_context(self._configs.get(bucket, strategy)), "create a context")

    def checked(self, result: Any, what: str) -> Any:
        """TensorRT reports a failure as None or False, and its cause to the logger."""
        if result is None or result is False:
            raise BackendUnavailable(f"TensorRT failed to {what} ({self.logger.cause()})")
        return result

    def run(self, bucket: Bucket, feeds: Tensors) -> np.ndarray:
        worker = self.workers.take(partial(_Worker, self))
        try:
            views = self.stagings[bucket].views(worker.host)
            for name, array in feeds.items():
                views[name][...] = array
            worker.start(None, bucket, ())
            return np.array(worker.wait())
        finally:
            self.workers.give_back(worker)

    def close(self) -> None:
        between_captures(partial(self._free, self.workers.close()))

    def _free(self, workers: Sequence["_Worker"]) -> None:
        for worker in workers:  # Contexts go before their engines, and engines before their runtime.
            worker.close()
        self.save_cache()
        with self.driver.current():
            self._configs.clear()
            self._cache = None
            self.engines.clear()
            self._runtime = None
        self.driver.release()


class _Worker(LaneWorker, BucketWorker):
    """Runs one bucket at a time, so all buckets share its buffers. Each has an execution context and a CUDA graph."""

    def __init__(self, device: _Device) -> None:
        self.device, size = device, max(staging.size for staging in device.stagings.values())
        self._activation_size = max(engine.device_memory_size_v2 for engine in device.engines.values())
        self._outputs: dict[Bucket, np.ndarray] = {}
        self._contexts: list[Any] = []
        with self.opening(device.driver) as lane:
            self.host, self._buffer = lane.pin(size), lane.allocate(size)
            self._activations = lane.allocate(self._activation_size)

    def start(self, backend: StaticBackend | None, bucket: Bucket, used: Sequence[Dims]) -> None:
        self.launch(bucket)
        self._output = self._outputs[bucket]

    def wait(self) -> np.ndarray:
        self.settle()
        return self._output

    def prepare(self, bucket: Bucket) -> Callable[[], None]:
        engine, staging = self.device.engines[bucket], self.device.stagings[bucket]
        lane, checked = self.lane, self.device.checked
        self._contexts.append(context := self.device.new_context(bucket))
        context.set_device_memory(self._activations, self._activation_size)
        # An input that the network never reads may be missing from the engine, so the engine says which.
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            checked(context.set_tensor_address(name, self._buffer + staging.slots[name].offset), f"bind {name}")
        output = self._outputs[bucket] = staging.views(self.host)[OUTPUT]

        def work() -> None:
            lane.upload(self._buffer, self.host[: staging.input_size])
            checked(context.execute_async_v3(int(lane.stream)), f"run {explain_bucket(bucket.name)}")
            lane.download(output, self._buffer + staging.output.offset)

        work()  # TensorRT finishes its set-up in the first enqueue, which therefore cannot be the captured one.
        lane.synchronise()
        capturable = getattr(context, "is_stream_capturable", None)  # Only TensorRT-RTX may say no.
        return partial(lane.launch, lane.capture(work)) if capturable is None or capturable(int(lane.stream)) else work

    def close(self) -> None:
        super().close()
        with self.driver.current():
            self._contexts.clear()
