"""Finds the first block at which an ONNX file departs from what it computed when `export` verified it.

A block's output is too large to store, so it is reduced to its norm and a few random projections. They only locate
a failure, and never decide one.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import Tensors

FILE = "onnx/blocks.json"
_PROJECTIONS = 4


def tolerance(precision: str) -> float:
    """How far a fingerprint may move, as a share of the block's norm."""
    return 2e-5 if precision == "fp32" else 5e-2


class Fingerprints:
    def __init__(self, bundle: Path, *, recording: bool = False) -> None:
        self.file, self.recording = bundle / FILE, recording
        self._known = json.loads(self.file.read_bytes()) if self.file.exists() else {}

    def first_to_diverge(self, precision: str, bucket: Bucket, cases: Sequence[int], blocks: Tensors) -> str | None:
        """`cases` are the positions of the golden cases that gave `blocks`."""
        key = f"{precision}-{bucket.name}:{','.join(map(str, cases))}"
        found = {name: _fingerprint(value) for name, value in blocks.items()}
        if self.recording and found:
            self._known[key] = [[float(f"{x:.8g}") for x in each] for each in found.values()]
        for (name, now), then in zip(found.items(), self._known.get(key, ()), strict=False):
            if not (np.isfinite(now).all() and np.abs(now - then).max() <= tolerance(precision) * then[0]):
                return name
        return None

    def save(self) -> None:
        self.file.write_text(json.dumps(self._known, separators=(",", ":")))


def _fingerprint(block: np.ndarray) -> np.ndarray:
    """The block's norm and random projections.

    The products are kept small. BLAS would share a large one among threads, which then spin and slow the next run.
    """
    block = block.astype(np.float32, copy=False)
    rows = block.reshape(-1, block.shape[-1])
    signs = (np.random.PCG64(0).random_raw((sum(rows.shape), _PROJECTIONS)) >> np.uint64(63)) * 2.0 - 1
    with np.errstate(all="ignore"):
        across = block @ signs[len(rows) :].astype(np.float32)
        projections = np.einsum("rk,rk->k", signs[: len(rows)], across.reshape(len(rows), -1))
        return np.array([np.sqrt(np.einsum("rc,rc->r", rows, rows).sum(dtype=np.float64)), *projections])
