"""Engines for TensorRT 10 and 11 and for TensorRT-RTX, from the bundle's ONNX files."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from graphkiln.export.engines.base import Builder
from graphkiln.runtime.backends.tensorrt.library import import_tensorrt, shared_logger, start
from graphkiln.runtime.backends.tensorrt.runner import TensorRtRtx
from graphkiln.runtime.errors import WorkFailed
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.store.engines import CannotBuild

_FUSED_LAYER = re.compile(r"^(?:Name: .*?, LayerType: |Layer\()", re.MULTILINE)


class TensorRtBuilder(Builder):
    @classmethod
    def identify_elsewhere(cls, backend: str, arch: str | None) -> tuple[str, str] | None:
        super().identify_elsewhere(backend, arch)
        return TensorRtRtx.identify() if backend == "tensorrt-rtx" else None

    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        trt = import_tensorrt(self.key.backend)
        logger = shared_logger(trt)
        builder = start(trt, trt.Builder)
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # On by default, and too coarse for fp32 parity.
        config.max_aux_streams = 0  # The network is a chain, so other streams would add only signals and waits.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Or the log shows one opaque layer.
        if self.key.backend == "tensorrt-rtx":  # Or an engine may allocate as it runs, which a capture forbids.
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        # TensorRT-RTX times nothing ahead of time, so only TensorRT has use for a cache.
        cache_file = dataclasses.replace(self.key, precision="timing", bundle="cache").folder(root)
        cache = _attach_timing_cache(config, cache_file) if self.key.backend == "tensorrt" else None

        buckets, layers = TensorRtRtx.served(self.bundle), {}
        for k, bucket in enumerate(buckets):
            report(f"building {self.key.backend} engines", k, len(buckets))
            with logger.listen() as messages:
                (folder / f"{bucket.name}.engine").write_bytes(self._engine(trt, builder, config, bucket))
            layers[bucket.name] = len(_FUSED_LAYER.findall("\n".join(messages)))
        if cache is not None:
            with publish(cache_file, force=True, folder=False) as draft:
                draft.write_bytes(bytes(config.get_timing_cache().serialize()))
        return layers

    def _engine(self, trt: Any, builder: Any, config: Any, bucket: Bucket) -> bytes:
        network, parser = _new_network(trt, builder)
        file = self.bundle.onnx_file(bucket, self.key.precision)
        if not parser.parse(self._rewritten(file), str(file)):
            causes = "; ".join(str(parser.get_error(k)) for k in range(parser.num_errors))
            raise WorkFailed(f"{self.key.backend} cannot parse {file}: {causes}")
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise WorkFailed(f"{self.key.backend} cannot build {file}: {shared_logger(trt).cause()}")
        return bytes(engine)

    def _rewritten(self, file: Path) -> bytes:
        try:
            from graphkiln.export.engines.fusion import fusible
        except ImportError as error:
            raise CannotBuild(f"{error}; in the checkout, run pip install '.[{self.key.backend}]'") from None
        return fusible(file)


def _new_network(trt: Any, builder: Any) -> tuple[Any, Any]:
    # Strong typing takes each tensor's precision from the ONNX file. TensorRT 10 has to be told.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    return network, trt.OnnxParser(network, shared_logger(trt))


def parser_errors(backend: str, file: Path) -> list[tuple[str, str, str]]:
    """The operator, the node's name and the cause, for each node that TensorRT cannot take."""
    trt = import_tensorrt(backend)
    builder = start(trt, trt.Builder)
    _network, parser = _new_network(trt, builder)
    errors = [] if parser.parse_from_file(str(file)) else map(parser.get_error, range(parser.num_errors))
    return [(error.node_operator(), error.node_name(), error.desc()) for error in errors]


def _attach_timing_cache(config: Any, file: Path) -> Any:
    """The saved cache, or a new one if that is missing or refused. It must outlive the builds."""
    for saved in (file.read_bytes() if file.exists() else b"", b""):
        cache = config.create_timing_cache(saved)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
    raise WorkFailed("TensorRT refuses even an empty timing cache")
