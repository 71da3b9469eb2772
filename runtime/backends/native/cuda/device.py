"""The kernels on a GPU, through cuda-bindings alone."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends.cuda.captures import between_captures
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.cuda.lane import Lane, LaneWorker
from graphkiln.runtime.backends.native.cuda.decoder import DecoderProgram
from graphkiln.runtime.backends.native.cuda.launch import Launch
from graphkiln.runtime.backends.native.cuda.lowered import Lowered
from graphkiln.runtime.backends.native.cuda.packing import WORDS_A_ROW, Capacity
from graphkiln.runtime.backends.native.cuda.tiles import Tiling
from graphkiln.runtime.backends.pool import Pool

INDEX = "kernels.json"
# The driver's functions in `Handles`, in call/module.cpp.
_CALLED = (
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuThreadExchangeStreamCaptureMode",
    "cuGraphLaunch",
    "cuStreamSynchronize",
)


@dataclass(frozen=True)
class Binary:
    shared: int  # Bytes.
    parameters: int
    chained: bool  # Whether it may start while the launch before it runs.


@dataclass(frozen=True)
class Index:
    """What a folder of machine code holds."""

    tiling: Tiling
    binaries: dict[str, Binary]


class Device:
    """The machine code, and the one copy of the weights."""

    def __init__(self, program: Lowered | DecoderProgram, folder: Path, binaries: dict[str, Binary]) -> None:
        self.program, self.binaries, self.driver = program, binaries, Driver()
        self._functions: dict[str, Any] = {}
        api, call = self.driver.api, self.driver.call
        self.driver.retain()
        with ExitStack() as owned:  # If a later call fails, all that came before is freed.
            owned.callback(self.driver.release)
            with self.driver.current():
                self._lane = lane = Lane(self.driver)
                owned.callback(self._close_lane)
                self.weights = lane.allocate(len(program.weights))
                lane.upload(self.weights, np.frombuffer(program.weights, np.uint8))
                lane.synchronise()
                for name, binary in binaries.items():
                    module = call(api.cuModuleLoadData, (folder / f"{name}.cubin").read_bytes())
                    lane.owned.callback(call, api.cuModuleUnload, module)
                    self._functions[name] = call(api.cuModuleGetFunction, module, name.partition("-")[0].encode())
                    most_shared = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    call(api.cuFuncSetAttribute, self._functions[name], most_shared, binary.shared)
            self._owned = owned.pop_all()

    def launch(self, launch: Launch, spaces: dict[str, int], stream: Any, *, follows: bool) -> None:
        api, binary = self.driver.api, self.binaries[launch.binary]
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * launch.warps, 1, 1
        config.sharedMemBytes, config.hStream = binary.shared, stream
        if follows and binary.chained:
            early = api.CUlaunchAttribute()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        values = [*(spaces[pointer.space] + pointer.offset for pointer in launch.arguments), *launch.numbers]
        values += [0] * (binary.parameters - len(values))  # Triton adds parameters for scratch, unused here.
        types = tuple(ctypes.c_float if isinstance(value, float) else ctypes.c_void_p for value in values)
        self.driver.call(api.cuLaunchKernelEx, config, self._functions[launch.binary], (tuple(values), types), 0)

    def _close_lane(self) -> None:
        with self.driver.current():
            self._lane.close()

    def close(self, workers: Pool["Worker"]) -> None:
        between_captures(partial(self._free, workers.close()))

    def _free(self, workers: Sequence["Worker"]) -> None:
        with self._owned:
            for worker in workers:
                worker.close()


class Worker(LaneWorker):
    """Keeps a CUDA graph for each capacity that it has run. The graph copies the input in, and runs the kernels.

    The kernels write their output straight to the host.
    """

    def __init__(self, device: Device, words: int, outputs: int) -> None:
        self.device, self._scratch, self._room = device, 0, 0
        with self.opening(driver := device.driver) as lane:
            self.packed = lane.pin(4 * words).view(np.int32)
            self.output = lane.pin(4 * outputs).view(np.float32)
            self._input = lane.allocate(4 * words)
            own = int(driver.context), int(lane.stream), self.packed.ctypes.data, words, self.output.ctypes.data
            self.handles = np.array([*map(driver.address_of, _CALLED), *own, *[0] * 128], np.uint64)
        self._graphs = self.handles[-128:].reshape(64, 2)

    def run(self, capacity: Capacity) -> np.ndarray:
        self.launch(capacity)
        self.settle()
        return self.output

    def capture(self, items: int, rows: int, words: int) -> None:
        """call/module.cpp calls this when it needs a CUDA graph that has not been captured yet."""
        with self.driver.current():
            self.prepared(Capacity.holding(items, rows, words))

    def prepare(self, capacity: Capacity) -> Callable[[], None]:
        plan, lane = self.device.program.plan(capacity), self.lane
        spaces = {"packed": self._input, "weights": self.device.weights, "output": self.output.ctypes.data}
        if plan.scratch > self._room:  # Graphs that were captured earlier keep the memory that they have.
            self._scratch, self._room = lane.allocate(plan.scratch), plan.scratch
        spaces["scratch"] = self._scratch

        def work() -> None:
            lane.upload(self._input, self.packed[: WORDS_A_ROW * capacity.rows])
            for k, launch in enumerate(plan.launches):
                self.device.launch(launch, spaces, lane.stream, follows=k > 0)

        executable = lane.capture(work)
        self._graphs[capacity.rows.bit_length() - 1, int(capacity.items > 1)] = int(executable)
        return partial(lane.launch, executable)
