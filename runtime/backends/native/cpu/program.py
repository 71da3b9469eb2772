"""A list of steps as calls of the CPU kernels. It is made from the checkpoint on loading, and is never stored."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cpu.packing import VALUES_IN_A_WORD, Packed, pack_linear, padded_rows
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.tasks import steps as s

# As in kernels/machine.cpp.
Kind = IntEnum(
    "Kind",
    "LOAD LINEAR COLOUR REFINE PRODUCT STANDARDISE POOL POOL_NODES SPREAD "
    "EDGES OUTER STACK REDUCE LAYER_NORM JOIN PROPAGATE CORRECT BELIEFS",
    start=0,
)
_REDUCTIONS = {"max": 0, "sum": 1, "mean": 2}
_CALL = np.dtype(
    [(name, "i8") for name in ("kind", "out", "width", "a", "b", "c", "input", "mode", "relu", "flag")]
    + [("scalar", "f8"), ("weights", "u8"), ("constant", "u8"), ("rows", "i8")]
)


@dataclass(frozen=True, eq=False)
class _Call:
    """It stands for its result. On a graph, a row of that is a colour class of the round `round`."""

    reads: tuple["_Call", ...]
    settings: dict[str, Any]
    round: int


class _Program:
    def __init__(self, library: ctypes.CDLL, steps: Sequence[s.Step], precision: str) -> None:
        self.library, self.precision = library, precision
        self.calls: list[_Call] = []
        self.inputs: list[int] = []  # Their widths; 0 for the colours.
        self.packed: dict[s.Layer, Packed] = {}
        self._results: dict[s.Step, Any] = {}  # A call; for a Twin, two; for a Table, the settings that find it.
        self._round = 0
        for step in steps:
            self._results[step] = self._translate(step)

    def _translate(self, step: s.Step) -> Any:
        of, width = self._results.__getitem__, step.width
        match step:
            case s.Table():
                return self._source(width, step.values, np.int32)
            case s.Load():
                return self._add(Kind.LOAD, width, **self._source(width, step.values))
            case s.Pairs():
                table = self._add(Kind.LOAD, width, **self._source(width))
                self._add(Kind.COLOUR, 0, **self._source(0))
                return table
            case s.Linear():
                addends, runs = list(map(of, step.addends)), of(step.runs) if step.runs else {}
                for k, (x, layer) in enumerate(zip(step.inputs, step.layers, strict=True), start=1):
                    addends = [self._linear(of(x), layer, addends, step.relu and k == len(step.inputs), **runs)]
                return addends[0]
            case s.Twin():
                halves = of(step.x) if isinstance(step.x, s.Twin) else [of(step.x)] * 2
                return [self._linear(x, layer, [], True) for x, layer in zip(halves, step.layers, strict=True)]
            case s.Product():
                self._round += 1
                self._add(Kind.REFINE, 0)
                return self._add(Kind.PRODUCT, width, *of(step.x), scalar=step.scale)
            case s.Standardise():
                return self._add(Kind.STANDARDISE, width, of(step.x), scalar=step.epsilon, relu=step.relu)
            case s.Pool():
                kind, mode = Kind.POOL_NODES if step.each_node else Kind.POOL, _REDUCTIONS[step.how]
                return self._add(kind, width, of(step.x), mode=mode, scalar=step.scale, flag=step.diagonal)
            case s.Spread():
                return self._add(Kind.SPREAD, width, of(step.x), flag=step.transposed)
            case s.Edges():
                return self._add(Kind.EDGES, width, of(step.a), of(step.b), relu=step.relu, **of(step.ends))
            case s.Outer():
                return self._add(Kind.OUTER, width, of(step.shares), of(step.x))
            case s.Stack():
                return self._add(Kind.STACK, width, of(step.a), of(step.b))
            case s.Reduce():
                reads, mode = map(of, (step.x, *step.addends)), _REDUCTIONS[step.how]
                return self._add(Kind.REDUCE, width, *reads, mode=mode, scalar=step.scale, **of(step.groups))
            case s.LayerNorm():
                columns = padded_rows(step.bias, step.weight, 1.0)
                return self._add(Kind.LAYER_NORM, width, of(step.x), scalar=1e-5, weights=columns)
            case s.Join():
                first, *_ = (self._source(1) for _ in range(step.inputs))
                return self._add(Kind.JOIN, 0, **first)
            case s.Propagate():
                return self._add(Kind.PROPAGATE, width, scalar=step.kept)
            case s.Correct():
                return self._add(Kind.CORRECT, 0, of(step.x))
            case s.Beliefs():
                return self._add(Kind.BELIEFS, width)
        raise BackendUnavailable(f"it has no kernel for the step {type(step).__name__}; use onnxruntime-cpu")

    def _source(self, width: int, values: np.ndarray | None = None, dtype: Any = np.float32) -> dict[str, Any]:
        """A constant, or the item's next input."""
        if values is not None:
            return {"constant": np.ascontiguousarray(values, dtype), "rows": len(values)}
        self.inputs.append(width)
        return {"input": len(self.inputs) - 1}

    def _linear(self, x: _Call, layer: s.Layer, addends: Sequence[_Call], relu: bool, **runs: Any) -> _Call:
        if layer not in self.packed:
            precision = self.precision if layer.bulk else "fp32"
            shape = self.library.vector_lanes(), self.library.panel_width(VALUES_IN_A_WORD[precision])
            self.packed[layer] = pack_linear(layer.weight, layer.bias, precision, *shape)
        carry = bool(addends) and addends[0].round < x.round  # Its rows are the colours of a round earlier.
        settings = {"weights": self.packed[layer].header, "relu": relu, "flag": carry, **runs}
        return self._add(Kind.LINEAR, layer.weight.shape[-2], x, *addends, **settings)

    def _add(self, kind: Kind, width: int, *reads: _Call, **settings: Any) -> _Call:
        rounds = {Kind.PRODUCT: self._round, Kind.POOL: 0, Kind.POOL_NODES: 0, Kind.SPREAD: 0}
        own = rounds.get(kind, reads[0].round if reads else 0)
        self.calls.append(_Call(reads, {"kind": kind, "width": width, "input": -1, **settings}, own))
        return self.calls[-1]

    def table(self) -> np.ndarray:
        """A register is used again once its value is not needed."""
        last_use = {value: k for k, call in enumerate(self.calls) for value in (call, *call.reads)}
        table, register, free = np.zeros(len(self.calls), _CALL), dict[_Call, int](), list[int]()
        for k, call in enumerate(self.calls):
            register[call] = free.pop() if free else max(register.values(), default=-1) + 1
            free += [register[value] for value in dict.fromkeys((call, *call.reads)) if last_use[value] == k]
            places = zip(("out", "a", "b", "c"), [register[v] for v in (call, *call.reads)] + [-1] * 3, strict=False)
            for name, value in (call.settings | dict(places)).items():
                table[k][name] = value.ctypes.data if isinstance(value, np.ndarray) else value
        return table


