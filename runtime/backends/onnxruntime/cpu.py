"""ONNX Runtime on the CPU.

Each bucket has its own session, which opens on first use. All sessions read one copy of the weights (see memory.py).
ONNX Runtime still repacks a product's right operand in each session, so PPGN's files put the weights on the left.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphkiln.runtime import limits
from graphkiln.runtime.backends.cpu import cpu_name, usable_cores
from graphkiln.runtime.backends.onnxruntime import memory
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.backends.static import Runner, StaticBackend
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import OUTPUT, SHARED_WEIGHTS, TAPS, Bucket
from graphkiln.runtime.tasks.tensors import Tensors, pad

# Below this cost a run's operators take microseconds each, and handing them to other threads loses time.
_WORTH_SHARING = 1e7
# Optimisers to turn off. The first two make runs slower, and the last copies the weights into each session.
_UNWANTED = ["SkipLayerNormFusion", "MatMulAddFusion", "NchwcTransformer"]


class OnnxRuntimeCpu(StaticBackend):
    name = "onnxruntime-cpu"

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return ort.__version__, cpu_name()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        if precision == "bf16":
            raise BackendUnavailable(
                "it has no CPU kernels for bf16; use --backend native-cpu, or build for inductor-cpu"
            )
        if precision == "fp16":
            return "onnxruntime-cpu only emulates fp16: it is slower than fp32, and rounds less often than a GPU"
        return None

    def open(self, bucket: Bucket) -> Runner:
        session = self._session(bucket)
        return lambda feeds: session.run([OUTPUT], feeds)[0]

    def probe(self, bucket: Bucket) -> Callable[[Sequence[Tensors]], Tensors]:
        session, layout = self._session(bucket), self.codec.forms[bucket.form]
        names = [OUTPUT, *self.bundle.manifest.blocks]

        def run(items: Sequence[Tensors]) -> Tensors:
            return dict(zip(names, session.run(names, pad(layout, items, bucket.dims, bucket.batch)), strict=True))

        return run

    def close(self) -> None:
        super().close()
        with self._opening:  # A fork waits for this lock.
            memory.shrink_arena()

    def model_bytes(self, bucket: Bucket) -> bytes:
        return self.bundle.onnx_file(bucket, self.precision).read_bytes()

    def _session(self, bucket: Bucket) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        small = bucket.batch * bucket.cost < _WORTH_SHARING
        options.intra_op_num_threads = 1 if small else min(self.threads or limits.THREADS, usable_cores())
        # Each session has its own thread pool, which by default spins on after a run and starves the next
        # bucket's. Spinning within a run is still wanted: it saves a wake-up for every operator.
        # But only briefly, since on busy cores the thread that it waits for may not be running.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        memory.share_arena(options)
        weights = self.opened(SHARED_WEIGHTS, partial(memory.read_aligned, self.bundle.path / SHARED_WEIGHTS))
        memory.read_in_place(options, self.bundle.path / SHARED_WEIGHTS, weights)
        # Joining two protobuf messages merges them, so the taps add the blocks to the file's outputs. Every session
        # has them, so that one run shows the parity check both the blocks and the very answer that is served.
        model = self.model_bytes(bucket) + (self.bundle.path / TAPS).read_bytes()
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=_UNWANTED)
        session.weights = weights  # A run may outlast `close`.
        return session
