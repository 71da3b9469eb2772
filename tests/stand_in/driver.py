"""The controls of the stand-in libcuda.so.1, which `make stand-in` builds from libcuda/ and ptx/."""

import ctypes
import itertools
import json
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver as api


class Violation(AssertionError):
    """On a real GPU this would be undefined behaviour."""


class Settings(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("present", "major", "minor", "version")),
        *((name, ctypes.c_int) for name in ("runs_kernels", "keeps_a_log", "failing_call")),
        ("name", ctypes.c_char * 64),
    )


@dataclass(frozen=True)
class Launch:
    """One that has run. Its instructions are those of the PTX, and each counts once for a whole warp."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    registers: int
    stack_bytes: int
    instructions: int
    barriers: int
    global_loads: int

    @property
    def warps(self):
        return self.blocks * self.threads // 32

    @property
    def blocks_at_once(self):
        """On each of an H100's SMs, by its registers, its shared memory and its threads."""
        warps = 4 * (16384 // (32 * -(-self.registers // 8) * 8))  # Each quarter of an SM has its own registers.
        shared = 1024 + -(-self.shared_bytes // 128) * 128
        return min(min(warps, 64) // (self.threads // 32), 228 * 1024 // shared, 32)


def checked(status, *results):
    if status:
        raise Violation(f"the driver answered {status.name}")
    return results[0] if results else None


class StandIn:
    """Once it is loaded, whatever asks for libcuda.so.1 gets it. So between tests it says that there is no GPU."""

    def __init__(self, file):
        self._library = library = ctypes.CDLL(str(file))
        library.stand_in_settings.restype = ctypes.POINTER(Settings)
        library.stand_in_state.restype = library.stand_in_fault.restype = ctypes.c_char_p
        library.stand_in_holds.argtypes = ctypes.c_uint64, ctypes.c_size_t
        self.settings = library.stand_in_settings().contents
        self._work, self._numbers = {}, itertools.count(1)
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._run_work)

    def plug_in(self):
        self._library.stand_in_reset()
        self._work.clear()
        self.settings.keeps_a_log = True

    def unplug(self):
        self.settings.present = False

    def pose_as_a_gpu(self, capability=(9, 0)):
        """Under any other name, graphkiln takes it for a real one."""
        self.settings.name, (self.settings.major, self.settings.minor) = b"A GPU", capability

    # What has happened.

    def clear_log(self):
        self._library.stand_in_clear_log()

    def _state(self, part):
        return json.loads(self._library.stand_in_state())[part]

    calls = property(lambda self: self._state("calls"))
    launches = property(lambda self: [Launch(**each) for each in self._state("launches")])
    nodes = property(lambda self: self._state("nodes"), doc="Of each CUDA graph.")
    alive = property(lambda self: self._state("alive"))
    fault = property(lambda self: self._library.stand_in_fault().decode(), doc="Why the last refusal came.")

    def leaks(self):
        return [kind for kind, count in self.alive.items() if count]

    # For the stand-ins of the libraries above the driver.

    def require_context(self):
        if not self._library.stand_in_has_context():
            raise Violation("no context is current in this thread")

    def memory(self, address, size):
        if address % 256:
            raise Violation(f"the address {address:#x} is misaligned")
        if not self._library.stand_in_holds(address, size):
            raise Violation(f"{size} bytes at {address:#x} are freed or out of bounds")
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def is_capturing(self, stream):
        return bool(checked(*api.cuStreamIsCapturing(stream)))

    def submit(self, stream, work):
        """`work` runs as a kernel would: at the next synchronisation, or in each launch of a captured graph."""
        self._work[number := next(self._numbers)] = work
        if self._library.cuLaunchHostFunc(ctypes.c_uint64(int(stream)), self._run, ctypes.c_void_p(number)):
            raise Violation(self.fault)

    def _run_work(self, number):
        try:
            self._work[number]()
        except Exception as error:
            self._library.stand_in_complain(str(error).encode())
