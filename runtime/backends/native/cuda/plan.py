"""Translates a program for one capacity, operator by operator. It needs neither Triton nor a GPU.

A linear layer, a product, a norm or a long reduction becomes a launch. Any other operator becomes a reads.Read, which
the kernel that needs it works out. MaxProduct is declined, and so is a scatter whose index a layer computes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from graphkiln.runtime.backends.native.cuda import layers
from graphkiln.runtime.backends.native.cuda.launch import OUTPUT, Pointer, wide
from graphkiln.runtime.backends.native.cuda.launches import Launches, Target
from graphkiln.runtime.backends.native.cuda.packing import Capacity, starts_of
from graphkiln.runtime.backends.native.cuda.reads import Read, Term
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Axes, Declined, Type, is_fixed, rows_of

_LARGEST_TREE = 48
_SHORT = 16  # Rows that are reduced one after another.
_ONE = Read("number", number=1.0)


class Plan(Launches):
    def __init__(self, target: Target, capacity: Capacity) -> None:
        super().__init__(target, capacity)
        self.program, self.precision = target.program, target.precision
        self.reads: dict[o.Op, Read] = {}
        self.pending: dict[o.Op, Any] = {}  # Launches that are put off, since their reader may include them.
        self.low = _kept_in_bf16(self.program.ops) if self.precision == "bf16" else set()
        self.homes = self._homes()
        head = layers.head_of(self.program)
        for op in self.program.ops:
            if op not in head and not isinstance(op, o.Outputs):
                self._translate(op)
        if head:
            layers.read_out(self, head)
        else:
            for op, start in zip(self.program.results, starts_of(self.program, capacity), strict=False):
                self.fill(op, self.read(op), replace(OUTPUT.column(start), stride=op.width))
        self.launches, self.scratch = self.memory.laid_out([launch.with_sources() for launch in self.launches])

    def read(self, op: o.Op) -> Read:
        if launch := self.pending.pop(op, None):
            launch()
        return self.reads[op]

    def stored(self, op: o.Op, *, padded: bool = True) -> Pointer:
        """The matrix that stores the value. If `padded`, it holds zeros from its width up to a multiple of 16."""
        read, start = self.read(op), 0
        if read.kind == "slice" and read.number % 16 == 0 and not (padded and op.width % 16):
            read, start = read.a, int(read.number)
        if read.kind != "stored":
            self.fill(op, self.reads[op], self.result(op))
            read, start = self.reads[op], 0
        return Pointer.column(read.source, start)

    def result(self, op: o.Op) -> Pointer:
        """Where the value is to be written. From now on it is read from there."""
        out = self.homes.get(op) or self.memory.matrix(op.axes, wide(op.width), "bf16" if op in self.low else "fp32")
        self.reads[op] = Read("stored", source=out, slot=self.packing.slot(op.axes), width=wide(op.width))
        return out

    def side_by_side(self, x: o.Op) -> tuple[Pointer, list[o.Op]]:
        """A layer's input as one matrix, and its parts, each of which starts at a multiple of 16."""
        if not isinstance(x, o.Join) or not (out := self.homes.get((x, 0))):
            return self.stored(x), [x]
        for k, part in enumerate(x.xs):
            if (own := self.homes[x, k]) == self.homes.get(part):
                if self.read(part).source != own:
                    self.fill(part, self.reads[part], self.result(part))
            else:
                self.fill(part, self.read(part), own)
        return out, list(x.xs)

    def _homes(self) -> dict[Any, Pointer]:
        """Places for values that a layer reads joined. They are written side by side, so the join copies nothing."""
        homes: dict[Any, Pointer] = {}
        for op in self.program.ops:
            if isinstance(op, o.Linear) and isinstance(op.x, o.Join) and self.program.uses[op.x] == 1 == op.groups:
                starts = np.cumsum([0, *(wide(part.width) for part in op.x.xs)]).tolist()
                out = self.memory.matrix(op.axes, starts[-1], "bf16" if op.x in self.low else "fp32")
                for k, part in enumerate(op.x.xs):
                    homes[op.x, k] = out.column(starts[k])
                    if (part in self.low) == (op.x in self.low):
                        homes.setdefault(part, homes[op.x, k])
        return homes

    def _translate(self, op: o.Op) -> None:
        match op:
            case o.Linear(by=None):
                layers.add(self, op)
            case o.Product():
                a, b = (self.stored(x, padded=False) for x in (op.a, op.b))
                self.product(op, a, b, self.result(op))
            case o.LayerNorm():
                gain, bias = (self.constant((op, k), x.copy) for k, x in enumerate((op.weight, op.bias)))
                self.fill(op, self.read(op.x), self.result(op), Read("norm", gain, bias, number=op.epsilon))
            case o.Standardise():
                self.pending[op] = lambda into=op, relu=False: self._standardise(op, into, relu=relu)
            case o.Pointwise(function="relu", xs=[o.Standardise() as x]) if self.program.uses[x] == 1:
                self.pending.pop(x)(op, relu=True)
            case o.Reduce(keep=()) if not is_fixed(op.x.axes) or rows_of(op.x.axes) > _SHORT:
                constants = {"X": self._cheap(op.x), "COUNTS": self._counts(op), "HOW": op.how, "WIDTH": op.x.width}
                self.over_rows("reduce", op, self.result(op), constants)
            case o.Join() if (op, 0) in self.homes:
                self.pending[op] = lambda: self.reads.__setitem__(op, self._tree(op))
            case _:
                self.reads[op] = read = self._tree(op)
                again = self.program.uses[op] > 1 and not read.is_of_the_input
                costly = read.has_a_loop or isinstance(op, o.Pointwise)
                if op.type.indexes is None and ((again and costly) or len(read.kinds) > _LARGEST_TREE):
                    self.stored(op)

    def _standardise(self, op: o.Standardise, into: o.Op, *, relu: bool) -> None:
        constants = {"X": self._cheap(op.x), "COUNTS": self._counts(op), "EPSILON": float(op.epsilon), "RELU": relu}
        self.over_rows("standardise", op, self.result(into), constants)

    def _counts(self, op: o.Reduce | o.Standardise) -> Read:
        return self._cheap(op.counts) if op.counts else _ONE

    def _cheap(self, op: o.Op) -> Read:
        """A read with no loop in it, for a kernel that reads each row many times."""
        if self.read(op).has_a_loop:
            self.stored(op)
        return self.reads[op]

    def on_rows_of(self, op: o.Op, x: o.Op) -> Read:
        """A read of x, broadcast to the rows and channels of `op`."""
        read = self.read(x) if x.axes == op.axes else self._moved(x, op.axes, ())
        return read if x.width == op.width or read.kind == "number" else Read("one channel", read)

    def _tree(self, op: o.Op) -> Read:
        match op:
            case o.Input():
                read = self._input(op.tensor, op.type, "real" if op.type.indexes is None else "")
                return read if op.type.indexes is None else Read("index", read, slot=self.packing.slot(op.type.indexes))
            case o.Constant() if op.values.shape == (1,) and op.type.indexes is None:
                return Read("number", number=op.values.item())
            case o.Constant():
                return self.constant(op, lambda: op.values.reshape(-1, op.width) if op.axes else op.values)
            case o.Diagonal():
                return Read("diagonal", lengths=self.lengths(op.axes[:1]))
            case o.Position():
                return Read("position")
            case o.Index():
                before = self.read(op.within) if op.within else None
                return Read("whole", self._cheap(op.x), before, lengths=self.lengths((op.along,)))
            case o.Dot():
                return Read("dot", self._cheap(op.a), self._cheap(op.b), width=op.width, number=op.a.width // op.width)
            case o.Pointwise():
                a, b, c, *_ = *(self.on_rows_of(op, x) for x in op.xs), None, None
                return Read(("unary", "binary", "where")[len(op.xs) - 1], a, b, c, how=op.function)
            case o.Pick():
                if op.start is not None:
                    return Read("slice", self.read(op.x), number=op.start)
                return Read("pick", self.read(op.x), self.constant(op, op.columns.copy))
            case o.Join():
                *first, last = op.xs
                return reduce(
                    lambda later, x: Read("join", self.read(x), later, width=x.width), first[::-1], self.read(last)
                )
            case o.Spread():
                return self._moved(op.x, op.to, op.follows)
            case o.Gather():
                return Read("gather", self._cheap(op.x), self.read(op.index))
            case o.Reshape():
                return Read("reshape", self._cheap(op.x), width=op.width, number=op.x.width)
            case o.Reduce():
                over = o.over(op.x, op.keep)
                lengths = self.lengths(tuple(op.x.axes[k] for k in over))
                terms, more = (self._terms(op.x.axes, own) for own in (op.keep, over))
                sizes: dict[str, Any] = {"width": op.x.width, "terms": terms, "more_terms": more, "lengths": lengths}
                return Read("fold", self._cheap(op.x), self._counts(op), how=op.how, **sizes)
            case o.Scatter():
                empty = op.empty if op.how == "max" else 0.0
                return Read("scatter", self._cheap(op.x), *self._groups(op), number=empty, how=op.how)
            case o.Linear(by=o.Op() as by):
                stack = self.constant(op, lambda: np.dstack([op.weight, op.bias]).swapaxes(1, 2).reshape(-1, op.width))
                read = Read("stack", self._cheap(op.x), self.read(by), stack, width=op.x.width)
                read = reduce(lambda a, x: Read("binary", a, self.on_rows_of(op, x), how="add"), op.addends, read)
                return Read("unary", read, how="relu") if op.relu else read
        raise Declined(op.name, op.place)

    def _input(self, name: str, kind: Type, how: str) -> Read:
        place = self.packing.input(name, kind)
        return Read(
            "input",
            slot=self.packing.slot(kind.axes),
            width=kind.width,
            number=len(self.packing.slots) + place,
            how=how,
        )

    def _moved(self, x: o.Op, to: Axes, follows: Sequence[int]) -> Read:
        if (read := self._cheap(x)).kind in ("number", "row"):
            return read
        own = self.lengths(to)
        return Read(
            "moved",
            read,
            terms=[Term(own[k + 1 :], own[k : k + 1], self.lengths(x.axes[j + 1 :])) for j, k in enumerate(follows)],
        )

    def _terms(self, axes: Axes, chosen: Sequence[int]) -> list[Term]:
        """The terms that turn a row index over the `chosen` axes into their part of a row index over all `axes`."""
        own = self.lengths(axes)
        return [Term([own[later] for later in chosen[j + 1 :]], [own[k]], own[k + 1 :]) for j, k in enumerate(chosen)]

    def _groups(self, op: o.Scatter) -> tuple[Read, Read]:
        if isinstance(index := op.index, o.Constant):
            tables = groups(index.values, rows_of(op.axes))
            spans, members = (self.constant((index, k), table.copy) for k, table in enumerate(tables))
        elif not any(isinstance(x, o.Linear) for x in Program(index).ops):  # The host works it out.
            name = self.packing.grouped.setdefault(index, f"index {len(self.packing.grouped)}")
            kinds = {"spans": Type(op.axes, 2), "members": Type(index.axes)}
            spans, members = (self._input(f"{part} of {name}", kind, "") for part, kind in kinds.items())
        else:
            raise Declined("a scatter by an index that a layer computes", op.place)
        return spans, members


def groups(index: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's start and length among the rows, which are listed by group."""
    lengths = np.bincount(index.ravel(), minlength=count)
    spans = np.column_stack([lengths.cumsum() - lengths, lengths])
    return spans.astype(np.int32), index.ravel().argsort(kind="stable").astype(np.int32)[:, None]


def _kept_in_bf16(ops: Sequence[o.Op]) -> set[o.Op]:
    """The values on pairs that bulk layers and products read and write.

    An FGNN's values stay in fp32, since its sums run through all layers.
    """
    pairs, low = {op.axes for op in ops if isinstance(op, o.Product)}, set[o.Op]()
    for op in reversed(ops):
        bulk = isinstance(op, o.Product) or (isinstance(op, o.Linear) and op.bulk)
        if op.axes in pairs and (bulk or (op in low and not isinstance(op, o.Linear))):
            low |= {op, *op.operands}
    for op in ops:  # These follow their operand, so that a pool reads all its blocks in one precision.
        if isinstance(op, o.Standardise | o.Pointwise) and op.operands[0] in low and op.axes in pairs:
            low.add(op)
    return low
