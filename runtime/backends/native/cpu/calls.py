"""Translates a program into calls of the CPU kernels, operator by operator.

A transpose, a broadcast or a gather moves no values. It becomes a list of rows, through which the next call reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.document import numbered_axes
from graphkiln.runtime.program.functions import FUNCTIONS
from graphkiln.runtime.program.iterations import MaxProduct
from graphkiln.runtime.program.passes.colours import NODES, PAIRS, TABLES, Colours
from graphkiln.runtime.program.program import Program, in_order
from graphkiln.runtime.program.stored import content_key
from graphkiln.runtime.program.types import Axes, Declined, is_fixed, rows_of

# As in kernels/calls.h. Packed files hold these numbers, so a new one goes at the end.
Kind = IntEnum(
    "Kind",
    "INPUT CONSTANT DIAGONAL POSITION OUTPUT COLOURS DISTINCT FIRST_COLOURS SPREAD TAKE GROUP INDEX "
    "LINEAR POINTWISE LAYER_NORM PICK JOIN RESHAPE SCATTER REDUCE STANDARDISE PRODUCT DOT SOFTMAX MIX "
    "START PROPAGATE CORRECT SCORE",
    start=0,
)
_REDUCTIONS = {"max": 0, "sum": 1, "mean": 2}
_VALUES_IN_A_WORD = {"fp32": 1, "bf16": 2, "int8": 4}
_SHORT = 64  # A sum of so many rows may be taken in float32.
_JOIN_GRAPH = "variables", "states", "joint_states", "width", "arity", "joint_width", "joint_arity"


class Value(NamedTuple):
    """A call's result. With `through`, only the rows that this second call lists, in its order."""

    call: "Call"
    through: "Call | None" = None


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a kernel, which also stands for its result: rows of reals, or at width 0 a list of rows."""

    kind: Kind
    width: int
    values: tuple[Value, ...] = ()
    list: "Call | None" = None
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def reads(self) -> tuple["Call | None", ...]:
        """Seven operands: three values, the list through which each is read, and the call's own list."""
        absent = (None,) * (3 - len(self.values))
        return *(x.call for x in self.values), *absent, *(x.through for x in self.values), *absent, self.list


