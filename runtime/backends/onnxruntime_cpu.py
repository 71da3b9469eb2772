"""ONNX Runtime on the CPU."""

import os
from typing import Any

from graphkiln.runtime.backends.base import Backend, Runner
from graphkiln.runtime.bundle import OUTPUT, TAPS, Bucket
from graphkiln.runtime.tensors import Tensors

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, at import.

import onnxruntime as ort

# Below this cost a run's operators take microseconds each, and handing them to other threads loses time.
_WORTH_SHARING = 1e8
_SLOWER_WHEN_FUSED = ["SkipLayerNormFusion"]


class OnnxRuntimeCpu(Backend):
    name = "onnxruntime-cpu"

    def open(self, bucket: Bucket) -> Runner:
        session = self._session(bucket)
        return lambda feeds: session.run([OUTPUT], feeds)[0]

    def probe(self, bucket: Bucket, feeds: Tensors) -> Tensors:
        # Joining two protobuf messages merges them, so the taps add the blocks to the file's outputs.
        session = self._session(bucket, (self.bundle.path / TAPS).read_bytes())
        blocks = list(self.bundle.manifest.blocks)
        return dict(zip(blocks, session.run(blocks, feeds), strict=True))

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
            file.read_bytes() + patch,
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=_SLOWER_WHEN_FUSED,
        )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
