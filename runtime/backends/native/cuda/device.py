"""The kernels on a GPU, through cuda-bindings alone."""

import ctypes
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.cuda.lane import Lane, LaneWorker
from graphkiln.runtime.backends.native.cuda.decoder import DecoderProgram
from graphkiln.runtime.backends.native.cuda.launches import Launch, Program
from graphkiln.runtime.backends.native.cuda.packing import MOST_GRAPHS, WORDS_A_ROW, Capacity
from graphkiln.runtime.backends.pool import Pool

INDEX = "kernels.json"  # For each binary: its shared memory, its number of parameters, and whether it is chained.


class Device:
    """The machine code, and the one copy of the weights."""

    def __init__(self, program: Program | DecoderProgram, folder: Path) -> None:
        self.program, self.driver = program, Driver()
        self.kernels: dict[str, dict[str, Any]] = json.loads((folder / INDEX).read_bytes())
        api, call = self.driver.api, self.driver.call
        self.driver.retain()
        with ExitStack() as owned:  # If a later call fails, all that came before is freed.
            owned.callback(self.driver.release)
            with self.driver:
                self._lane = lane = Lane(self.driver)
                owned.callback(self._close_lane)
                self.weights = lane.allocate(len(program.weights))
                lane.upload(self.weights, np.frombuffer(program.weights, np.uint8))
                lane.synchronise()
                for name, kernel in self.kernels.items():
                    module = call(api.cuModuleLoadData, (folder / f"{name}.cubin").read_bytes())
                    lane.owned.callback(call, api.cuModuleUnload, module)
                    kernel["function"] = call(api.cuModuleGetFunction, module, name.partition("-")[0].encode())
                    most_shared = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    call(api.cuFuncSetAttribute, kernel["function"], most_shared, kernel["shared"])
            self._owned = owned.pop_all()

    def launch(self, launch: Launch, spaces: dict[str, int], stream: Any, *, follows: bool) -> None:
        api, kernel = self.driver.api, self.kernels[launch.binary]
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * launch.warps, 1, 1
        config.sharedMemBytes, config.hStream = kernel["shared"], stream
        if follows and kernel["chained"]:
            early = api.CUlaunchAttribute()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        addresses = [spaces[pointer.space] + pointer.offset for pointer in launch.pointers.values()]
        addresses += [0] * (kernel["parameters"] - len(addresses))  # Triton's own, for scratch that these do not use.
        parameters = tuple(addresses), (ctypes.c_void_p,) * len(addresses)
        self.driver.call(api.cuLaunchKernelEx, config, kernel["function"], parameters, 0)

    def _close_lane(self) -> None:
        with self.driver:
            self._lane.close()

    def close(self, workers: Pool["Worker"]) -> None:
        with self._owned:
            for worker in workers.close():
                worker.close()


class Worker(LaneWorker):
    """A CUDA graph for each capacity that it has run: one copy in, and the kernels, which write to the host."""

    def __init__(self, device: Device, words: int, outputs: int) -> None:
        self.device, self._scratch, self._room = device, 0, 0
        with self.opening(device.driver) as lane:
            self.packed = lane.pin(4 * words).view(np.int32)
            self.output = lane.pin(4 * MOST_GRAPHS * outputs).view(np.float32).reshape(MOST_GRAPHS, outputs)
            self._input = lane.allocate(4 * words)

    def start(self, capacity: Capacity) -> None:
        self.launch(capacity)

    def prepare(self, capacity: Capacity) -> Any:
        plan, lane = self.device.program.plan(capacity), self.lane
        spaces = {"packed": self._input, "weights": self.device.weights, "output": self.output.ctypes.data}
        if plan.scratch > self._room:  # Graphs that were captured earlier keep the memory that they have.
            self._scratch, self._room = lane.allocate(plan.scratch), plan.scratch
        spaces["scratch"] = self._scratch

        def work() -> None:
            lane.upload(self._input, self.packed[: WORDS_A_ROW * capacity.rows])
            for k, launch in enumerate(plan.launches):
                self.device.launch(launch, spaces, lane.stream, follows=k > 0)

        return lane.capture(work)

    def wait(self) -> np.ndarray:
        self.settle()
        return self.output
