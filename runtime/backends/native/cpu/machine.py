"""A program on the CPU kernels, with its threads and its working memory."""

import ctypes
import math
import os
import threading
import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cpu.calls import Call, Kind, Translation
from graphkiln.runtime.program.operators import Input
from graphkiln.runtime.program.passes.colours import is_worth_colouring, on_colours
from graphkiln.runtime.program.passes.split import split_inputs, split_outputs
from graphkiln.runtime.program.program import Program, in_order
from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec, places_of_axes

# As in kernels/machine.cpp.
_CALL = np.dtype(
    [(name, "i8") for name in ("kind", "out", "width")]
    + [("values", "i8", 3), ("indices", "i8", 3)]
    + [(name, "i8") for name in ("list", "mode", "number", "relu")]
    + [("scalar", "f8"), ("data", "u8")]
)


class Machine:
    """It is safe under threads, runs without the GIL, and heeds Ctrl-C."""

    def __init__(
        self, library: ctypes.CDLL, program: Program, inputs: Layout, output: TensorSpec, precision: str, threads: int
    ) -> None:
        program = Program(program.output)
        self.wanted = {op.tensor for op in program.ops if isinstance(op, Input)}
        self.library, self._output = library, output
        self._inputs = [
            (k, name, np.dtype(spec.dtype), spec.type.width)
            for k, (name, spec) in enumerate(inputs.items(), 1)
            if name in self.wanted
        ]
        self._sizes, self._tables = places_of_axes(inputs), 1 + len(inputs)
        program = split_inputs(split_outputs(program))
        classed = "index0" in self.wanted if "index0" in inputs else is_worth_colouring(program)
        program = on_colours(program) if classed else program
        translation = Translation(library, program, list(inputs), list(self._sizes), precision)
        calls = in_order(translation.answers, lambda call: call.reads)
        self._arrays, table = (calls, translation.packed), _table(calls)  # The table points into the arrays.
        registers, unit = int(table["out"].max()) + 1, precision != "fp32" and library.has_matrix_unit()
        main = threading.main_thread().ident
        self.handle = library.open_machine(table.ctypes.data, len(table), registers, threads, main, unit)
        if not self.handle:
            raise MemoryError
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, _close, library, self.handle, os.getpid()).atexit = False

    def __call__(self, items: Sequence[Tensors]) -> list[np.ndarray]:
        """Each item has the inputs that are `wanted`, at least."""
        places, shapes, held = array("Q", bytes(16 * self._tables * len(items))), [], list[Any]()
        for first, item in zip(range(0, len(places), 2 * self._tables), items, strict=True):
            sizes = {axis: item[name].shape[k] if name in item else 0 for axis, (name, k) in self._sizes.items()}
            shapes.append(self._output.shape(sizes))
            held.append(listed := array("i", sizes.values()))
            places[first], places[first + 1] = listed.buffer_info()
            for k, name, dtype, width in self._inputs:
                held.append(x := np.ascontiguousarray(item[name], dtype))
                places[first + 2 * k], places[first + 2 * k + 1] = x.ctypes.data, x.size // width
        size = max(map(math.prod, shapes), default=0)
        inputs, out = places.buffer_info()[0], np.empty((len(items), size), np.float32)
        if not self.library.run_machine(self.handle, inputs, len(items), self._tables, out.ctypes.data, size):
            raise MemoryError("the item is too large for this machine's memory")
        return [row[: math.prod(shape)].reshape(shape) for row, shape in zip(out, shapes, strict=True)]

    @property
    def operations(self) -> int:
        """The multiplications and additions in all its matrix products so far, less those with 0 that it skipped."""
        return 2 * int(self.library.multiply_adds(self.handle))

    @property
    def seconds(self) -> float:
        return int(self.library.nanoseconds(self.handle)) / 1e9


def _table(calls: Sequence[Call]) -> np.ndarray:
    """A register is used again once its value is not needed."""
    last_use = {value: k for k, call in enumerate(calls) for value in (call, *call.reads)}
    for call in reversed(calls):
        if call.kind == Kind.RESHAPE:  # It may lie in its operand's memory.
            last_use[call.reads[0]] = max(last_use[call.reads[0]], last_use[call])
    table, register, free = np.zeros(len(calls), _CALL), dict[Call | None, int]({None: -1}), list[int]()
    ending = [list[Call]() for _ in calls]
    for call, k in last_use.items():
        ending[k].append(call)
    count = 0
    for call, entry, ended in zip(calls, table, ending, strict=True):
        register[call] = free.pop() if free else (count := count + 1) - 1
        free += map(register.__getitem__, ended)
        values, indices = zip(*call.values, *[(None, None)] * (3 - len(call.values)), strict=True)
        places = {"values": [register[x] for x in values], "indices": [register[x] for x in indices]}
        own = {"kind": call.kind, "out": register[call], "width": call.width, "list": register[call.list]}
        for name, value in (call.settings | places | own).items():
            entry[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
    return table


def _close(library: ctypes.CDLL, handle: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of its threads, and would wait for them for ever.
        library.close_machine(handle)
