"""Makes one operator of several that run side by side, such as m1 and m2, or the pools of all blocks.

That means fewer launches on a GPU. It needs a fused program, and adds Picks that cut the results apart.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.steps import derived


def join_layers(program: Program, multiple: int = 1) -> Program:
    """Join the layers that read one input into a wider layer, and the layers after those into a grouped one.

    Each layer's outputs are padded to start at a multiple of `multiple`.
    """

    def of_one_input(op: o.Op) -> Hashable:
        return _is_simple(op) and isinstance(op, o.Linear) and op.relu and (op.x, op.bulk, op.width)

    def of_neighbours(op: o.Op) -> Hashable:
        if _is_simple(op) and isinstance(op, o.Linear) and isinstance(op.x, o.Pick) and op.x.x in joined:
            return op.x.x, op.relu, op.bulk, op.weight.shape
        return None

    def stacked(layers: Sequence[Any], x: o.Op, groups: int) -> list[o.Op]:
        width, spare = layers[0].width, -layers[0].width % multiple
        weights = [
            derived("pad", each.weight, widths=[(0, spare), (0, x.width // groups - each.x.width)]) for each in layers
        ]
        biases = [derived("pad", each.bias, widths=(0, spare)) for each in layers]
        weight, bias = (derived("join", *each, axis=0) for each in (weights, biases))
        joined[whole := layers[0].changed(x=x, weight=weight, bias=bias, groups=groups)] = len(layers)
        return [
            o.pick(whole, k * (width + spare) + np.arange(width), place=each.place) for k, each in enumerate(layers)
        ]

    def grouped(layers: Sequence[Any]) -> list[o.Op] | None:
        whole = layers[0].x.x
        starts = [k * whole.width // joined[whole] for k in range(joined[whole])]
        return stacked(layers, whole, len(layers)) if [each.x.start for each in layers] == starts else None

    joined: dict[o.Op, int] = {}
    program = _joined(program, of_one_input, lambda layers: stacked(layers, layers[0].x, 1), joined)
    return _joined(program, of_neighbours, grouped, joined)


def join_pools(program: Program) -> Program:
    """Join like pools into one. The layers that read those pools and are summed also become one layer."""

    def alike(op: o.Op) -> Hashable:
        return isinstance(op, o.Reduce) and not op.axes and (op.x.axes, op.how, op.counts)

    def together(pools: Sequence[Any]) -> list[o.Op]:
        order = sorted(pools, key=lambda pool: len(Program(pool).ops))  # The last to be ready comes last.
        whole = pools[0].changed(x=o.Join(tuple(pool.x for pool in order), place=pools[0].place))
        columns = np.arange(whole.width).reshape(-1, whole.x.width)
        parts = np.hsplit(columns, np.cumsum([pool.x.width for pool in order[:-1]]))
        return [o.pick(whole, parts[order.index(pool)], place=pool.place) for pool in pools]

    def merged(op: o.Op, _: o.Op) -> o.Op:
        if not isinstance(op, o.Linear) or op.axes or op.by or op.groups > 1:
            return op
        if isinstance(op.x, o.Pick) and isinstance(op.x.x, o.Reduce) and len(set(op.x.columns)) == op.x.width:
            (positions := np.full(op.x.x.width, op.x.width))[op.x.columns] = range(op.x.width)
            with_zeros = derived("pad", op.weight, widths=[(0, 0), (0, 1)])
            op = op.changed(x=op.x.x, weight=derived("take", with_zeros, positions=positions.tolist(), axis=1))
        for other in op.addends:
            if isinstance(other, o.Linear) and _is_simple(other) and other.x is op.x and not other.relu:
                rest = list(op.addends)
                rest.remove(other)
                weight, bias = derived("add", op.weight, other.weight), derived("add", op.bias, other.bias)
                op = op.changed(weight=weight, bias=bias, addends=tuple(rest))
        return op

    return _joined(program, alike, together, {}).rewritten(merged)


def join_inputs(program: Program, kind: Callable[[o.Linear], Hashable]) -> Program:
    """A sum of two layers of one `kind` becomes one layer on both inputs, as m4 is in the paper."""

    def joined(op: o.Op, old: o.Op) -> o.Op:
        if isinstance(op, o.Linear) and isinstance(old, o.Linear) and not op.by and op.groups == 1:
            for k, other in enumerate(map(_after_its_gather, op.addends)):
                alone = _is_simple(other) and program.uses[old.addends[k]] == 1 and other.axes == op.axes
                if alone and isinstance(other, o.Linear) and not other.relu and kind(other) == kind(op):
                    x, weight = (
                        o.Join((other.x, op.x), place=op.place),
                        derived("join", other.weight, op.weight, axis=1),
                    )
                    rest = op.addends[:k] + op.addends[k + 1 :]
                    return op.changed(x=x, weight=weight, bias=derived("add", op.bias, other.bias), addends=rest)
        return op

    return program.rewritten(joined)


def _after_its_gather(op: o.Op) -> o.Op:
    """A first layer has few inputs, so it costs less to gather those than its outputs."""
    if isinstance(op, o.Gather) and isinstance(op.x, o.Linear) and _is_simple(op.x) and not op.x.bulk:
        return op.x.changed(x=op.changed(x=op.x.x))
    return op


def _is_simple(op: o.Op) -> bool:
    return isinstance(op, o.Linear) and not op.addends and not op.by and op.groups == 1


def _joined(
    program: Program,
    kind: Callable[[o.Op], Hashable],
    join: Callable[[Sequence[Any]], list[o.Op] | None],
    marks: dict[o.Op, int],
) -> Program:
    """Join operators of one `kind` that do not depend on each other, until no such set is left.

    An operator's entry in `marks` is passed on to its replacement.
    """
    while True:
        sets, needs = defaultdict[Hashable, list[o.Op]](list), dict[o.Op, frozenset[Hashable]]()
        for op in program.ops:
            needs[op] = frozenset().union(*(needs[x] for x in op.operands))
            if (own := kind(op)) and own not in needs[op]:
                sets[own].append(op)
                needs[op] |= {own}
        found = ((ops, join(ops)) for ops in sets.values() if len(ops) > 1)
        if (first := next(((ops, new) for ops, new in found if new), None)) is None:
            return program
        replaced = dict(zip(*first, strict=True))

        def rule(op: o.Op, old: o.Op, replaced: dict[o.Op, o.Op] = replaced) -> o.Op:
            if old in marks:
                marks[op] = marks[old]
            return replaced.get(old, op)

        program = program.rewritten(rule)
