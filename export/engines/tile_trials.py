"""Finds native-cuda's fastest tiles on this GPU, by timing whole runs of the bundle's own network."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from graphkiln.export.engines.base import Trial
from graphkiln.runtime.backends.native.cuda import tiles
from graphkiln.runtime.backends.native.cuda.backend import open_program
from graphkiln.runtime.backends.native.cuda.device import Binary, Device, Worker
from graphkiln.runtime.backends.native.cuda.launch import Launch
from graphkiln.runtime.backends.native.cuda.lowered import Lowered
from graphkiln.runtime.backends.native.cuda.packing import MOST_ITEMS, WORDS_A_ROW, Capacity
from graphkiln.runtime.backends.pool import Pool
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.progress import Report
from graphkiln.runtime.store.bundle import Bundle

_SECONDS = 0.2  # For each tile. The median run counts, so the GPU has time to raise its clock.
_CLEAR_GAIN = 0.98  # Less than that is noise, and no reason to leave the default.

Write = Callable[[Path, Iterable[Launch]], dict[str, Binary]]  # Compiles them into the folder.


def best_tiling(bundle: Bundle, precision: str, write: Write, report: Report) -> tuple[tiles.Tiling, list[Trial]]:
    """Tune one kernel at a time, while the others keep their best tiles so far. Few and many rows are tuned apart."""
    best, trials = tiles.default_tiling(precision), list[Trial]()
    program = open_program(bundle, precision, best)
    if not isinstance(program, Lowered):
        return best, trials  # A decoder's tile follows from its code.
    for rows, (capacity, packed) in _workloads(bundle, program).items():
        for kernel, candidates in tiles.candidates(precision, rows).items():
            if len(candidates) == 1:
                continue
            own = [dataclasses.replace(getattr(best, rows), **{kernel: tile}) for tile in candidates]
            tilings, times = [dataclasses.replace(best, **{rows: each}) for each in own], []
            for k, tiling in enumerate(tilings):
                program.tiling = tiling
                report(f"timing the choices of {kernel} for {rows} rows", k, len(tilings))
                times.append(_microseconds(program, capacity, packed, write))
            scores = {k: each / (_CLEAR_GAIN if k else 1) for k, each in enumerate(times) if each is not None}
            best = tilings[kept := min(scores, key=scores.__getitem__, default=0)]
            trials += [
                Trial(rows, kernel, dataclasses.asdict(x), times[k], k == kept) for k, x in enumerate(candidates)
            ]
    return best, trials


def _workloads(bundle: Bundle, program: Lowered) -> dict[str, tuple[Capacity, np.ndarray]]:
    """The golden case of median size, and a full batch of them all; by the field of Tiling that each runs on."""
    items = program.prepare([bundle.codec.encode(bundle.codec.accept(x.item)) for x in bundle.cases() if not x.edge])
    median, found = sorted(items, key=lambda item: program.packing.needs(item[1])[1])[len(items) // 2], {}
    for batch in (items * MOST_ITEMS, [median]):
        packed = np.zeros(WORDS_A_ROW * program.capacities[-1].rows, np.int32)
        capacity = Capacity.holding(*program.pack(batch, packed))
        found["few" if capacity.rows <= tiles.FEW_ROWS else "many"] = capacity, packed
    return dict(sorted(found.items()))


def _microseconds(program: Lowered, capacity: Capacity, packed: np.ndarray, write: Write) -> float | None:
    """None if the tile needs more shared memory than this GPU has."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            binaries = write(folder, program.plan(capacity).launches)
        except BackendUnavailable:
            return None
        device, workers = Device(program, folder, binaries), Pool[Worker]()
        stack.callback(device.close, workers)
        worker = stack.enter_context(workers.borrowed(partial(Worker, device, len(packed), program.outputs)))
        worker.packed[:] = packed
        worker.run(capacity)  # It is captured first.
        moments = [time.perf_counter()]
        while moments[-1] - moments[0] < _SECONDS:
            worker.run(capacity)
            moments.append(time.perf_counter())
    return 1e6 * float(np.median(np.diff(moments)))
