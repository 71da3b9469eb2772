"""ONNX Runtime on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.runtime.backends.cpu import cpu_name, usable_cores
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.backends.static import Runner, StaticBackend
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import OUTPUT, TAPS, Bucket
from graphkiln.runtime.tasks.tensors import Tensors, pad

# Below this cost a run's operators take microseconds each, and handing them to other threads loses time.
_WORTH_SHARING = 1e8
_SLOWER_WHEN_FUSED = ["SkipLayerNormFusion"]


class OnnxRuntimeCpu(StaticBackend):
    name = "onnxruntime-cpu"

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return ort.__version__, cpu_name()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        if precision == "bf16":
            raise BackendUnavailable(
                "it has no CPU kernels for bf16; run `graphkiln build` with --backend inductor-cpu"
            )
        if precision == "fp16":
            return "onnxruntime-cpu only emulates fp16: it is slower than fp32, and rounds less often than a GPU"
        return None

    def open(self, bucket: Bucket) -> Runner:
        session = self._session(bucket)
        return lambda feeds: session.run([OUTPUT], feeds)[0]

    def probe(self, bucket: Bucket) -> Callable[[Sequence[Tensors]], Tensors]:
        if not self.bundle.manifest.blocks:
            return super().probe(bucket)
        # Joining two protobuf messages merges them, so the taps add the blocks to the file's outputs.
        session = self._session(bucket, (self.bundle.path / TAPS).read_bytes())
        blocks, layout = list(self.bundle.manifest.blocks), self.codec.forms[bucket.form]

        def run(items: Sequence[Tensors]) -> Tensors:
            return dict(zip(blocks, session.run(blocks, pad(layout, items, bucket.dims, bucket.batch)), strict=True))

        return run

    def model_bytes(self, bucket: Bucket) -> bytes:
        return self.bundle.onnx_file(bucket, self.precision).read_bytes()

    def _session(self, bucket: Bucket, patch: bytes = b"") -> Any:
        file = self.bundle.onnx_file(bucket, self.precision)
        options = ort.SessionOptions()
        options.log_severity_level = 3
        small = bucket.batch * bucket.cost < _WORTH_SHARING
        options.intra_op_num_threads = 1 if small else self.threads or usable_cores()
        # Each session has its own thread pool, which by default spins on after a run and starves the next
        # bucket's. Spinning within a run is still wanted: it saves a wake-up for every operator.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(file.parent.resolve())
        )
        return ort.InferenceSession(
            self.model_bytes(bucket) + patch,
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=_SLOWER_WHEN_FUSED,
        )
