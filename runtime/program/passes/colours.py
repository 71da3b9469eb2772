"""Computes a value on pairs of nodes once for each class of like pairs, and not once for each pair.

The classes are the colours of the 2-FWL test, which refines them in rounds. Two pairs with the same colour after t
rounds have the same value, whatever the weights, if that value takes at most t rounds to make. Work on each row by
itself takes no round. These take one: a matrix product, an attention over a third node, and a step from a matrix's row
or diagonal to its node. Any other value stays dense, with a row for each pair, and so does all that depends on it. For
message passing, the idea is in Sourek et al., ICLR 2021.

The classes of round 0 depend on the input:

- A graph comes as `table` and a symmetric `index0`, so its classes are the rows of `table`. No row is both on the
  diagonal and off it.
- With distances, hardly any two pairs are alike. The classes are then the unordered pairs, and no round follows.
- For any other input, pairs differ by all that the inputs say of (i, j), of (j, i), of i and of j.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import Type

NODES, PAIRS, TRIPLES, UNORDERED = ("nodes",), ("nodes",) * 2, ("nodes",) * 3, "unordered"
Table = Literal["class", "pair", "row", "column", "parent", "transposed", "graph", "size", "first", "second"]
TABLES = get_args(Table)


@dataclass(frozen=True, eq=False, repr=False)
class Colours(o.Input):
    """A table that the backend works out for a round, or for round -1 of the unordered pairs.

    class:        each pair's class.
    pair:         one pair (i, j) of each class; `row` is its i, and `column` its j.
    parent:       the class that it was part of a round earlier; `transposed` is the class of (j, i), and `graph` is 0.
    size:         how many pairs each class has on the diagonal, and how many off it.
    first:        for each class and each node k, the pair (i, k); `second` is the pair (k, j).
    """

    table: Table
    round: int


def on_colours(program: Program, most_rounds: int = 1000) -> Program:
    """Rewrite the program on colour classes. With 0 rounds, only the unordered pairs are used as classes."""
    inputs = {op.tensor for op in program.ops if isinstance(op, o.Input)}
    distances, indexed = "distance" in inputs, "index0" in inputs
    if not distances and not most_rounds:
        return program
    classes = _Classes(unordered=distances, indexed=indexed or distances, most_rounds=0 if distances else most_rounds)
    for op in program.ops:
        classes.add(op)
    return Program(classes.dense(program.output), tuple(map(classes.block, program.blocks)))


def is_worth_colouring(program: Program) -> bool:
    """Whether colouring pays, for inputs that come without classes.

    A round takes n cubed steps, so the network must take that many too.
    """
    return any(op.axes == TRIPLES or (isinstance(op, o.Product) and op.axes == PAIRS) for op in program.ops)


class _Classes:
    def __init__(self, *, unordered: bool, indexed: bool, most_rounds: int) -> None:
        self.unordered, self.indexed, self.most_rounds = unordered, indexed, most_rounds
        self.first = int(indexed)  # The first round that has all tables.
        self.rounds: dict[o.Op, float] = {}  # The rounds that each value takes; infinite if it stays dense.
        self.new: dict[o.Op, o.Op] = {}  # Each value's replacement: on its round's classes, if it can be.
        # For a value on triples: the axes that a softmax or a reduction ran along.
        self.thirds: dict[o.Op, set[int]] = {}
        self.table, self.dense, self.at = cache(self._table), cache(self._dense), cache(self._at)
        self.with_a_third = cache(self._with_a_third)

    def add(self, op: o.Op) -> None:
        self.thirds[op] = set().union(*(self.thirds[x] for x in op.operands if x.axes == TRIPLES))
        if isinstance(op, o.Spread) and op.x.axes == op.to == TRIPLES:
            self.thirds[op] = {op.follows[k] for k in self.thirds[op]}
        elif isinstance(op, o.Softmax | o.Mix | o.Reduce):
            self.thirds[op] |= {0, 1, 2}.difference(op.keep)
        self.rounds[op] = t = self._rounds(op)
        is_pool = not op.axes and any(x.axes == PAIRS for x in op.operands)
        if self._is_classed(op):
            self.new[op] = self._on_classes(op, int(t))
        elif isinstance(op, o.Reduce) and is_pool and (t := self._latest(op, self.first)) <= self.most_rounds:
            counts = self._counts(op.counts, int(t)) if op.counts or op.how != "max" else None
            self.new[op] = op.changed(x=self.at(op.x, int(t)), counts=counts)
        else:
            self.new[op] = op.reading(self.dense)

    def block(self, op: o.Op) -> o.Op:
        return self.dense(op) if self.unordered else self.new[op]

    def _is_classed(self, op: o.Op) -> bool:
        return op.axes == PAIRS and self.rounds[op] <= self.most_rounds

    def _latest(self, op: o.Op, least: int = 0) -> float:
        return max([least, *(self.rounds[x] for x in op.operands)])

    def _rounds(self, op: o.Op) -> float:
        if not op.axes:
            return 0
        match op:
            case o.Input(tensor="distance") | o.Gather(index=o.Input(tensor="index0")):
                return 0
            case o.Input() if not self.indexed and op.axes in (NODES, PAIRS):
                return 0
            case o.Pointwise() | o.LayerNorm() | o.Pick() | o.Join() | o.Dot() | o.Linear(by=None):
                return self._latest(op)
            case o.Diagonal(axis="nodes") | o.Standardise() if op.axes != TRIPLES:
                return self._latest(op, self.first)
            case o.Product():
                return self._latest(op) + 1
            case o.Spread() | o.Reduce() | o.Mix() if (op.x.axes, op.axes) == (PAIRS, NODES):
                return self._latest(op) + 1
            case o.Reduce() | o.Mix() if (op.x.axes, op.axes) == (TRIPLES, PAIRS) and len(self.thirds[op]) == 1:
                return self._latest(op) + 1
            case o.Softmax() if op.axes == TRIPLES:
                return self._latest(op)
            case o.Spread() if op.axes in (NODES, PAIRS, TRIPLES) and op.name != "on_diagonal":
                return self._latest(op, self.first)
        return math.inf

    def _on_classes(self, op: o.Op, t: int) -> o.Op:
        match op:
            case o.Input():
                return o.Gather(op, self.table("pair", t))
            case o.Gather() if self.unordered:
                return op.changed(x=self.dense(op.x), index=o.Gather(op.index, self.table("pair", t)))
            case o.Gather():
                return self.dense(op.x)
            case o.Reduce() | o.Mix():
                roles = "".join("ij"[op.keep.index(k)] if k in op.keep else "k" for k in range(3))
                return self._over_the_third(op, roles, t)
            case o.Diagonal():
                return self.at(op, t)
            case o.Product():
                a, b = (o.Gather(self.at(x, t - 1), self.table("class", t - 1), place=op.place) for x in (op.a, op.b))
                return o.Gather(op.changed(a=a, b=b), self.table("pair", t), place=op.place)
            case o.Spread(follows=(0, 1)):
                return self.at(op.x, t)
            case o.Spread(follows=(1, 0)):
                return o.Gather(self.at(op.x, t), self.table("transposed", t), place=op.place)
            case o.Spread():
                name = ("row", "column")[op.follows[0]] if op.follows else "graph"
                return o.Gather(self.dense(op.x), self.table(name, t), place=op.place)
            case o.Standardise():
                return op.changed(x=self.at(op.x, t), counts=self._counts(op.counts, t))
        return op.reading(lambda x: self.at(x, t) if x.axes else self.dense(x))

    def _with_a_third(self, op: o.Op, roles: str, t: int) -> o.Op:
        """A value on triples, for a pair (i, j) of each class and every node k. `roles` names each axis i, j or k."""
        if not op.axes:
            return self.dense(op)
        if not isinstance(op, o.Spread):
            return self._over_the_third(op, roles, t)
        own = "".join(roles[k] for k in op.follows)
        if op.x.axes == TRIPLES:
            return self.with_a_third(op.x, own, t)
        pair = "ij" if "k" not in own else "kj" if "j" in own else "ik"
        x: Any = op.changed(x=self.dense(op.x), to=PAIRS, follows=tuple(map(pair.index, own)))
        x = x.x if own == pair else x
        if pair == "ij":
            return o.Spread(o.Gather(x, self.table("pair", t)), self.table("first", t).axes, (0,), place=op.place)
        return o.Gather(x, self.table("first" if pair == "ik" else "second", t), place=op.place)

    def _over_the_third(self, op: o.Op, roles: str, t: int) -> o.Op:
        kept = {"keep": (0,)} if "keep" in op.fields else {}
        return op.reading(lambda x: self.with_a_third(x, roles, t), **kept)

    def _counts(self, counts: o.Op | None, t: int) -> o.Op:
        sizes = self.table("size", t)
        if isinstance(counts, o.Diagonal):
            return sizes
        if isinstance(counts, o.Pick) and isinstance(counts.x, o.Diagonal):
            return counts.changed(x=sizes)
        size = o.apply("add", o.pick(sizes, [0]), o.pick(sizes, [1]))
        return o.apply("multiply", size, self.at(counts, t)) if counts else size

    def _at(self, op: o.Op, t: int) -> o.Op:
        """The value on the classes of round t, which is the value's own round or a later one."""
        if isinstance(op, o.Diagonal):
            return o.apply("minimum", self.table("size", t), 1, place=op.place)
        return self.new[op] if t == self.rounds[op] else o.Gather(self.at(op, t - 1), self.table("parent", t))

    def _dense(self, op: o.Op) -> o.Op:
        if not self._is_classed(op):
            return self.new[op]
        if isinstance(op, o.Input | o.Diagonal):
            return op
        return o.Gather(self.new[op], self.table("class", int(self.rounds[op])), place=op.place)

    def _table(self, name: Table, t: int) -> o.Op:
        own = (UNORDERED if self.unordered else f"rows{t}",)
        if name == "class" and not t and self.indexed and not self.unordered:
            return o.Input("index0", Type(PAIRS, 1, own))
        indexes = {"pair": PAIRS, "row": NODES, "column": NODES, "parent": (f"rows{t - 1}",), "graph": (), "size": None}
        indexes |= dict.fromkeys(["first", "second"], PAIRS)
        axes = {"class": PAIRS, "first": (*own, *NODES), "second": (*own, *NODES)}.get(name, own)
        kind = Type(axes, 1 + (name == "size"), indexes.get(name, own))
        return Colours(f"{name}{-1 if self.unordered else t}", kind, name, -1 if self.unordered else t)
