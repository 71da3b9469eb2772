"""native-cuda with no GPU: the kernels' own source, with the same grids and buffers, run on NumPy.

It runs one program after another, so it shows no race; and it does not show how tensor cores round their sums.
Memory starts as NaN, and an access outside the buffers is a failure.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from types import FunctionType
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from graphkiln.runtime.backends.native.cuda import kernels, numpy_language
from graphkiln.runtime.backends.native.cuda.backend import PackingBackend, kernels_version
from graphkiln.runtime.backends.native.cuda.launch import BYTES, Launch, Pointer
from graphkiln.runtime.backends.native.cuda.packing import WORDS_A_ROW, Capacity
from graphkiln.runtime.backends.native.cuda.tiles import Tiling, default_tiling
from graphkiln.runtime.backends.pool import Worker
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.progress import Report, silent

_TYPES: dict[str, Any] = {"fp32": numpy_language.float32, "bf16": numpy_language.bfloat16, "i32": numpy_language.int32}


class Interpreted(PackingBackend):
    emulated = True
    report: Report = staticmethod(silent)

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return kernels_version(), "an interpreter"

    def tiling(self) -> Tiling:
        return default_tiling(self.precision)

    def new_worker(self) -> "_Worker":
        return _Worker(self)

    def warmup(self) -> None:
        return None


class _Worker(Worker):
    def __init__(self, backend: Interpreted) -> None:
        self.program, self.packed = backend.program, np.full(backend.words, -1, np.int32)
        self.report = backend.report
        self.output = np.empty(self.program.outputs, np.float32)

    def run(self, capacity: Capacity) -> np.ndarray:
        plan = self.program.plan(capacity)
        self.output[:] = np.nan
        spaces: dict[str, np.ndarray] = {
            "packed": self.packed[: WORDS_A_ROW * capacity.rows].copy(),
            "weights": np.frombuffer(self.program.weights, np.uint8),
            "scratch": np.full(plan.scratch, 0xFF, np.uint8),
            "output": self.output,
        }
        for k, launch in enumerate(plan.launches):
            self.report(f"interpreting the kernels on a batch of {self.packed[0]}", k, len(plan.launches))
            _interpret(launch, spaces)
        return self.output


def _interpret(launch: Launch, spaces: dict[str, np.ndarray]) -> None:
    def pointers(x: Pointer) -> numpy_language.Pointers:
        return numpy_language.Pointers(spaces[x.space].view(_TYPES[x.dtype]), np.array(x.offset // BYTES[x.dtype]))

    arguments = launch.constants | launch.moved(pointers).pointers | {"ARCH": 0}
    arguments |= {"numbers": launch.numbers} if launch.numbers else {}
    kernel, numpy_language.running.grid = _on_numpy(getattr(kernels, launch.kernel).fn), launch.grid
    try:
        with np.errstate(all="ignore"):
            for numpy_language.running.program in product(*map(range, launch.grid)):
                kernel(**arguments)
    except IndexError as error:
        raise CheckFailed(f"the kernel {launch.kernel} failed: {error}") from error


@cache
def _on_numpy(function: FunctionType) -> Callable[..., Any]:
    """The same function, with each of Triton's global names replaced by its NumPy stand-in."""

    def ours(name: str, value: Any) -> Any:
        if value is tl:
            return numpy_language
        if isinstance(value, JITFunction | InterpretedFunction):
            return lambda *arguments: _on_numpy(value.fn)(*arguments)  # It may call itself.
        return value.value if isinstance(value, tl.constexpr) else getattr(numpy_language, name, value)

    used = {
        name: ours(name, value) for name, value in function.__globals__.items() if name in function.__code__.co_names
    }
    return FunctionType(function.__code__, used)
