"""The CUDA driver. Queued work runs only at a synchronisation, and reads whatever memory holds by then."""

import ctypes
import dataclasses
import itertools
import pickle
import threading
import types

import numpy as np
import onnxruntime
from cuda.bindings import driver as real

OK = real.CUresult.CUDA_SUCCESS


class Violation(AssertionError):
    """On a real GPU this would be undefined behaviour."""


def compute(file, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if file not in compute.sessions:
        compute.sessions[file] = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return compute.sessions[file].run(None, feeds)[0]


compute.sessions = {}


class Stream:
    def __init__(self):
        self.queue, self.recording = [], None

    def submit(self, *work):
        (self.queue if self.recording is None else self.recording).extend(work)

    def synchronize(self):
        if self.recording is not None:
            raise Violation("synchronised during a capture")
        while self.queue:
            self.queue.pop(0)()


class Driver:
    """Stands in for the module cuda.bindings.driver."""

    CUresult, CUstream_flags = real.CUresult, real.CUstream_flags
    CUstreamCaptureMode, CUdevice_attribute = real.CUstreamCaptureMode, real.CUdevice_attribute
    CUfunction_attribute, CUlaunchAttributeID = real.CUfunction_attribute, real.CUlaunchAttributeID
    CUlaunchConfig, CUlaunchAttribute, CUDA_VERSION = real.CUlaunchConfig, real.CUlaunchAttribute, 13000

    def __init__(self):
        self.name, self.capability, self.fail_at = b"Stand-in", (8, 9), None
        self.version, self.uuid, self.modules = 13010, bytes(16), {}
        self.device, self.pinned, self.streams, self.graphs, self.executables = {}, {}, {}, {}, {}
        self.retained, self.calls = 0, []
        self._handles, self._thread = itertools.count(1), threading.local()

    def __getattribute__(self, name):
        found = object.__getattribute__(self, name)
        if not name.startswith("cu"):
            return found

        def call(*arguments):
            self.calls.append(name)
            if not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtxPush")):
                self.require_context()
            if self.fail_at == len(self.calls):
                if name == "cuStreamEndCapture":  # It ends the capture even when it fails.
                    self.stream(*arguments).recording = None
                return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            result = found(*arguments)
            return (OK,) if result is None else (OK, result)

        call.__name__ = name
        return call

    def require_context(self):
        if not self.retained or not getattr(self._thread, "depth", 0):
            raise Violation("no context is current in this thread")

    def leaks(self):
        kinds = ("device", "pinned", "streams", "graphs", "executables", "modules", "retained")
        return [kind for kind in kinds if getattr(self, kind)]

    def memory(self, pool, address, size):
        if address % 256:
            raise Violation(f"the address {address:#x} is misaligned")
        for start, block in list(pool.items()):
            if start <= address and address + size <= start + len(block):
                return block[address - start : address - start + size]
        raise Violation(f"{size} bytes at {address:#x} are freed, out of bounds or not pinned")

    def stream(self, handle):
        if handle not in self.streams:
            raise Violation("the default stream, or a destroyed one")
        return self.streams[handle]

    def _new(self, table, value):
        table[handle := next(self._handles)] = value
        return handle

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetUuid(self, device):
        return types.SimpleNamespace(bytes=self.uuid)

    def cuDeviceGet(self, ordinal):
        return 0

    def cuDeviceGetName(self, length, device):
        return self.name.ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return self.capability[attribute.name.endswith("MINOR")]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return "context"

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent(self):
        self._thread.depth -= 1
        return "context"

    def cuMemAlloc(self, size):
        assert size > 0
        self.device[address := next(self._handles) << 32] = np.full(size, 0xFF, np.uint8)  # NaN, or -1.
        return address

    def cuMemFree(self, address):
        del self.device[address]

    def cuMemHostAlloc(self, size, flags):
        block = np.full(size + 256, 0xFF, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self.pinned[block.ctypes.data] = block
        return block.ctypes.data

    def cuMemFreeHost(self, address):
        self.pinned.pop(address)[:] = 0xFF

    def cuStreamCreate(self, flags):
        return self._new(self.streams, Stream())

    def cuStreamDestroy(self, stream):
        del self.streams[stream]

    def cuStreamSynchronize(self, stream):
        self.stream(stream).synchronize()

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        pinned = any(start <= source < start + len(block) for start, block in list(self.pinned.items()))
        if pinned or self.stream(stream).recording is not None:
            read = lambda: self.memory(self.pinned, source, size)  # noqa: E731
        else:  # Pageable memory is staged at once.
            read = np.frombuffer(ctypes.string_at(source, size), np.uint8).copy
        self.stream(stream).submit(lambda: np.copyto(self.memory(self.device, target, size), read()))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.stream(stream).submit(
            lambda: np.copyto(self.memory(self.pinned, target, size), self.memory(self.device, source, size))
        )

    def cuStreamBeginCapture(self, stream, mode):
        self.stream(stream).recording = []

    def cuStreamEndCapture(self, stream):
        recorded, self.stream(stream).recording = self.stream(stream).recording, None
        return self._new(self.graphs, recorded)

    def cuGraphInstantiate(self, graph, flags):
        return self._new(self.executables, self.graphs[graph])

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    def cuGraphExecDestroy(self, executable):
        del self.executables[executable]

    def cuGraphLaunch(self, executable, stream):
        self.stream(stream).submit(*self.executables[executable])

    # native-cuda. A module is a pickled launch, and runs in the interpreter.

    def cuModuleLoadData(self, image):
        return self._new(self.modules, {"launch": pickle.loads(image), "shared": 48 * 1024})

    def cuModuleUnload(self, module):
        del self.modules[module]

    def cuModuleGetFunction(self, module, name):
        assert name.decode() == self.modules[module]["launch"].kernel
        return module

    def cuFuncSetAttribute(self, function, attribute, value):
        self.modules[function]["shared"] = value

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        from graphkiln.runtime.backends.native.cuda.interpreter import interpret

        (*addresses, first_spare, second_spare), _ = parameters
        launch = self.modules[function]["launch"]
        if config.sharedMemBytes > self.modules[function]["shared"]:
            raise Violation("more shared memory than the kernel was allowed")
        assert (first_spare, second_spare, config.blockDimX) == (0, 0, 32 * launch.warps)
        launch = dataclasses.replace(launch, grid=(config.gridDimX, config.gridDimY, config.gridDimZ))

        def run():
            blocks = self.device | self.pinned
            starts = [max(start for start in blocks if start <= address) for address in addresses]
            real = [blocks[start].ctypes.data + at - start for start, at in zip(starts, addresses, strict=True)]
            interpret(launch, real, list(blocks.values()))

        self.stream(int(config.hStream)).submit(run)


def compile_kernel(launch, arch):
    ptx = " ".join(f"{launch.kernel}_param_{k}" for k in range(len(launch.pointers) + 2))
    return types.SimpleNamespace(
        metadata=types.SimpleNamespace(shared=64 * 1024), asm={"cubin": pickle.dumps(launch), "ptx": ptx}
    )
