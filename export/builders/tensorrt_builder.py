"""Engines for TensorRT 10 and 11 and for TensorRT-RTX, from the bundle's ONNX files."""

from pathlib import Path
from typing import Any

from graphkiln.export.builders.base import Builder
from graphkiln.runtime.bundle import Bucket, Bundle
from graphkiln.runtime.cuda.tensorrt_library import engine_device, import_tensorrt, shared_logger
from graphkiln.runtime.engines import EngineKey
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.progress import Report


class TensorRtBuilder(Builder):
    def __init__(self, backend: str, bundle: Bundle, precision: str) -> None:
        super().__init__(backend, bundle, precision)
        self.trt = import_tensorrt(backend)
        self.key = EngineKey(backend, self.trt.__version__, engine_device(backend), precision, bundle.digest)
        self.logger = shared_logger(self.trt)

    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        builder = self.trt.Builder(self.logger)
        config = builder.create_builder_config()
        config.clear_flag(self.trt.BuilderFlag.TF32)  # On by default, and too coarse for fp32 parity.
        buckets, layers = self.bundle.manifest.buckets, {}
        for k, bucket in enumerate(buckets):
            report(f"building {self.backend} engines", k, len(buckets))
            transcript: list[str] = []
            self.logger.transcript = transcript
            try:
                (folder / f"{bucket.name}.engine").write_bytes(self._engine(builder, config, bucket))
            finally:
                self.logger.transcript = None
            layers[bucket.name] = sum(line.startswith("Layer(") for text in transcript for line in text.splitlines())
        return layers

    def _engine(self, builder: Any, config: Any, bucket: Bucket) -> bytes:
        # Strong typing takes each tensor's precision from the ONNX file. TensorRT 10 has to be told.
        network = builder.create_network(1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = self.trt.OnnxParser(network, self.logger)
        file = self.bundle.onnx_file(bucket, self.precision)
        if not parser.parse_from_file(str(file)):
            causes = "; ".join(str(parser.get_error(k)) for k in range(parser.num_errors))
            raise CheckFailed(f"{self.backend} cannot parse {file}: {causes}")
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise CheckFailed(f"{self.backend} cannot build {file}: {self.logger.cause()}")
        return bytes(engine)
