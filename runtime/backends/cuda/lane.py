"""All that one thread needs to run on the GPU: a stream, and memory that is allocated once."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from graphkiln.runtime.cuda.driver import Driver
from graphkiln.runtime.cuda.staging import Staging


class Lane:
    """It runs one bucket at a time, so all buckets share its buffers. The driver's context must be current."""

    def __init__(self, driver: Driver, buffer_size: int, activation_size: int) -> None:
        self.driver, self.activation_size = driver, activation_size
        api, call = driver.api, driver.call
        with ExitStack() as owned:  # If a later allocation fails, the earlier ones are freed.
            self.stream = call(api.cuStreamCreate, int(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
            owned.callback(call, api.cuStreamDestroy, self.stream)
            self._pinned = int(call(api.cuMemHostAlloc, buffer_size, 0))
            owned.callback(call, api.cuMemFreeHost, self._pinned)
            self.buffer = int(call(api.cuMemAlloc, buffer_size))
            owned.callback(call, api.cuMemFree, self.buffer)
            self.activations = int(call(api.cuMemAlloc, max(1, activation_size)))
            owned.callback(call, api.cuMemFree, self.activations)
            self.owned = owned.pop_all()
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * buffer_size).from_address(self._pinned))

    def enqueue(self, staging: Staging, compute: Callable[[], None]) -> None:
        """One copy in, the network, one copy out."""
        api, output = self.driver.api, staging.output
        self.driver.call(api.cuMemcpyHtoDAsync, self.buffer, self._pinned, staging.input_size, self.stream)
        compute()
        self.driver.call(
            api.cuMemcpyDtoHAsync, self._pinned + output.offset, self.buffer + output.offset, output.size, self.stream
        )

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` enqueues as a CUDA graph, and return what launches it."""
        api, call = self.driver.api, self.driver.call
        # Thread-local, so that other threads may allocate while this one records.
        call(api.cuStreamBeginCapture, self.stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        except BaseException:
            status, partial = api.cuStreamEndCapture(self.stream)  # Or the stream would stay unusable.
            if status == api.CUresult.CUDA_SUCCESS:
                call(api.cuGraphDestroy, partial)
            raise
        graph: Any = call(api.cuStreamEndCapture, self.stream)
        try:
            executable = call(api.cuGraphInstantiate, graph, 0)
        finally:
            call(api.cuGraphDestroy, graph)
        self.owned.callback(call, api.cuGraphExecDestroy, executable)
        return lambda: call(api.cuGraphLaunch, executable, self.stream)

    def synchronise(self) -> None:
        self.driver.call(self.driver.api.cuStreamSynchronize, self.stream)

    def close(self) -> None:
        with self.owned:
            self.synchronise()
