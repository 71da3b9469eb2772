"""graphkiln's own kernels on the CPU. They run the bundle's checkpoint at each item's own size, with no build."""

import dataclasses
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from graphkiln.runtime.backends.base import Backend, Runner
from graphkiln.runtime.bundle import CHECKPOINT, Bucket, Bundle
from graphkiln.runtime.cpu import cpu_name, usable_cores
from graphkiln.runtime.errors import BackendUnavailable, InputError, located
from graphkiln.runtime.manifest import NAME, WEIGHTS, CheckpointManifest, read_manifest
from graphkiln.runtime.native.library import best_library, best_variant
from graphkiln.runtime.native.program import Program
from graphkiln.runtime.tensors import Tensors

_NETWORKS = {"graph-classification": "ppgn", "graph-regression": "ppgn", "ldpc": "decoder"}
_HAS_INSTRUCTIONS = {"bf16": ("avx512bf16",), "int8": ("avx512bf16", "avx512", "avx2")}
_ITEMS_A_THREAD = 32  # In one call. More would save nothing, and delay an interrupt.


class NativeCpu(Backend):
    name = "native-cpu"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self._network, self._model = self._describe(bundle)
        self._library = best_library()
        # Nothing is padded, so a bucket only bounds the size, and a batch costs nothing extra.
        form = next(iter(bundle.codec.forms))
        largest = max((b for b in self.buckets if b.form == form and b.batch == 1), key=lambda bucket: bucket.cost)
        batches = 1, _ITEMS_A_THREAD * (threads or usable_cores())
        self.buckets = tuple(dataclasses.replace(largest, batch=batch, cost=0.0) for batch in batches)

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return f"{best_variant()} kernels", cpu_name()

    @classmethod
    def caveat(cls, precision: str) -> str | None:
        if precision == "fp16":
            raise BackendUnavailable("it has no kernels for fp16; on a CPU, use bf16 or int8")
        if precision != "fp32" and best_variant() not in _HAS_INSTRUCTIONS[precision]:
            return f"native-cpu only emulates {precision} on this CPU, which is slower than fp32"
        return None

    def feeds(self, bucket: Bucket, items: Sequence[Tensors]) -> Any:
        return items

    def open(self, bucket: Bucket) -> Runner:
        """Both buckets share one runner, and so one copy of the packed weights and one set of threads."""
        for runner in self._runners.values():
            return runner
        folder = self.bundle.path / CHECKPOINT
        with located(folder / NAME):
            try:
                program = Program(self._library, load_file(folder / WEIGHTS), self.precision)
                return self._network.network(program, self._model, self.bundle.codec, self.threads or usable_cores())
            except (SafetensorError, KeyError, TypeError) as error:
                raise InputError(f"it does not describe {WEIGHTS} ({error}); export the bundle again") from None

    @staticmethod
    def _describe(bundle: Bundle) -> tuple[Any, dict[str, Any]]:
        if bundle.codec.name in _NETWORKS:
            # The bundle's own manifest has hashed these files.
            model = read_manifest(bundle.path / CHECKPOINT, "checkpoint", CheckpointManifest, check=False)[0].task
            network = import_module(f"graphkiln.runtime.native.{_NETWORKS[bundle.codec.name]}")
            if network.covers(model["model"]):
                return network, model["model"]
        raise BackendUnavailable("it has kernels only for the paper's PPGN and the FGNN decoder; use onnxruntime-cpu")
