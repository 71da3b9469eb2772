"""Inductor packages, compiled ahead of time from the static network that the ONNX files come from.

Compiling takes most of a minute, so each form is compiled once, with symbolic sizes, for all its buckets.
"""

from pathlib import Path

import torch
from torch._inductor import aoti_compile_and_package
from torch.utils import cpp_extension

from graphkiln.export.engines.base import Builder
from graphkiln.export.static import StaticNetwork, capture, quiet
from graphkiln.runtime.backends.inductor.cpu import InductorCpu
from graphkiln.runtime.backends.inductor.cuda import InductorCuda, exact_fp32
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.engines import CannotBuild
from graphkiln.train.checkpoint import read_checkpoint


class InductorBuilder(Builder):
    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        device = self.key.backend.removeprefix("inductor-")
        if device == "cuda" and not cpp_extension.CUDA_HOME:
            raise CannotBuild("Inductor needs the CUDA toolkit; install it and set CUDA_HOME, or use native-cuda")
        checkpoint = read_checkpoint(self.bundle.path)
        buckets = (InductorCuda if device == "cuda" else InductorCpu).served(self.bundle)
        forms = list(dict.fromkeys(bucket.form for bucket in buckets))
        settings = {"freezing": True, "cpp.dynamic_threads": True}
        for k, form in enumerate(forms):
            report(f"compiling the {form} form", k, len(forms))
            network = StaticNetwork(checkpoint, form, self.key.precision, blocks=False).to(device)
            # The compiler tunes its loops for the example's sizes.
            own = sorted((bucket for bucket in buckets if bucket.form == form), key=lambda bucket: bucket.cost)
            program = capture(network, network.layout, own[len(own) // 2].dims, device)
            try:
                with torch.no_grad(), quiet(), exact_fp32():
                    aoti_compile_and_package(
                        program, package_path=str(folder / f"{form}.pt2"), inductor_configs=settings
                    )
            except RuntimeError as error:
                needs = "a C++ compiler" + (" and the CUDA toolkit, at CUDA_HOME" if device == "cuda" else "")
                raise BackendUnavailable(f"Inductor, which needs {needs}, failed: {str(error)[-1500:]}") from error
        return {}
