"""What a task may offer so that a call spends no time in Python: one compiled call for each kind of backend.

Each checks an item, encodes it into the backend's own buffer, and writes what the host adds to the network's outputs
into the item's row of `answers`. Each returns None for an item that is wrong or merely unusual. The backend then takes
the codec's NumPy path, which alone words errors.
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

    encoder: object  # The compiled one, which native-cuda's own extension calls.
    order: tuple[Sequence[str], Sequence[str]]  # Of the tensors that it makes for a program, and of their sizes.

    # native-cpu. (a Machine's `address`, items, answers, first row) -> whether all are finite.
    on_cpu: Callable[[tuple[int, ...], list[Any], np.ndarray, int], bool | None]
