"""A program on the CPU kernels, with its threads and its working memory."""

import ctypes
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cpu.calls import Translation
from graphkiln.runtime.backends.native.cpu.variants import Runner, Variant
from graphkiln.runtime.backends.native.library import library, require_success
from graphkiln.runtime.items.graph import HOST
from graphkiln.runtime.program.operators import Input
from graphkiln.runtime.program.passes.colours import is_worth_colouring, on_colours
from graphkiln.runtime.program.passes.split import split_inputs, split_outputs
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec, places_of_axes


def described_calls(program: Program, tensors: Sequence[str], sizes: Sequence[str], precision: str) -> dict[str, Any]:
    """The program as calls of the kernels. They get an item's `tensors` and `sizes` in the order given."""
    program = split_inputs(split_outputs(Program(program.output)))
    classed = "index0" in inputs_of(program) if "index0" in tensors else is_worth_colouring(program)
    program = on_colours(program) if classed else program
    return Translation(program, tensors, sizes, precision).described(program.results)


def inputs_of(program: Program) -> set[str]:
    return {op.tensor for op in Program(program.output).ops if isinstance(op, Input)}


class Machine(Runner):
    """Runs a program on encoded items. In the main thread it looks for Ctrl-C every 0.1 s."""

    def __init__(
        self, variant: Variant, program: Program, inputs: Layout, output: TensorSpec, precision: str, threads: int
    ) -> None:
        self.wanted, self._output = inputs_of(program), output
        self._inputs = [
            (k, name, np.dtype(spec.dtype)) for k, (name, spec) in enumerate(inputs.items(), 1) if name in self.wanted
        ]
        self._sizes, self._tables = places_of_axes(inputs), 1 + len(inputs)
        described = described_calls(program, list(inputs), list(self._sizes), precision)
        super().__init__(variant, described, threads, matrix_unit=precision != "fp32" and variant.has_matrix_unit())
        entry = ctypes.cast(library().gk_internal_run, ctypes.c_void_p)
        self.address = entry.value or 0, self.handle.value or 0, threading.main_thread().ident or 0

    def __call__(self, items: Sequence[Tensors]) -> list[np.ndarray]:
        """Each item needs the inputs in `wanted`. It is passed as a `Job` of runtime/library/items.h."""
        tables, jobs = array("Q", bytes(16 * self._tables * len(items))), array("Q")
        outputs, held = list[np.ndarray](), list[Any]()
        for first, item in zip(range(0, len(tables), 2 * self._tables), items, strict=True):
            sizes = {axis: item[name].shape[k] if name in item else 0 for axis, (name, k) in self._sizes.items()}
            held.append(listed := array("i", sizes.values()))
            tables[first], tables[first + 1] = listed.buffer_info()
            for k, name, dtype in self._inputs:
                held.append(x := np.ascontiguousarray(item[name], dtype))
                tables[first + 2 * k], tables[first + 2 * k + 1] = x.ctypes.data, x.size
            outputs.append(out := np.empty(self._output.shape(sizes), np.float32))
            jobs.extend((tables.buffer_info()[0] + 8 * first, self._tables, out.ctypes.data, out.size))
        require_success(HOST.run(self.address, jobs.buffer_info()[0], len(items)))
        return outputs

    @property
    def operations(self) -> int:
        """The multiplications and additions in all matrix products so far, not counting skipped zeros."""
        return 2 * self.counts()[1]

    @property
    def seconds(self) -> float:
        return self.counts()[2] / 1e9
