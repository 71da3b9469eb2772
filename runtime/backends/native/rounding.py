"""bf16, which NumPy lacks, as the upper 16 bits of a float32."""

import numpy as np


def to_bf16(values: np.ndarray) -> np.ndarray:
    """To the nearest, and ties to even."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)
