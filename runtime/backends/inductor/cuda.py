"""PyTorch's Inductor on a GPU: one CUDA graph a bucket, which copies in, computes and copies out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from graphkiln.runtime.backends.cuda.captures import capture_mode, capturing, hold_for
from graphkiln.runtime.backends.inductor.cpu import Packages, refuse_int8
from graphkiln.runtime.backends.static import GpuBackend, Runner
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import OUTPUT, Bucket, Bundle
from graphkiln.runtime.tasks.tensors import Tensors


class InductorCuda(GpuBackend):
    name = "inductor-cuda"
    device = "cuda"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        # A package's own thread handling waits on CUDA events, which a capture forbids. Calls take turns
        # here instead, and so all buckets can share the buffers and the activation pool.
        self._packages = Packages(self.engines, single_threaded=True)
        self._turn = threading.Lock()
        size = max(staging.size for staging in self.stagings.values())
        with capture_mode(), torch.inference_mode(False):  # Whatever the caller's mode, these are written to later.
            self._host = torch.zeros(size, dtype=torch.uint8, device="cpu").pin_memory()
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # The pool lives only as long as one of them does.
        self._free = hold_for(self, self._graphs, self._packages, self._host, self._buffer)

    @classmethod
    def identify(cls) -> tuple[str, str]:
        if not torch.cuda.is_available():
            raise BackendUnavailable(f"PyTorch {torch.__version__} sees no GPU; install a CUDA build of it")
        return str(torch.__version__), "{} sm{}{}".format(
            torch.cuda.get_device_name(), *torch.cuda.get_device_capability()
        )

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        refuse_int8(precision)
        if precision == "bf16" and torch.cuda.get_device_capability() < (8, 0):
            raise BackendUnavailable("this GPU has no bf16, which came with Ampere; export with --precision fp16")
        return None

    def open(self, bucket: Bucket) -> Runner:
        staging, package = self.stagings[bucket], self._packages[bucket.form]
        views = staging.views(self._host.numpy())
        inputs = [
            self._buffer[slot.offset : slot.offset + slot.size].view(getattr(torch, slot.dtype)).view(slot.shape)
            for name, slot in staging.slots.items()
            if name != OUTPUT
        ]
        start, size = staging.output.offset, staging.output.size
        output = self._host[start : start + size].view(torch.float32).view(staging.output.shape)

        def work() -> None:
            self._buffer[: staging.input_size].copy_(self._host[: staging.input_size], non_blocking=True)
            output.copy_(package.loader.run(inputs)[0], non_blocking=True)

        graph = torch.cuda.CUDAGraph()
        with self._turn, capturing(), exact_fp32(), torch.cuda.stream(self._stream):
            self._host.zero_()
            work()  # Kernels load in the first run, which cannot be the captured one.
            self._stream.synchronize()
            # Not `torch.cuda.graph`, which waits for the whole device and so breaks a capture in another thread.
            with _own_cublas_workspace():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
            self._graphs.append(graph)

        def run(feeds: Tensors) -> np.ndarray:
            with self._turn, capture_mode(), torch.cuda.stream(self._stream):
                self.require_open()
                for name, array in feeds.items():
                    views[name][...] = array
                graph.replay()
                self._stream.synchronize()
                return views[OUTPUT].copy()

        return run

    def close(self) -> None:
        super().close()
        with self._turn:
            self._graphs, self._packages = [], Packages(self.engines, single_threaded=True)
            self._host = self._buffer = torch.empty(0)
        self._free()


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """`torch.compile` frees cuBLAS's workspace before each of its captures. So, as it does, have ours allocated anew
    inside the capture, from the graph's own pool, where nothing else can reuse it."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def exact_fp32() -> Iterator[None]:
    """TF32 is too coarse for fp32 parity. It is off by default, but the caller's program may have turned it on."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    # PyTorch has an old and a new switch, and raises where it finds them at odds. So both are turned.
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = True
