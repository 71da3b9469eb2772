"""ONNX Runtime's CUDA provider, and PyTorch's streams and graphs."""

import contextlib
import threading
import types
import weakref

import numpy as np
import onnxruntime
import torch
from cuda.bindings import driver as api

from stand_in.driver import Violation, checked

MODES = api.CUstreamCaptureMode


def compute(file, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if file not in compute.sessions:
        compute.sessions[file] = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return compute.sessions[file].run(None, feeds)[0]


compute.sessions = {}


def call(function, *arguments):
    """As CUDA's runtime does it, on the primary context."""
    checked(*api.cuCtxPushCurrent(checked(*api.cuDevicePrimaryCtxRetain(0))))
    try:
        return checked(*function(*arguments))
    finally:
        api.cuCtxPopCurrent()
        api.cuDevicePrimaryCtxRelease(0)


def at_death(owner, function, handle):
    """As a destructor does, it ignores a failure."""

    def free():
        with contextlib.suppress(Violation):
            call(function, handle)

    weakref.finalize(owner, free)


class Stream:
    """Each has some memory, which it frees as it dies."""

    def __init__(self):
        self.handle, memory = call(api.cuStreamCreate, 1), call(api.cuMemAlloc, 1)
        at_death(self, api.cuStreamDestroy, self.handle)
        at_death(self, api.cuMemFree, memory)

    def synchronize(self):
        call(api.cuStreamSynchronize, self.handle)

    def capture(self, mode):
        call(api.cuStreamBeginCapture, self.handle, mode)

    def captured(self):
        """What launches it."""
        graph = call(api.cuStreamEndCapture, self.handle)
        executable, handle = call(api.cuGraphInstantiate, graph, 0), self.handle
        call(api.cuGraphDestroy, graph)
        at_death(launch := lambda: call(api.cuGraphLaunch, executable, handle), api.cuGraphExecDestroy, executable)
        return launch


class OrtValue:
    @classmethod
    def ortvalue_from_numpy(cls, array, device, index):
        assert (device, index) == ("cuda", 0)
        value = cls()
        value.array = array.copy()
        return value

    def update_inplace(self, array):
        assert (array.shape, array.dtype) == (self.array.shape, self.array.dtype)
        assert array.flags.c_contiguous
        np.copyto(self.array, array)

    def numpy(self):
        return self.array.copy()


class IOBinding:
    def __init__(self):
        self.inputs, self.outputs = {}, {}

    def bind_ortvalue_input(self, name, value):
        self.inputs[name] = value

    def bind_ortvalue_output(self, name, value):
        self.outputs[name] = value

    def synchronize_inputs(self):
        raise Violation("it waits for the whole device, which breaks a capture in another thread")


class InferenceSession:
    def __init__(self, file, options, providers, enable_fallback):
        [(self.provider, settings)] = providers
        assert (settings["use_tf32"], settings["enable_cuda_graph"], enable_fallback) == (
            "0",
            "01"[isinstance(file, str)],
            0,
        )
        assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
        self.file, self.captured, self.stream = file, None, Stream()

    def get_providers(self):
        return [self.provider, "CPUExecutionProvider"]

    def run(self, names, feeds):
        return [compute(self.file, feeds)]

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, binding):
        now = threading.get_ident(), dict(binding.inputs), dict(binding.outputs)
        if not self.captured:
            self.stream.capture(MODES.CU_STREAM_CAPTURE_MODE_GLOBAL)
            self._while_capturing()
            self.stream.captured()
            self.captured = now
        self.stream.synchronize()
        if now != self.captured:
            raise Violation("a buffer moved, or the thread changed, after the capture")
        feeds = {name: value.array for name, value in binding.inputs.items()}
        binding.outputs["output"].array[...] = compute(self.file, feeds)

    def _while_capturing(self):
        pass


def make_onnxruntime():
    return types.SimpleNamespace(
        __version__=onnxruntime.__version__,
        SessionOptions=onnxruntime.SessionOptions,
        InferenceSession=InferenceSession,
        OrtValue=OrtValue,
        preload_dlls=lambda: None,
        get_available_providers=lambda: ["CUDAExecutionProvider"],
    )


def install_torch_cuda(driver, monkeypatch):
    """Returns what makes a package's stand-in from its ONNX files. Work must go to a stream of its own."""
    current, copy, cleared = threading.local(), torch.Tensor.copy_, []

    @contextlib.contextmanager
    def on(stream):
        current.stream = stream
        yield
        del current.stream

    def submit(work):
        call(lambda: (0, driver.submit(current.stream.handle, work)))

    def whole_device(*arguments, **keywords):
        raise Violation("it waits for the whole device, which breaks a capture in another thread")

    class CUDAGraph:
        def capture_begin(self, pool, capture_error_mode):
            if not cleared:
                raise Violation("the graph would hold a cuBLAS workspace that torch.compile frees")
            current.stream.capture(getattr(MODES, f"CU_STREAM_CAPTURE_MODE_{capture_error_mode.upper()}"))

        def capture_end(self):
            self.replay = current.stream.captured()

    def queued_copy(target, source, non_blocking=False):
        return submit(lambda: copy(target, source)) if non_blocking else copy(target, source)

    def package(bundle, form):
        layout = bundle.codec.forms[form]

        def run(inputs):
            [bucket] = [
                bucket
                for bucket in bundle.manifest.buckets
                if bucket.form == form
                and [x.shape for x in inputs] == [(bucket.batch, *s.shape(bucket.dims)) for s in layout.values()]
            ]
            output = torch.full((bucket.batch, *bundle.codec.output.shape(bucket.dims)), torch.nan)
            feeds = {name: x.numpy() for name, x in zip(layout, inputs, strict=True)}
            file = str(bundle.onnx_file(bucket, "fp32"))
            if not call(api.cuStreamIsCapturing, current.stream.handle):
                cleared.clear()  # A plain run allocates the workspace outside any graph's pool.
            submit(lambda: np.copyto(output.numpy(), compute(file, feeds)))
            return [output]

        return types.SimpleNamespace(loader=types.SimpleNamespace(run=run))

    for name, value in {"Stream": Stream, "stream": on, "graph": whole_device, "CUDAGraph": CUDAGraph}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "synchronize", whole_device)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: cleared.append(True), raising=False)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "copy_", queued_copy)
    return package