class Machine:
    """Steps with their threads and working memory. It is safe under threads, runs without the GIL, and heeds Ctrl-C."""

    def __init__(
        self,
        library: ctypes.CDLL,
        steps: Sequence[s.Step],
        rows: int | Callable[[Sequence[np.ndarray]], int],
        precision: str,
        threads: int,
    ) -> None:
        program = _Program(library, steps, precision)
        table = program.table()
        self.library, self._widths, self._rows, self._width = library, program.inputs, rows, steps[-1].width
        self._arrays = program.calls, list(program.packed.values())  # The table points into them.
        registers, unit = int(table["out"].max()) + 1, precision != "fp32" and library.has_matrix_unit()
        main = threading.main_thread().ident
        self.handle = library.open_machine(table.ctypes.data, len(table), registers, threads, main, unit)
        if not self.handle:
            raise MemoryError
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, _close, library, self.handle, os.getpid()).atexit = False

    def __call__(self, items: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """Each item's inputs, as contiguous matrices of 32-bit values -> a row for each, which its answer starts."""
        places: list[int] = []
        for item in items:
            for x, width in zip(item, self._widths, strict=True):
                assert x.flags.c_contiguous and x.itemsize == 4 and x.shape[1] == (width or len(x))
                places += (x.ctypes.data, len(x))
        size = self._width * (self._rows if isinstance(self._rows, int) else max(map(self._rows, items), default=0))
        inputs, out = np.array(places, np.uint64), np.empty((len(items), size), np.float32)
        run = self.library.run_machine
        if not run(self.handle, inputs.ctypes.data, len(items), len(self._widths), out.ctypes.data, size):
            raise MemoryError("the item is too large for this machine's memory")
        return out

    @property
    def operations(self) -> int:
        """The multiplications and additions in all its matrix products so far, less those with 0 that it skipped."""
        return 2 * int(self.library.multiply_adds(self.handle))

    @property
    def seconds(self) -> float:
        return int(self.library.nanoseconds(self.handle)) / 1e9


def _close(library: ctypes.CDLL, handle: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of its threads, and would wait for them for ever.
        library.close_machine(handle)
