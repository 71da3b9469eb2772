"""Calls kernels.cpp on PyTorch's own threads."""

import ctypes
import warnings
from ctypes import c_double, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.extensions import why_missing

MOST_LANES = 16  # Floats in a vector, if the CPU has so many.


class Operation(IntEnum):
    """The comment on each operation lists the values that it reads, then a semicolon, then those that it writes."""

    LINEAR = 0  # x, the weights; y
    LINEAR_GRADIENT = 1  # x, the weights, y, dy; dx, each part's gradient of the weights
    PRODUCT = 2  # a, b; y
    PRODUCT_GRADIENT = 3  # a, b, dy; da, db
    STANDARDISE = 4  # x; y, each graph's scales
    STANDARDISE_GRADIENT = 5  # y, the scales, dy; dx
    SUMS = 6  # x; each graph's two sums
    LARGEST = 7  # x; each graph's two lists of rows


class Round(NamedTuple):
    """One round's tensors from `runtime.tasks.graphs.colours`, joined. Each graph counts its own rows from 0."""

    pairs: Tensor  # Where each graph starts in `index`, and where the last ends.
    inputs: Tensor  # Where each graph starts among the rows that the block reads.
    outputs: Tensor  # Where each graph starts among the rows that the block writes.
    colours: Tensor
    pick: Tensor
    size: Tensor


_TYPES = torch.int64, torch.int64, torch.int64, torch.int32, torch.int32, torch.float32


class _Call(ctypes.Structure):
    _fields_ = [
        *((name, c_int64) for name in ("operation", "parts", "most_lanes", "width", "outputs_width", "relu")),
        ("round", c_void_p * len(Round._fields)),
        ("values", c_void_p * 6),
        ("epsilon", c_double),
        ("next", c_int64),
        ("failed", c_int64),
    ]


@cache
def library() -> ctypes.CDLL | None:
    if spec := find_spec(f"{__package__}._kernels"):
        return ctypes.CDLL(spec.origin)
    why = why_missing("../train/networks/ppgn/joined/_kernels")
    warnings.warn(f"PPGN trains more slowly without its C++ kernels; {why}", GraphkilnWarning, stacklevel=2)
    return None


@cache
def _openmp() -> ctypes.CDLL | None:
    """The OpenMP that PyTorch has loaded. Its threads spin between operations, so threads of ours would fight them."""
    return process if hasattr(process := ctypes.CDLL(None), "GOMP_parallel") else None


def run(
    operation: Operation, graphs: Round, *values: Tensor, outputs: int = 0, relu: bool = False, epsilon: float = 0.0
) -> None:
    kernels, openmp = library(), _openmp()
    assert kernels
    assert all(x.is_cpu and x.is_contiguous() and x.element_size() == 4 for x in values)
    assert tuple(x.dtype for x in graphs) == _TYPES
    addresses = (tuple(x.data_ptr() for x in each) for each in (graphs, values))
    call = _Call(operation, len(graphs.outputs) - 1, MOST_LANES, values[0].shape[1], outputs, relu, *addresses, epsilon)
    if openmp:
        openmp.GOMP_parallel(kernels.gk_joined, ctypes.byref(call), torch.get_num_threads(), 0)
    else:
        kernels.gk_joined(ctypes.byref(call))
    if call.failed:
        raise MemoryError
