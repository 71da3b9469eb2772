"""The stages for `torch.compile` with CUDA graphs, on the same weights, items and precision."""

from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters

from graphkiln.runtime.parity.comparison import compare
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools.bench.pytorch import PyTorch
from graphkiln.tools.gpu_check.plan import Check, Setting
from graphkiln.tools.gpu_check.processes import outcome
from graphkiln.tools.gpu_check.timing import latency, timed_cases
from graphkiln.train.checkpoint import read_checkpoint


def build(setting: Setting, check: Check) -> dict[str, Any]:
    """Fill Inductor's cache, so that `measure` compiles quickly."""
    if not _only_traced(setting, check):
        _Rival(setting, check).predict([timed_cases(open_bundle(setting.bundle(check.network)))[0].item])
    return {}


def measure(setting: Setting, check: Check) -> dict[str, Any]:
    rival, bundle = _Rival(setting, check), open_bundle(setting.bundle(check.network))
    cases, spread = timed_cases(bundle), np.array(bundle.manifest.spread)
    for _ in range(3):  # CUDA graphs are recorded in the second pass, and replayed in the third.
        error = max(compare(bundle.codec, spread, case, rival.predict([case.item])).worst for case in cases)
    timing = latency(rival.predict, [case.item for case in cases], setting.timing_seconds)
    timing["p50_us_without_encoding"] = 1e6 * float(np.median(rival.inside[-int(timing["calls"]) :]))
    found = {"max_error": error, "timing": timing}
    if counters["inductor"]["cudagraph_skips"]:
        return found | outcome("not run", "PyTorch ran some of it without CUDA graphs, so its time is too long")
    return found


class _Rival(PyTorch):
    def __init__(self, setting: Setting, check: Check) -> None:
        checkpoint, device = read_checkpoint(setting.bundle(check.network)), "cpu" if setting.rehearsal else "cuda"
        super().__init__(checkpoint, device, compiled=False, precision=check.precision)
        self.inside: list[float] = []  # Each call's seconds from host arrays to host arrays.
        # Otherwise the kernels that it chose while other builds shared the GPU would be the ones that are timed.
        torch._inductor.config.autotune_local_cache = False
        if _only_traced(setting, check):
            torch.compiler.set_stance(force_backend="eager")
        # PyTorch 2.11 would unroll all of the decoder's rounds, and compile for minutes.
        for name in ("channel", "state", "round") if check.network == "decoder" else ("forward",):
            setattr(self.network, name, self.compiled(getattr(self.network, name)))

    def predict(self, items: list[Any]) -> np.ndarray:
        torch.compiler.cudagraph_mark_step_begin()  # The outputs of its parts must last for the whole call.
        before, [outputs] = self.spent(), self.answer(items)
        self.inside.append(self.spent() - before)
        return outputs


def _only_traced(setting: Setting, check: Check) -> bool:
    """Compiling for the CPU is slow, so a rehearsal compiles one network and only traces the others."""
    return setting.rehearsal and (check.network, check.precision) != ("ppgn", "fp32")
