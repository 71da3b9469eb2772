"""A network as a list of kernel calls. It is made from the checkpoint on loading, and is never stored."""

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.native.packing import VALUES_IN_A_WORD, pack_linear, padded_rows
from graphkiln.runtime.tensors import Tensors

# As in kernels/machine.cpp.
Kind = IntEnum("Kind", "LOAD COLOUR REFINE LINEAR PRODUCT STANDARDISE POOL EDGES REDUCE LAYER_NORM", start=0)
_REDUCTIONS = {"max": 0, "sum": 1, "mean": 2}
_STEP = np.dtype(
    [(name, "i8") for name in ("kind", "out", "width", "a", "b", "c", "count", "mode", "relu", "flag")]
    + [("scalar", "f8"), ("first", "u8"), ("second", "u8")]
)


@dataclass(frozen=True, eq=False)
class Value:
    """A matrix, whose number of rows may depend on the item."""

    width: int


class Program:
    """The kernels check nothing, so every width and every weight's shape is checked here."""

    def __init__(self, library: ctypes.CDLL, weights: Mapping[str, np.ndarray], precision: str) -> None:
        self.library, self.precision, self._weights = library, precision, weights
        self._steps: list[tuple[Value, tuple[Value | None, ...], dict[str, Any]]] = []
        self._packed: dict[Any, tuple[np.ndarray, np.ndarray]] = {}
        self._inputs: list[int] = []

    def load(self, width: int) -> Value:
        """The item's next input, a float32 matrix."""
        self._inputs.append(width)
        return self._add(Kind.LOAD, width, count=len(self._inputs) - 1)

    def linear(
        self,
        name: str,
        x: Value,
        *addends: Value | None,
        relu: bool = False,
        bulk: bool = True,
        carry: bool = False,
        half: int | None = None,
    ) -> Value:
        """With `carry`, the first addend's rows are the colours of a round earlier. `half` reads half of the inputs."""
        weight = self._weight(f"{name}.weight", -1, x.width * (1 if half is None else 2))
        precision = self.precision if bulk else "fp32"
        if (name, half) not in self._packed:
            has_bias = f"{name}.bias" in self._weights and not half
            bias = self._weight(f"{name}.bias", len(weight)) if has_bias else np.zeros(len(weight))
            weight = weight if half is None else np.hsplit(weight, 2)[half]
            self._packed[name, half] = pack_linear(weight, bias, precision, self.library.panel_width())
        first, second = self._packed[name, half]
        _require_width(len(weight), addends)
        settings = {"count": x.width, "mode": VALUES_IN_A_WORD[precision], "relu": relu, "flag": carry}
        return self._add(Kind.LINEAR, len(weight), x, *addends, first=first, second=second, **settings)

    # On a graph's colour classes.

    def colour(self) -> None:
        """The item's next input is each pair's row of the one before, as int32."""
        self._inputs.append(0)
        self._add(Kind.COLOUR, 0, count=len(self._inputs) - 1)

    def product(self, left: Value, right: Value, scale: float) -> Value:
        """Refines the colours by one round; the result's rows are the new ones."""
        _require_width(left.width, [right])
        self._add(Kind.REFINE, 0)
        return self._add(Kind.PRODUCT, left.width, left, right, scalar=scale)

    def standardise(self, x: Value, epsilon: float, *, relu: bool = False) -> Value:
        return self._add(Kind.STANDARDISE, x.width, x, scalar=epsilon, relu=relu)

    def pool(self, x: Value, how: str, scale: float, *, diagonal: bool) -> Value:
        return self._add(Kind.POOL, x.width, x, mode=_REDUCTIONS[how], scalar=scale, flag=diagonal)

    # On a fixed factor graph.

    def edges(self, a: Value, from_a: np.ndarray, b: Value, from_b: np.ndarray) -> Value:
        """relu(a[from_a] + b[from_b])"""
        _require_width(a.width, [b])
        tables = {"first": from_a.astype(np.int32), "second": from_b.astype(np.int32)}
        return self._add(Kind.EDGES, a.width, a, b, count=len(from_a), **tables)

    def reduce(self, x: Value, how: str, sizes: Any, *addends: Value | None, scale: float = 1.0) -> Value:
        """The "max" or "sum" of each run of rows."""
        _require_width(x.width, addends)
        settings = {"first": np.cumsum([0, *sizes], dtype=np.int32), "mode": _REDUCTIONS[how], "scalar": scale}
        return self._add(Kind.REDUCE, x.width, x, *addends, count=len(sizes), **settings)

    def layer_norm(self, name: str, x: Value) -> Value:
        columns = padded_rows(*(self._weight(f"{name}.{part}", x.width) for part in ("bias", "weight")), 1.0)
        return self._add(Kind.LAYER_NORM, x.width, x, scalar=1e-5, second=columns)

    def compile(self, threads: int, rows: int, width: int) -> "Machine":
        """The last value, of this shape, is the answer. A register is used again once its value is not needed."""
        _require_width(width, [self._steps[-1][0]])
        last_use = {value: k for k, (out, reads, _) in enumerate(self._steps) for value in (out, *reads)}
        steps, arrays = np.zeros(len(self._steps), _STEP), []
        register: dict[Value | None, int] = {None: -1}
        free: list[int] = []
        for k, (out, reads, settings) in enumerate(self._steps):
            register[out] = free.pop() if free else max(register.values()) + 1
            free += [register[value] for value in dict.fromkeys((out, *reads)) if value and last_use[value] == k]
            places = dict(zip(("out", "a", "b", "c"), (register[v] for v in (out, *reads, *[None] * 3)), strict=False))
            for name, value in (settings | places).items():
                if isinstance(value, np.ndarray):
                    arrays.append(value)
                steps[k][name] = value.ctypes.data if isinstance(value, np.ndarray) else value
        return Machine(self.library, steps, arrays, self._inputs, rows * width, threads)

    def _add(self, kind: Kind, width: int, *reads: Value | None, **settings: Any) -> Value:
        self._steps.append((out := Value(width), reads, {"kind": kind, "width": width, **settings}))
        return out

    def _weight(self, name: str, *shape: int) -> np.ndarray:
        weight = self._weights.get(name, np.zeros(0))
        if not weight.size or weight.shape != tuple(len(weight) if size < 0 else size for size in shape):
            raise InputError(f"it does not describe the weight {name}; export the bundle again")
        return weight