class Translation:
    """`tensors` and `sizes` name an item's inputs and its sizes, in the order in which the kernels get them."""

    def __init__(self, program: Program, tensors: Sequence[str], sizes: Sequence[str], precision: str) -> None:
        self.precision, self.uses, self.tensors, self.sizes = precision, program.uses, tensors, sizes
        self.layers: dict[Any, tuple[int, dict[str, Any]]] = {}
        self.values: dict[o.Op, Value] = {}
        self.spread, self.taken, self.groups = cache(self._spread), cache(self._taken), cache(self._groups)
        self.stored = cache(self._stored)
        self.inputs = [op for op in program.ops if type(op) is o.Input]
        # By the axis of a round's colours: its number, and a call that counts them.
        self.rounds: dict[str, tuple[int, Call]] = {}
        for op in (*self.inputs, *(op for op in program.ops if type(op) not in (o.Input, o.Outputs))):
            found = self._translate(op)
            self.values[op] = found if isinstance(found, Value) else Value(found)

    def described(self, results: Sequence[o.Op]) -> dict[str, Any]:
        """The calls and layers that compute `results`, as kernels/calls.h and kernels/weights.h read them."""
        answers = [Call(Kind.OUTPUT, 0, (self.values[op],)) for op in results]
        calls = in_order(answers, lambda call: filter(None, call.reads))
        places = {None: -1} | {call: k for k, call in enumerate(calls)}
        return {
            "calls": [
                {"kind": call.kind, "width": call.width, "reads": [places[x] for x in call.reads], **call.settings}
                for call in calls
            ],
            "layers": [layer for _, layer in self.layers.values()],
        }

    def whole(self, op: o.Op) -> Call:
        """A call that stores the operator's value row by row, so that no list is needed to read it."""
        return self.stored(self.values[op])

    def _translate(self, op: o.Op) -> Call | Value:
        def call(kind: Kind, *values: o.Op | Call | None, list: Call | None = None, **settings: Any) -> Call:
            read = tuple(Value(x) if isinstance(x, Call) else self.values[x] for x in values if x)
            return Call(kind, width, read, list, settings)

        whole, width = self.whole, op.width if op.type.indexes is None else 0
        match op:
            case Colours():
                settings = {"mode": TABLES.index(op.table), "number": op.round, "axes": self._axes(NODES)}
                table = Call(Kind.COLOURS, width, (), None if op.round < 0 else self._first_colours, settings)
                self.rounds.setdefault(f"rows{op.round}", (op.round, table))
                return table
            case o.Input():
                return call(Kind.INPUT, number=1 + self.tensors.index(op.tensor))
            case o.Constant():
                return call(Kind.CONSTANT, reals=op.values) if width else call(Kind.CONSTANT, wholes=op.values)
            case o.Diagonal():
                return call(Kind.DIAGONAL, axes=self._axes(op.axes))
            case o.Position():
                return call(Kind.POSITION, axes=self._axes(op.axes))
            case o.Index():
                before = whole(op.within) if op.within else None
                return call(Kind.INDEX, op.x, list=before, axes=self._axes(op.type.indexes or ()))
            case o.Dot():
                return call(Kind.DOT, op.a, op.b)
            case o.Softmax():
                return call(Kind.SOFTMAX, op.x, list=self._kept(op.x.axes, op.keep))
            case o.Mix():
                which = np.arange(op.width, dtype=np.int32) // (op.width // op.a.width)
                return call(Kind.MIX, op.a, op.x, list=self._kept(op.x.axes, op.keep), wholes=which)
            case o.Linear():
                number, by = self._layer(op.whole_weight, op.bias, bulk=op.bulk), whole(op.by) if op.by else None
                return call(Kind.LINEAR, whole(op.x), *op.addends, list=by, number=number, relu=op.relu)
            case o.Pointwise():
                function, full = list(FUNCTIONS).index(op.function), [x.axes for x in op.xs].index(op.axes)
                return self._fused(op) or call(Kind.POINTWISE, *op.xs, mode=function, number=full)
            case o.LayerNorm():
                columns = np.stack([op.bias, op.weight, np.ones_like(op.bias)])
                return call(Kind.LAYER_NORM, whole(op.x), scalar=op.epsilon, reals=columns)
            case o.Pick():
                return call(Kind.PICK, op.x, **({"wholes": op.columns} if op.start is None else {"number": op.start}))
            case o.Join():
                joined, *rest = map(self.values.__getitem__, op.xs)
                for value in rest:
                    joined = Value(Call(Kind.JOIN, joined.call.width + value.call.width, (joined, value)))
                return joined
            case o.Spread():
                return self._through(op.x, self.spread(op.to, op.follows))
            case o.Gather(x=o.Product()) if self.uses[op.x] == 1:  # Only the pairs that are wanted.
                return replace(self.values[op.x].call, list=whole(op.index))
            case o.Gather():
                return self._through(op.x, whole(op.index))
            case o.Reshape():
                return call(Kind.RESHAPE, whole(op.x))
            case o.Scatter():
                groups, empty = self.groups(whole(op.index), op.axes), op.empty if op.how == "max" else 0
                return call(Kind.SCATTER, whole(op.x), list=groups, mode=_REDUCTIONS[op.how], scalar=empty)
            case o.Reduce():
                over = tuple(op.x.axes[k] for k in o.over(op.x, op.keep))
                short = is_fixed(over) and rows_of(over) <= _SHORT and op.how != "mean" and not op.counts
                kept = self._kept(op.x.axes, op.keep) if op.keep or short else None
                kind, x = (Kind.SCATTER, whole(op.x)) if short else (Kind.REDUCE, op.x)
                return call(kind, x, op.counts, list=kept, mode=_REDUCTIONS[op.how])
            case o.Standardise():
                return call(Kind.STANDARDISE, whole(op.x), op.counts, scalar=op.epsilon)
            case o.Product():
                return call(Kind.PRODUCT, op.a, op.b, scalar=op.scale, axes=self._axes(op.axes))
            case MaxProduct():
                return self._max_product(op)
        raise Declined(op.name, op.place)

    @cached_property
    def _first_colours(self) -> Call:
        if "index0" in self.tensors:
            return Call(Kind.INPUT, 0, settings={"number": 1 + self.tensors.index("index0")})
        numbers = None
        for op in (op for op in self.inputs if op.axes in (NODES, PAIRS)):
            value = self.values[op] if op.axes == PAIRS else self._through(op, self.spread(PAIRS, (0,)))
            numbers = Call(Kind.DISTINCT, 0, (value,), numbers)
        numbers = numbers or self.spread(PAIRS, ())
        return Call(Kind.FIRST_COLOURS, 0, (), numbers, {"axes": self._axes(NODES)})

    def _kept(self, axes: Axes, keep: tuple[int, ...]) -> Call:
        return self.groups(self.spread(axes, keep), tuple(axes[k] for k in keep))

    def _fused(self, op: o.Pointwise) -> Call | None:
        """Fuse a ReLU or an addition into the call before it, if nothing else reads that call's result."""
        for x, other in zip(op.xs, op.xs[::-1], strict=True):
            before = self.values[x].call
            if self.uses[x] > 1 or x.type != op.type or isinstance(x, o.Spread | o.Gather | o.Join):
                continue
            if op.function == "relu" and before.kind in (Kind.POINTWISE, Kind.STANDARDISE, Kind.LAYER_NORM):
                return replace(before, settings=before.settings | {"relu": True})
            if (
                op.function == "add"
                and before.kind in (Kind.SCATTER, Kind.MIX)
                and len(before.values) < 3
                and other.width == op.width
            ):
                return replace(before, values=(*before.values, self.values[other]))
        return None

    def _max_product(self, op: MaxProduct) -> Call:
        """Each call reads the one before it, since the messages are kept from call to call."""

        def layer(x: Call, name: str, *addends: Call, bias: Any = None, bulk: bool = False, relu: bool = False) -> Call:
            weight, bias = op.weight(f"{name}.weight"), op.weight(f"{name}.bias") if bias is None else bias
            settings = {"number": self._layer(weight, bias, bulk=bulk), "relu": relu}
            return Call(Kind.LINEAR, len(weight), tuple(map(Value, (x, *addends))), None, settings)

        wanted = [*(1 + self.tensors.index(name) for name in op.INPUTS[:-1]), *self._axes(_JOIN_GRAPH)]
        state, context = (
            Call(Kind.START, 0, settings={"wholes": np.array(wanted, np.int32)}),
            layer(self.whole(op.inputs[-1]), "context"),
        )
        kept = (1 + np.tanh(float(op.weight("joint_damping")) / 2)) / 2
        for t in range(op.rounds):
            x = Call(Kind.PROPAGATE, op.weight("read.weight").shape[1], (Value(state),), None, {"scalar": kept})
            x = layer(x, "read", context, bias=op.weight("clock") * (t / op.rounds - 0.5), bulk=True, relu=True)
            state = Call(Kind.CORRECT, 0, (Value(layer(layer(x, "mlp.0", bulk=True, relu=True), "mlp.1")),))
        return Call(Kind.SCORE, 1, (Value(state),))

    def _layer(self, weight: np.ndarray, bias: np.ndarray, *, bulk: bool) -> int:
        """The layer's number. A layer that runs several times is stored once."""
        own = {
            "weight": weight,
            "bias": bias.astype(np.float32),
            "precision": _VALUES_IN_A_WORD[self.precision] if bulk else 1,
        }
        own |= {"outputs": weight.shape[-2], "inputs": weight.shape[-1]}
        key = content_key(weight), content_key(bias), own["precision"]
        return self.layers.setdefault(key, (len(self.layers), own))[0]

    def _axes(self, axes: Axes) -> np.ndarray:
        """The axes as numbers. The item's sizes are numbered first, and then each round's count of colours."""
        rounds = {max(0, t): axis for axis, (t, _) in self.rounds.items()}
        return numbered_axes(axes, [*self.sizes, *(rounds.get(t, "") for t in range(1 + max(rounds, default=0)))])

    def _through(self, x: o.Op, index: Call) -> Value:
        call, earlier = self.values[x]
        return Value(call, self.taken(earlier, index) if earlier else index)

    def _stored(self, value: Value) -> Call:
        if not value.through:
            return value.call
        return Call(Kind.PICK, value.call.width, (value,)) if value.call.width else self.taken(*value)

    def _spread(self, axes: Axes, follows: tuple[int, ...]) -> Call:
        counted = next((self.rounds[axis][1] for axis in axes if axis in self.rounds), None)  # It must come first.
        return Call(Kind.SPREAD, 0, (), counted, {"axes": self._axes(axes), "wholes": np.array(follows, np.int32)})

    def _taken(self, rows: Call, at: Call) -> Call:
        return Call(Kind.TAKE, 0, (Value(rows),), at)

    def _groups(self, index: Call, axes: Axes) -> Call:
        return Call(Kind.GROUP, 0, (), index, {"axes": self._axes(axes)})
