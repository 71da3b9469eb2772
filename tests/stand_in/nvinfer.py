"""TensorRT. An engine is the ONNX model that was parsed, and computes from the bytes at its bound addresses."""

import enum
import threading
import types
from pathlib import Path

import numpy as np
import onnx

from stand_in.driver import Violation
from stand_in.frameworks import compute

ACTIVATIONS = 4096


def make_tensorrt(driver, version="11.0.0"):
    trt = types.ModuleType("tensorrt")
    trt.__version__, trt.caches_read, trt.flags = version, [], set()
    trt.ProfilingVerbosity = enum.Enum("ProfilingVerbosity", "DETAILED")
    trt.BuilderFlag = enum.Enum("BuilderFlag", "TF32 REQUIRE_USER_ALLOCATION")
    trt.NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
    trt.ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")

    class ILogger:
        Severity = enum.IntEnum("Severity", "ERROR")

    class Config:
        tf32, cache = True, None

        def clear_flag(self, flag):
            self.tf32 = False

        def set_flag(self, flag):
            trt.flags.add(flag.name)

        def create_timing_cache(self, saved):
            trt.caches_read.append(saved)
            return types.SimpleNamespace(serialize=lambda: b"timings")

        def set_timing_cache(self, cache, ignore_mismatch):
            self.cache = cache
            return True

        def get_timing_cache(self):
            return self.cache

    class Builder:
        def __init__(self, logger):
            pass

        def create_builder_config(self):
            return Config()

        def create_network(self, flags):
            assert flags == 1 << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
            return types.SimpleNamespace(model=None)

        def build_serialized_network(self, network, config):
            assert not config.tf32
            return network.model.SerializeToString()

    class OnnxParser:
        def __init__(self, network, logger):
            self.network = network

        def parse(self, model, path):
            self.network.model = onnx.load_from_string(model)
            onnx.load_external_data_for_model(self.network.model, str(Path(path).parent))
            return True

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, data):
            driver.require_context()
            return Engine(driver, bytes(data), trt.caches_read)

    trt.ILogger, trt.Builder, trt.OnnxParser, trt.Runtime = ILogger, Builder, OnnxParser, Runtime
    return trt


class Engine:
    device_memory_size_v2 = ACTIVATIONS

    def __init__(self, driver, model, caches_read):
        self.caches_read = caches_read
        graph = onnx.load_from_string(model).graph
        self.driver, self.model = driver, model
        self.tensors = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def create_runtime_config(self):
        cache = types.SimpleNamespace(serialize=lambda: b"kernels", deserialize=self.caches_read.append)
        return types.SimpleNamespace(
            set_execution_context_allocation_strategy=lambda strategy: None,
            create_runtime_cache=lambda: cache,
            set_runtime_cache=lambda cache: True,
        )

    def create_execution_context(self, strategy):
        self.driver.require_context()
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.driver = engine, engine.driver
        self.addresses, self.memory, self.enqueued, self.captured = {}, None, False, False
        self.in_use = threading.Lock()

    def set_device_memory(self, address, size):
        assert size >= ACTIVATIONS
        self.memory = address, size

    def set_tensor_address(self, name, address):
        if self.captured and self.addresses[name] != address:
            raise Violation(f"{name} moved after the capture")
        self.addresses[name] = address
        return name in self.engine.tensors

    def execute_async_v3(self, handle):
        self.driver.require_context()
        capturing = self.driver.is_capturing(handle)
        if capturing and not self.enqueued:
            raise Violation("captured before a first enqueue")
        if self.memory is None or set(self.addresses) != set(self.engine.tensors):
            return False
        self.enqueued, self.captured = True, capturing
        self.driver.submit(handle, self._run)
        return True

    def _run(self):
        if not self.in_use.acquire(blocking=False):
            raise Violation("two threads are in one execution context")
        try:
            self.driver.memory(*self.memory)[:] = 0xFF
            arrays = {name: self._array(name) for name in self.addresses}
            output = arrays.pop("output")
            output[...] = compute(self.engine.model, arrays)
        finally:
            self.in_use.release()

    def _array(self, name):
        tensor = self.engine.tensors[name]
        shape = [dim.dim_value for dim in tensor.shape.dim]
        block = self.driver.memory(self.addresses[name], 4 * int(np.prod(shape)))
        return block.view(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)).reshape(shape)
