"""Number formats that NumPy lacks: bf16, as the upper 16 bits of a float32, and TF32, as its upper 19."""

import numpy as np


def to_bf16(values: np.ndarray) -> np.ndarray:
    """To the nearest, and ties to even."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def split_tf32(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each value into the nearest TF32 number and the remainder, which is also rounded to TF32."""

    def nearest(x: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(x), ((x.view(np.int32) + 0x1000) & -0x2000).view(np.float32), x)

    return (upper := nearest(values)), nearest(values - upper)
