"""A task's compiled fast path, with which a call spends no time in Python.

Each kind of backend has one compiled function. It checks an item and encodes it into the backend's buffer. It also
writes the item's offsets, which the host adds to the network's outputs, into the item's row of `answers`. It returns
None for an item that is wrong or merely unusual. The backend then takes the codec's NumPy path, which has all the error
messages.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.tasks.tensors import Dims


@dataclass(frozen=True, slots=True)
class HostPath:
    outputs: int  # The columns of `answers`, which is float64.
    # (raw, answers, first row): adds the network's outputs, scaled, and says whether the results are finite.
    finish: Callable[[np.ndarray, np.ndarray, int], bool | None]

    # Static shapes. `describe` takes each bucket's batch, dims, and where its inputs start and the last one ends.
    describe: Callable[[Sequence[tuple[int, Dims, Sequence[int]]]], np.ndarray]
    axes: Callable[[Mapping[str, int]], Sequence[str]]
    # (item, described, buffer or None, slot, answers, row) -> the first bucket that holds it, and its size on `axes`.
    place: Callable[[Any, np.ndarray, np.ndarray | None, int, np.ndarray, int], tuple[int, ...] | None]

    encoder: object  # The compiled encoder, which native-cuda's extension calls.
    order: tuple[Sequence[str], Sequence[str]]  # The order of the encoder's tensors, and of their sizes.

    # native-cpu. (a Machine's `address`, items, answers, first row) -> whether all are finite.
    on_cpu: Callable[[tuple[int, ...], list[Any], np.ndarray, int], bool | None]
