"""A list of steps as calls of the CPU kernels. It is made from the checkpoint on loading, and is never stored."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cpu.packing import VALUES_IN_A_WORD, pack_linear, padded_rows
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.tasks import steps as s

# As in kernels/machine.cpp.
Kind = IntEnum("Kind", "LOAD COLOUR REFINE LINEAR PRODUCT STANDARDISE POOL EDGES REDUCE LAYER_NORM", start=0)
_REDUCTIONS = {"max": 0, "sum": 1, "mean": 2}
_CALL = np.dtype(
    [(name, "i8") for name in ("kind", "out", "width", "a", "b", "c", "count", "mode", "relu", "flag")]
    + [("scalar", "f8"), ("first", "u8"), ("second", "u8")]
)


@dataclass(frozen=True, eq=False)
class _Call:
    """It stands for its result. On a graph, a row of that is a colour class of the round `round`."""

    reads: tuple["_Call", ...]
    settings: dict[str, Any]
    round: int


class _Program:
    def __init__(self, steps: Sequence[s.Step], precision: str, panel: int) -> None:
        self.precision, self.panel = precision, panel
        self.calls: list[_Call] = []
        self.inputs: list[int] = []  # Their widths; 0 for the colours.
        self._results: dict[s.Step, Any] = {}  # A call; for a Twin, two.
        self._packed: dict[s.Layer, tuple[np.ndarray, np.ndarray]] = {}
        self._round = 0
        for step in steps:
            self._results[step] = self._translate(step)

    def _translate(self, step: s.Step) -> Any:
        of, width = self._results.__getitem__, step.width
        match step:
            case s.Load():
                return self._load(Kind.LOAD, width)
            case s.Pairs():
                table = self._load(Kind.LOAD, width)
                self._load(Kind.COLOUR, 0)
                return table
            case s.Linear():
                addends = list(map(of, step.addends))
                for k, (x, layer) in enumerate(zip(step.inputs, step.layers, strict=True), start=1):
                    addends = [self._linear(of(x), layer, addends, step.relu and k == len(step.inputs))]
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
                mode = _REDUCTIONS[step.how]
                return self._add(Kind.POOL, width, of(step.x), mode=mode, scalar=step.scale, flag=step.diagonal)
            case s.Edges():
                tables = {"first": step.from_a.astype(np.int32), "second": step.from_b.astype(np.int32)}
                return self._add(Kind.EDGES, width, of(step.a), of(step.b), count=len(step.from_a), **tables)
            case s.Reduce():
                runs = {"first": np.cumsum([0, *step.sizes], dtype=np.int32), "count": len(step.sizes)}
                reads = map(of, (step.x, *step.addends))
                return self._add(Kind.REDUCE, width, *reads, mode=_REDUCTIONS[step.how], scalar=step.scale, **runs)
            case s.LayerNorm():
                columns = padded_rows(step.bias, step.weight, 1.0)
                return self._add(Kind.LAYER_NORM, width, of(step.x), scalar=1e-5, second=columns)
        raise BackendUnavailable(f"it has no kernel for the step {type(step).__name__}; use onnxruntime-cpu")

    def _load(self, kind: Kind, width: int) -> _Call:
        self.inputs.append(width)
        return self._add(kind, width, count=len(self.inputs) - 1)

    def _linear(self, x: _Call, layer: s.Layer, addends: Sequence[_Call], relu: bool) -> _Call:
        (outputs, inputs), precision = layer.weight.shape, self.precision if layer.bulk else "fp32"
        if layer not in self._packed:
            bias = np.zeros(outputs) if layer.bias is None else layer.bias
            self._packed[layer] = pack_linear(layer.weight, bias, precision, self.panel)
        first, second = self._packed[layer]
        carry = bool(addends) and addends[0].round < x.round  # Its rows are the colours of a round earlier.
        settings = {"count": inputs, "mode": VALUES_IN_A_WORD[precision], "relu": relu, "flag": carry}
        return self._add(Kind.LINEAR, outputs, x, *addends, first=first, second=second, **settings)

    def _add(self, kind: Kind, width: int, *reads: _Call, **settings: Any) -> _Call:
        rounds = {Kind.PRODUCT: self._round, Kind.POOL: 0}
        own = rounds.get(kind, reads[0].round if reads else 0)
        self.calls.append(_Call(reads, {"kind": kind, "width": width, **settings}, own))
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
    """Steps with their threads and their working memory. It is safe under threads, and runs without the GIL."""

    def __init__(self, library: ctypes.CDLL, steps: Sequence[s.Step], rows: int, precision: str, threads: int) -> None:
        program = _Program(steps, precision, library.panel_width())
        table = program.table()
        self.library, self._widths, self._size = library, program.inputs, rows * steps[-1].width
        self._arrays = [call.settings for call in program.calls]  # The table points into them.
        self.handle = library.open_machine(table.ctypes.data, len(table), int(table["out"].max()) + 1, threads)
        if not self.handle:
            raise MemoryError
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, _close, library, self.handle, os.getpid()).atexit = False

    def __call__(self, items: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """Each item's inputs, as contiguous matrices of 32-bit values -> (items, size)."""
        places: list[int] = []
        for item in items:
            for x, width in zip(item, self._widths, strict=True):
                assert x.flags.c_contiguous and x.strides[1] == 4 and x.shape[1] == (width or len(x))
                places += (x.ctypes.data, len(x))
        inputs, out = np.array(places, np.uint64), np.empty((len(items), self._size), np.float32)
        run = self.library.run_machine
        if not run(self.handle, inputs.ctypes.data, len(items), len(self._widths), out.ctypes.data, self._size):
            raise MemoryError("the item is too large for this machine's memory")
        return out

    @property
    def operations(self) -> int:
        """The multiplications and additions in all its matrix products so far."""
        return 2 * int(self.library.multiply_adds(self.handle))

    @property
    def seconds(self) -> float:
        return int(self.library.nanoseconds(self.handle)) / 1e9


def _close(library: ctypes.CDLL, handle: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of its threads, and would wait for them for ever.
        library.close_machine(handle)
