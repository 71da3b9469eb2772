"""native-cuda in Triton's interpreter: the same kernels, grids and buffers, with no GPU.

It runs one program after another, so it shows no race; and it multiplies exactly, so it does not show how tensor cores
round. Memory starts as NaN, and an access outside the buffers is a failure.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from graphkiln.runtime.backends.native.cuda import kernels
from graphkiln.runtime.backends.native.cuda.backend import PackingBackend, kernels_version
from graphkiln.runtime.backends.native.cuda.launches import Launch
from graphkiln.runtime.backends.native.cuda.packing import MOST_GRAPHS, WORDS_A_ROW, Capacity
from graphkiln.runtime.backends.native.rounding import from_bf16, to_bf16
from graphkiln.runtime.backends.pool import Worker
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.progress import Report, silent

_TURN = threading.Lock()  # The interpreter replaces Triton's own functions for as long as it runs.


class Interpreted(PackingBackend):
    emulated = True
    report: Report = staticmethod(silent)

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return kernels_version(), "Triton's interpreter"

    def new_worker(self) -> "_Worker":
        return _Worker(self)

    def warmup(self) -> None:
        return None


class _Worker(Worker):
    def __init__(self, backend: Interpreted) -> None:
        self.program, self.packed = backend.program, np.full(backend.words, -1, np.int32)
        self.report = backend.report
        self.output = np.empty((MOST_GRAPHS, backend.outputs), np.float32)

    def start(self, capacity: Capacity) -> None:
        plan = self.program.plan(capacity)
        self.output[:] = np.nan
        spaces: dict[str, np.ndarray] = {
            "packed": self.packed[: WORDS_A_ROW * capacity.rows],
            "weights": np.frombuffer(self.program.weights, np.uint8),
            "scratch": np.full(plan.scratch, 0xFF, np.uint8),
            "output": self.output,
        }
        for k, launch in enumerate(plan.launches):
            self.report(f"interpreting the kernels on a batch of {self.packed[0]}", k, len(plan.launches))
            addresses = [spaces[each.space].ctypes.data + each.offset for each in launch.pointers.values()]
            interpret(launch, addresses, list(spaces.values()))

    def wait(self) -> np.ndarray:
        return self.output


def interpret(launch: Launch, addresses: list[int], buffers: list[np.ndarray]) -> None:
    pointers = [
        _pointer(address, each.dtype) for address, each in zip(addresses, launch.pointers.values(), strict=True)
    ]
    try:
        with _interpreting(buffers):
            kernel = InterpretedFunction(getattr(kernels, launch.kernel).fn)
            kernel[launch.grid](*pointers, **launch.constants, CHAINED=False)
    except InterpreterError as error:
        raise CheckFailed(f"the kernel {launch.kernel} failed: {error.__cause__}") from error


@cache
def _rewritten(function: Any) -> Any:
    return InterpretedFunction(function).rewrite()


def _pointer(address: int, dtype: str) -> Any:
    kind = tl.str_to_ty(f"*{dtype}", None)
    return tl.tensor(TensorHandle(np.array([address], np.uint64), kind), kind)


@contextmanager
def _interpreting(buffers: list[np.ndarray]) -> Iterator[None]:
    """As it comes, the interpreter has to be chosen before Triton is imported, and takes bf16's bits for a number."""
    spans = [(buffer.ctypes.data, buffer.ctypes.data + buffer.nbytes) for buffer in buffers]
    real = {name: getattr(InterpreterBuilder, name) for name in vars(InterpreterBuilder)}

    def widened(x: Any) -> Any:
        return TensorHandle(from_bf16(x.data), tl.float32) if x.dtype.scalar == tl.bfloat16 else x

    def cast(builder: Any, x: Any, kind: Any) -> Any:
        if kind.scalar == tl.bfloat16:
            return TensorHandle(to_bf16(x.data).reshape(x.data.shape), tl.bfloat16)
        return real["cast_impl"](builder, widened(x), kind)

    def bounded(name: str, mask_at: int) -> Any:
        def access(builder: Any, pointers: Any, *rest: Any) -> Any:
            used = pointers.data[np.broadcast_to(rest[mask_at].data.astype(bool), pointers.data.shape)]
            if used.size and not any(low <= used.min() and used.max() < high for low, high in spans):
                raise IndexError("it reaches outside its buffers")
            return real[name](builder, pointers, *rest)

        return access

    def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
        return _rewritten(function.fn)(*arguments, **keywords)

    mended = {
        "cast_impl": cast,
        "create_dot": lambda builder, a, b, *rest: real["create_dot"](builder, widened(a), widened(b), *rest),
        "create_masked_load": bounded("create_masked_load", 0),
        "create_masked_store": bounded("create_masked_store", 1),
    }
    with _TURN, ExitStack() as stack, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        stack.enter_context(patch.multiple(InterpreterBuilder, **mended))
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        stack.callback(interpreter._patch_lang(tl.standard.sum.fn).restore)  # For the functions of tl.standard.
        yield
