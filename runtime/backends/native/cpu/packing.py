"""Weights in the layout of kernels/linear.h: in panels of outputs, each as (words of input, outputs)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.rounding import to_bf16

VALUES_IN_A_WORD = {"fp32": 1, "bf16": 2, "int8": 4}
LINE = 16  # The words in a cache line.
_INT8_LIMIT = 63  # 7 bits: without VNNI, a sum of two full 8-bit products saturates.


@dataclass(frozen=True)
class Packed:
    header: np.ndarray  # The kernels' `Weights`, which points into the parts.
    parts: tuple[np.ndarray, ...]


def pack_linear(weight: np.ndarray, bias: np.ndarray | None, precision: str, lanes: int, widest: int) -> Packed:
    """A layer (outputs, inputs), or a stack of them, for vectors of `lanes` and panels of up to `widest` outputs."""
    values = weight.astype(np.float32).reshape(-1, *weight.shape[-2:])
    _, outputs, inputs = values.shape
    # The kernels skip inputs that are 0, which would hide a weight that is not finite.
    scale, bias = np.ones(1), np.where(np.isfinite(values).all(axis=2), 0 if bias is None else bias, np.nan)
    if precision == "bf16":
        values = to_bf16(values)
    elif precision == "int8":
        scale = np.abs(values := np.nan_to_num(values)).max(axis=2).clip(min=1e-20) / _INT8_LIMIT
        values = np.round(values / scale[..., None]).astype(np.int8)
    in_a_word = VALUES_IN_A_WORD[precision]
    spare = 0, -outputs % LINE, -inputs % (LINE * in_a_word)
    words = np.ascontiguousarray(np.pad(values, [(0, count) for count in spare])).view(np.uint32)
    used = words.reshape(len(words), -1, lanes, words.shape[2] // LINE, LINE).max(axis=(0, 2, 4)) > 0

    panels, pieces, size = [], [], 0
    for left, right, first, end in _panels(used, widest // lanes):
        piece = words[:, left * lanes : right * lanes, first * LINE : end * LINE]
        last = min(end * LINE, -(-inputs // in_a_word))
        panels.append((left * lanes, (right - left) * lanes, first * LINE, last, size))
        pieces.append(piece.transpose(0, 2, 1).reshape(len(words), -1))
        size += piece[0].size
    table = np.array([*panels, (0, 0, 0, 0, size)], np.int64)
    parts = table, _aligned(np.hstack(pieces)), padded_rows(bias, scale, values.sum(axis=2))
    header = inputs, outputs, in_a_word, len(panels), *(part.ctypes.data for part in parts)
    return Packed(np.array(header, np.uint64), parts)


def _panels(used: np.ndarray, widest: int) -> list[tuple[int, int, int, int]]:
    """The cheapest cut of the vectors of outputs into panels, given which lines of input each has weights for.

    A panel is its first vector and their end, and its first line and their end. So a block-diagonal matrix costs
    only its blocks.
    """
    spans = [(int(lines[0]), int(lines[-1]) + 1) if len(lines) else None for lines in map(np.flatnonzero, used)]
    best: list[tuple[float, list[tuple[int, int, int, int]]]] = [(0, [])]
    for right in range(1, len(used) + 1):
        choices = []
        for left in range(max(0, right - widest), right):
            firsts, ends = zip(*(list(filter(None, spans[left:right])) or [(0, 0)]), strict=True)
            first, end, vectors = min(firsts), max(ends), right - left
            cost = (end - first + 0.5) * (vectors + 0.5 / vectors)  # A narrow panel loads more for its arithmetic.
            choices.append((best[left][0] + cost, [*best[left][1], (left, right, first, end)]))
        best.append(min(choices))
    return best[-1][1]


def padded_rows(*rows: Any) -> np.ndarray:
    return padded(np.stack(np.broadcast_arrays(*rows), axis=-2).astype(np.float32))


def padded(table: np.ndarray) -> np.ndarray:
    return _aligned(np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, -table.shape[-1] % LINE)]))


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line."""
    room = np.empty(array.size + LINE, array.dtype)
    copy = room[-room.ctypes.data // 4 % LINE :][: array.size].reshape(array.shape)
    copy[...] = array
    return copy
