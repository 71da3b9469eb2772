"""Finds unsteady cases: those on which PyTorch's float32 is so far from its float64 that no backend could pass.

An iteration or a repeated layer may never settle on an item, and a normalisation may divide by next to nothing. The
original runs twice in float32, once with slightly different rounding. A user's item is unsteady if either run is off by
over half the tolerance. The limit is a quarter of it for an edge case, and 1/32 for a random item.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.parity.comparison import compare
from graphkiln.runtime.store.golden import FP32_TOLERANCE, INVENTED, Case
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.original import Original

# A backend may round several times worse than PyTorch. So a case that is easy to replace is left out at a lower error.
_OF_THE_DATA, _CORNER, OF_A_DRAWN_CASE = FP32_TOLERANCE / 2, FP32_TOLERANCE / 4, FP32_TOLERANCE / 32
_PRODUCTS = "linear", "conv1d", "conv2d", "matmul", "mm", "bmm", "addmm", "einsum"


def steady(checkpoint: Checkpoint, cases: list[Case], spread: np.ndarray, *, extend: bool = True) -> list[Case]:
    """Leave out the unsteady cases, or let the task hold them to a weaker criterion.

    The steadiest quarter of the typical cases always stay. So does any case that is no worse than a user's item that
    stays.
    """
    task = checkpoint.task
    errors = own_errors(checkpoint, cases, spread) if checkpoint.network.amplifies_rounding else [0.0] * len(cases)
    drawn = [case.name.startswith(INVENTED) or not task.data_holds_items for case in cases]
    typical = [(error, d) for case, error, d in zip(cases, errors, drawn, strict=True) if not case.edge]
    least = max([0, *(error for error, d in typical if not d and error <= _OF_THE_DATA)])
    for kind in (False, True):
        own = sorted(error for error, d in typical if d == kind)
        least = max([least, *own[: 1 + len(own) // 4]])
    held = [e <= max(least, OF_A_DRAWN_CASE if d else _CORNER) for e, d in zip(errors, drawn, strict=True)]
    kept = task.golden(checkpoint.network, cases, held, extend=extend)
    before, after = (sum(not case.edge and not case.invented for case in each) for each in (cases, kept))
    if after < before:
        warnings.warn(
            f"on {before - after} of {before} items PyTorch's own answers differ between float32 and float64, so they "
            "are left out of the check. The network magnifies rounding on such items, and so will every backend",
            GraphkilnWarning,
            stacklevel=2,
        )
    return kept


def own_errors(checkpoint: Checkpoint, cases: list[Case], spread: np.ndarray) -> list[float]:
    """Each case's largest error in PyTorch's float32. One run can be lucky, so this takes the worse of two."""
    codec, single = checkpoint.task.codec, Original(checkpoint, "float32")
    with checkpoint.network.borrowed():
        first = [single(case.item) for case in cases]
        with _RoundingOtherwise():
            second = [single(case.item) for case in cases]
    runs = zip(cases, first, second, strict=True)
    return [max(compare(codec, spread, case, outputs).worst for outputs in both) for case, *both in runs]


class _RoundingOtherwise(TorchFunctionMode):
    """Raises some of each product's results by their last bit. Equal rows then differ, as they may on a backend."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in _PRODUCTS and result.is_floating_point():
            return result * (1 + 2.0**-23 * torch.randint(2, result.shape, generator=self.generator, dtype=torch.uint8))
        return result
