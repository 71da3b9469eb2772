"""Weights in the layout of kernels/linear.h."""

from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.rounding import to_bf16

VALUES_IN_A_WORD = {"fp32": 1, "bf16": 2, "int8": 4}
_LINE = 16  # The floats in a cache line.
_INT8_LIMIT = 63  # 7 bits: without VNNI, a sum of two full 8-bit products saturates.


def pack_linear(weight: np.ndarray, bias: np.ndarray, precision: str, panel: int) -> tuple[np.ndarray, np.ndarray]:
    """(outputs, inputs) -> the panels, and the rows of bias, scale and sum."""
    values, scale = weight.astype(np.float32), np.ones(len(weight))
    if precision == "bf16":
        values = to_bf16(values)
    elif precision == "int8":
        scale = np.abs(values).max(axis=1).clip(min=1e-20) / _INT8_LIMIT
        values = np.round(values / scale[:, None]).astype(np.int8)
    spare = -len(values) % max(panel, _LINE), -values.shape[1] % VALUES_IN_A_WORD[precision]
    words = np.ascontiguousarray(np.pad(values, [(0, count) for count in spare])).view(np.uint32)
    panels = words.reshape(-1, panel, words.shape[1]).transpose(0, 2, 1)
    return _aligned(panels), padded_rows(bias, scale, values.sum(axis=1))


def padded_rows(*rows: Any) -> np.ndarray:
    table = np.array(np.broadcast_arrays(*rows), np.float32)
    return _aligned(np.pad(table, [(0, 0), (0, -table.shape[1] % _LINE)]))


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line."""
    room = np.empty(array.size + _LINE, array.dtype)
    copy = room[-room.ctypes.data // 4 % _LINE :][: array.size].reshape(array.shape)
    copy[...] = array
    return copy