def _require_width(width: int, values: Sequence[Value | None]) -> None:
    if any(value and value.width != width for value in values):
        raise InputError("its layers' widths do not fit together; export the bundle again")


class Machine:
    """A program with its threads and its working memory. It is safe under threads, and runs without the GIL."""

    def __init__(
        self, library: ctypes.CDLL, steps: np.ndarray, arrays: list[Any], inputs: list[int], size: int, threads: int
    ) -> None:
        self._library, self._arrays, self._widths, self._size = library, arrays, inputs, size
        self._handle = library.open_machine(steps.ctypes.data, len(steps), int(steps["out"].max()) + 1, threads)
        if not self._handle:
            raise MemoryError
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, _close, library, self._handle, os.getpid()).atexit = False

    def __call__(self, items: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """Each item's inputs, as contiguous matrices of 32-bit values -> (items, size)."""
        places: list[int] = []
        for item in items:
            for x, width in zip(item, self._widths, strict=True):
                assert x.flags.c_contiguous and x.strides[1] == 4 and x.shape[1] == (width or len(x))
                places += (x.ctypes.data, len(x))
        inputs, out = np.array(places, np.uint64), np.empty((len(items), self._size), np.float32)
        run = self._library.run_machine
        if not run(self._handle, inputs.ctypes.data, len(items), len(self._widths), out.ctypes.data, self._size):
            raise MemoryError("the item is too large for this machine's memory")
        return out

    @property
    def operations(self) -> int:
        """The multiplications and additions in all its matrix products so far."""
        return 2 * int(self._library.multiply_adds(self._handle))


@dataclass(frozen=True)
class Network:
    machine: Machine
    run: Callable[[Sequence[Tensors]], np.ndarray]

    def __call__(self, items: Sequence[Tensors]) -> np.ndarray:
        return self.run(items)


def _close(library: ctypes.CDLL, handle: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of its threads, and would wait for them for ever.
        library.close_machine(handle)
