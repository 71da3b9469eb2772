"""PyTorch's Inductor on the CPU, compiled ahead of time. One package serves all buckets of a form, such as dense."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.runtime.backends.cpu import has_bf16, instruction_set, is_forked, usable_cores
from graphkiln.runtime.backends.static import Runner, StaticBackend
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import Bucket, Bundle
from graphkiln.runtime.tasks.tensors import Dims, Tensors, corner, cover


class Packages(dict[str, Any]):
    """Each form's package, loaded when it is first needed."""

    def __init__(self, folder: Path, *, single_threaded: bool) -> None:
        self.folder, self.single_threaded = folder, single_threaded

    def __missing__(self, form: str) -> Any:
        # Some versions' loader uses codecache without importing it.
        from torch._inductor import aoti_load_package, codecache  # noqa: F401

        file = str(self.folder / f"{form}.pt2")
        return self.setdefault(form, aoti_load_package(file, run_single_threaded=self.single_threaded))


def refuse_int8(precision: str) -> None:
    if precision == "int8":
        raise BackendUnavailable("Inductor cannot run int8 models; use onnxruntime-cpu or TensorRT")


class InductorCpu(StaticBackend):
    name = "inductor-cpu"
    device = "cpu"
    survives_fork = False

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self._packages = Packages(self.engines, single_threaded=False)

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return str(torch.__version__), instruction_set()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        refuse_int8(precision)
        if precision == "fp16" or (precision == "bf16" and not has_bf16()):
            return f"this CPU may only emulate {precision}, which can be a hundred times slower than fp32"
        return None

    def crop(self, bucket: Bucket, inputs: Tensors, used: Sequence[Dims]) -> Tensors:
        """The package takes any size, so items are padded only to the largest in their batch."""
        dims, batch = cover(used or [bucket.dims]), len(used) or bucket.batch
        return {
            name: np.ascontiguousarray(inputs[name][corner((batch, *spec.shape(dims)))])
            for name, spec in self.codec.forms[bucket.form].items()
        }

    def open(self, bucket: Bucket) -> Runner:
        package, names = self._packages[bucket.form], list(self.bundle.codec.forms[bucket.form])
        # OpenMP hangs in a forked child that asks for the threads that its parent had.
        threads = 1 if is_forked() else self.threads or usable_cores()

        def run(feeds: dict[str, Any]) -> Any:
            before = torch.get_num_threads()  # The setting is shared with the caller, so it is restored.
            torch.set_num_threads(threads)
            try:
                return package.loader.run([torch.from_numpy(feeds[name]) for name in names])[0].numpy()
            finally:
                torch.set_num_threads(before)

        return run

    def close(self) -> None:
        super().close()
        self._packages = Packages(self.engines, single_threaded=False)
