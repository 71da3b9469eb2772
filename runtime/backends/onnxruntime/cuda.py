"""ONNX Runtime's CUDA provider: IOBinding on fixed addresses, and one CUDA graph a bucket."""

import contextlib
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphkiln.runtime.backends.cuda.captures import capture_mode, capturing, hold_for
from graphkiln.runtime.backends.onnxruntime.library import TRIAL, installed_packages, ort
from graphkiln.runtime.backends.staging import Staging
from graphkiln.runtime.backends.static import GpuBackend, Runner
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import OUTPUT, Bucket, Bundle
from graphkiln.runtime.tasks.tensors import Tensors

T = TypeVar("T")

PROVIDER = "CUDAExecutionProvider"
_NEEDS = "it needs the CUDA and cuDNN libraries, which pip install 'onnxruntime-gpu[cuda,cudnn]' brings"
# With CUDA graphs a session may not be run from several threads. And ONNX Runtime captures in the global mode, in
# which any other session's call would break the capture. So one thread makes every call, for all models.
_THREAD = ThreadPoolExecutor(1, "onnxruntime-cuda")


class OnnxRuntimeCuda(GpuBackend):
    name = "onnxruntime-cuda"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self.run(self.buckets[0], [])  # ONNX Runtime loads a CUDA library only when an operator first needs it.

    @classmethod
    def identify(cls) -> tuple[str, str]:
        if problem := package_problem():
            raise BackendUnavailable(problem)
        return ort.__version__, "GPU 0"

    @classmethod
    def check(cls) -> None:
        super().check()
        with contextlib.redirect_stdout(io.StringIO()):  # It prints each library that it does not find.
            ort.preload_dlls()
        with _explained("the CUDA provider does not load", _NEEDS):
            # The provider loads cuDNN only when it first runs an operator such as this one.
            _in_the_thread(lambda: _session(TRIAL, cuda_graph=False).run(None, {"x": np.zeros(2, np.float32)}))

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        if precision in ("bf16", "int8"):
            raise BackendUnavailable(f"its CUDA provider lacks kernels for {precision}; use fp16, or TensorRT")
        return None

    def open(self, bucket: Bucket) -> Runner:
        bound = _in_the_thread(_Bound, self.bundle, bucket, self.precision)
        hold_for(bound, dict(vars(bound)))
        return partial(_in_the_thread, bound.run)


def _in_the_thread(work: Callable[..., T], *arguments: Any) -> T:
    return _THREAD.submit(capture_mode()(work), *arguments).result()


class _Bound:
    """A session and its buffers. A replayed graph reads the addresses that it was captured with."""

    def __init__(self, bundle: Bundle, bucket: Bucket, precision: str) -> None:
        file = bundle.onnx_file(bucket, precision)
        self._explained = partial(_explained, f"the CUDA provider cannot run all of {file}", "use another backend")
        with self._explained():
            self.session = _session(str(file), cuda_graph=True)
        self.binding = self.session.io_binding()
        self.values = {}
        for name, slot in Staging(bundle.codec, bucket).slots.items():
            self.values[name] = ort.OrtValue.ortvalue_from_numpy(np.zeros(slot.shape, slot.dtype), "cuda", 0)
            bind = self.binding.bind_ortvalue_output if name == OUTPUT else self.binding.bind_ortvalue_input
            bind(name, self.values[name])
        with capturing():
            for _ in range(3):  # ONNX Runtime captures after a plain run or two.
                self.run({})

    def run(self, feeds: Tensors) -> np.ndarray:
        with self._explained():
            for name, array in feeds.items():
                # The copy waits for its own stream. `synchronize_inputs` would wait for the whole device, which
                # breaks a capture in another thread.
                self.values[name].update_inplace(array)
            self.session.run_with_iobinding(self.binding)  # It returns when its stream has finished.
            output: np.ndarray = self.values[OUTPUT].numpy()
        return output


def package_problem() -> str | None:
    if PROVIDER in ort.get_available_providers():
        return None
    if len(installed_packages()) == 2:
        return (
            "onnxruntime was installed over onnxruntime-gpu, which removed its GPU providers; "
            "run pip uninstall -y onnxruntime onnxruntime-gpu, then pip install onnxruntime-gpu"
        )
    return "this onnxruntime has no CUDA provider; run pip uninstall -y onnxruntime, then pip install onnxruntime-gpu"


@contextlib.contextmanager
def _explained(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise BackendUnavailable(f"{failure} ({error}); {remedy}") from None


def _session(model: str | bytes, *, cuda_graph: bool) -> Any:
    """After a failure, ONNX Runtime would fall back to the CPU in any of three ways. This blocks all three."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = PROVIDER, {"device_id": "0", "use_tf32": "0", "enable_cuda_graph": str(int(cuda_graph))}
    with contextlib.redirect_stdout(io.StringIO()):
        session = ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)
    if session.get_providers()[0] != PROVIDER:
        raise BackendUnavailable("it fell back to the CPU")
    return session
