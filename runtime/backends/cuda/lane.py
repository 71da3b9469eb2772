"""All that one thread needs to run on the GPU: a stream, and memory that is allocated once."""

import ctypes
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from graphkiln.runtime.backends.cuda.captures import capturing
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.pool import Worker


class Lane:
    """A stream with its memory and CUDA graphs, all freed by `close`. The driver's context must be current."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.owned = driver, ExitStack()
        api = driver.api
        self.stream = driver.call(api.cuStreamCreate, int(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.owned.callback(driver.call, api.cuStreamDestroy, self.stream)

    def allocate(self, size: int) -> int:
        api, call = self.driver.api, self.driver.call
        address = int(call(api.cuMemAlloc, max(1, size)))
        self.owned.callback(call, api.cuMemFree, address)
        return address

    def pin(self, size: int) -> np.ndarray:
        """Allocate pinned host memory, which the GPU reaches at the same address."""
        api, call = self.driver.api, self.driver.call
        address = int(call(api.cuMemHostAlloc, size, 0))
        self.owned.callback(call, api.cuMemFreeHost, address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, device: int, host: np.ndarray) -> None:
        self.driver.call(self.driver.api.cuMemcpyHtoDAsync, device, host.ctypes.data, host.nbytes, self.stream)

    def download(self, host: np.ndarray, device: int) -> None:
        self.driver.call(self.driver.api.cuMemcpyDtoHAsync, host.ctypes.data, device, host.nbytes, self.stream)

    def capture(self, work: Callable[[], None]) -> Any:
        """Record what `work` enqueues as a CUDA graph."""
        api, call = self.driver.api, self.driver.call
        with capturing():
            # Thread-local, so that other threads may allocate while this one records.
            call(api.cuStreamBeginCapture, self.stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                work()
            except BaseException:
                status, partial = api.cuStreamEndCapture(self.stream)  # Or the stream would stay unusable.
                if status == api.CUresult.CUDA_SUCCESS:
                    call(api.cuGraphDestroy, partial)
                raise
            graph = call(api.cuStreamEndCapture, self.stream)
            try:
                executable = call(api.cuGraphInstantiate, graph, 0)
            finally:
                call(api.cuGraphDestroy, graph)
            self.owned.callback(call, api.cuGraphExecDestroy, executable)
        return executable

    def launch(self, executable: Any) -> None:
        self.driver.call(self.driver.api.cuGraphLaunch, executable, self.stream)

    def synchronise(self) -> None:
        self.driver.call(self.driver.api.cuStreamSynchronize, self.stream)

    def close(self) -> None:
        with self.owned:
            self.synchronise()


class LaneWorker(Worker):
    """A worker with its own lane. It keeps a launch function for each shape that it has run."""

    @contextmanager
    def opening(self, driver: Driver) -> Iterator[Lane]:
        """If a later allocation in the block fails, the earlier ones are freed."""
        self.driver, self._running = driver, False
        self._launches: dict[Hashable, Callable[[], None]] = {}
        with driver.current(), ExitStack() as on_failure:
            self.lane = Lane(driver)
            on_failure.callback(self.lane.close)
            yield self.lane
            on_failure.pop_all()

    def prepare(self, shape: Any) -> Callable[[], None]:
        raise NotImplementedError

    def prepared(self, shape: Hashable) -> Callable[[], None]:
        return self._launches.get(shape) or self._launches.setdefault(shape, self.prepare(shape))

    def launch(self, shape: Hashable) -> None:
        with self.driver.current():
            self._running = True
            self.prepared(shape)()

    def settle(self) -> None:
        if self._running:
            with self.driver.current():
                self.lane.synchronise()
            self._running = False

    def close(self) -> None:
        with self.driver.current():
            self.lane.close()
            self._launches.clear()
