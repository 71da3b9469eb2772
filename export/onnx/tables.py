"""A program's inputs, from those of a bucket: colour classes, and edges in padded tables."""

from functools import cache

import numpy as np

from graphkiln.export.onnx.padded import Padded, Tensor
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes.colours import PAIRS, UNORDERED, Colours
from graphkiln.runtime.program.types import Axis, Declined, rows_of
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import Layout, mask_of


class Tables(Padded):
    """Type k's edges are the entries of its table (arity, factors). Padding finds the first row, whatever it holds."""

    def __init__(self, layout: Layout, bucket: Bucket, *, channels_first: bool) -> None:
        super().__init__(layout, bucket, channels_first=channels_first)
        n = self.sizes.get("nodes", 0)
        self.sizes[UNORDERED] = n * (n + 1) // 2
        for name in filter(lambda name: name.startswith("members"), layout):
            self.sizes[f"edges{name.removeprefix('members')}"] = rows_of(layout[name].axes, self.sizes)
        self.axis_mask = cache(self._axis_mask)  # type: ignore[method-assign]

    def given(self, name: str) -> Tensor:
        kind = self.layout[name].type
        if kind.indexes is not None:
            return self.made(name, self.batch, self.rows(kind.axes), None)
        self.shapes[name] = (self.batch, *self.layout[name].shape(self.sizes))
        return self.from_channels_last(name, self.batch, self.rows(kind.axes), kind.width)

    def input(self, op: o.Input) -> Tensor:
        if isinstance(op, Colours):
            return self._unordered(op) if op.round < 0 else self._colours(op)
        if op.tensor == "index0" and "pick1" in self.layout:
            return self.or_first(self.mask(PAIRS), self.given(op.tensor))
        if op.tensor in self.layout:
            return self.given(op.tensor)
        k = op.tensor.removeprefix(stem := op.tensor.rstrip("0123456789"))
        factors, arity = self.layout[f"members{k}"].shape(self.sizes)
        match stem:
            case "edge_factor" | "edge_position":
                return self.of_values(np.indices((arity, factors))[int(stem == "edge_factor")].reshape(-1, 1))
            case "edge_variable":
                index = self._short_first(f"members{k}", factors, arity, None)
                return self.or_first(self.axis_mask(f"edges{k}"), self.at(index, index.count))
            case "edge_rows":
                return self.at(self._short_first(f"edge_features{k}", factors, arity, op.width), arity * factors)
        raise Declined("messages between the variables of a factor", op.place)

    def groups(self, op: o.Scatter) -> tuple[Tensor | None, Tensor | None] | None:
        """A table (most, results) of the rows that each result reads, or None for all rows in order; and its mask.

        None if the inputs have no such table.
        """
        if isinstance(op.index, o.Constant):
            index, count = op.index.values.ravel(), rows_of(op.axes)
            sizes, order = np.bincount(index, minlength=count), index.argsort(kind="stable")
            real = (place := np.arange(sizes.max())[:, None]) < sizes
            table = order[np.where(real, sizes.cumsum() - sizes + place, 0)]
            in_order = np.array_equal(table.ravel(), np.arange(len(index)))
            mask = None if real.all() else self.of_values(real[..., None] * 1.0)
            return None if in_order else self.of_values(table[..., None]), mask
        name = op.index.tensor if isinstance(op.index, o.Input) else ""
        k = name.removeprefix(stem := name.rstrip("0123456789"))
        if stem not in ("edge_factor", "edge_variable"):
            return None
        factors, arity = self.layout[f"members{k}"].shape(self.sizes)
        if stem == "edge_factor":
            return None, self._short_first(f"member_mask{k}", factors, arity, 1)
        variables, degree = self.layout[f"incidence_mask{k}"].shape(self.sizes)
        factor, position = (self.op("Gather", f"incidence{k}", column, axis=3) for column in (0, 1))
        edge = self.op("Add", self.op("Mul", position, np.int32(factors)), factor)
        mask = self._short_first(f"incidence_mask{k}", variables, degree, 1)
        return self.or_first(mask, self._short_first(edge, variables, degree, None)), mask

    def or_first(self, counts: Tensor | None, index: Tensor) -> Tensor:
        if counts is None:
            return index
        real = self.op("Greater", self.reshaped(counts.name, counts.batch, *index.rows), 0.0)
        return self.like(index, self.op("Where", real, index.name, np.int32(0)))

    def _short_first(self, name: str, long: int, short: int, width: int | None) -> Tensor:
        channels = () if width is None else (width,)
        name = self.reshaped(name, self.batch, long, short, *channels)
        return self.made(
            self.op("Transpose", name, perm=[0, 2, 1, 3][: 3 + len(channels)]), self.batch, (short, long), width
        )

    def _axis_mask(self, axis: Axis) -> Tensor | None:
        k = str(axis).removeprefix(stem := str(axis).rstrip("0123456789"))
        if mask_of(str(axis)) in self.layout:
            return self.given(mask_of(str(axis)))
        if axis == UNORDERED and (both := self.mask(PAIRS)):
            return self.taken(both, self._pairs_in_order())
        if stem == "rows" and f"size{k}" in self.layout:
            sizes = self.given(f"size{k}")
            return self.elementwise("Min", self.like(sizes, self.op("ReduceSum", sizes.name, [1]), 1), 1)
        if stem == "edges":
            mask = self._short_first(f"member_mask{k}", *self.layout[f"members{k}"].shape(self.sizes), 1)  # type: ignore[call-arg]
            return self.at(mask, mask.count)
        if (name := {"variables": "variable_features", "factors": f"features{k}"}.get(stem)) in self.layout:
            features = self.given(str(name))  # Its last column is the mask.
            return self.like(features, self.op("Slice", features.name, [-1], [features.width], [-1]), 1)
        return None

    def _pairs_in_order(self) -> Tensor:
        return self.of_values(np.flatnonzero(np.triu(np.ones(self.rows(PAIRS))))[:, None])

    def _unordered(self, op: Colours) -> Tensor:
        if op.table == "pair":
            return self._pairs_in_order()
        index, (i, j) = np.zeros(self.rows(PAIRS), int), np.triu_indices(self.sizes["nodes"])
        index[i, j] = index[j, i] = np.arange(len(i))
        return self.of_values(index[..., None])

    def _colours(self, op: Colours) -> Tensor:
        t, n = op.round, np.int32(self.sizes["nodes"])
        if op.table == "size":
            return self.given(f"size{t}")
        if op.table in ("first", "second"):
            raise Declined("triples on colour classes", op.place)
        if op.table in ("class", "transposed") and f"index{t}" not in self.layout:
            raise Declined("pairs after the last round of colouring", op.place)
        if op.table == "class":
            return self.or_first(self.mask(PAIRS), self.given(f"index{t}"))

        def picked(column: int) -> str:
            return self.op("Gather", f"pick{t}", column, axis=2)

        if op.table in ("pair", "transposed"):
            i, j = (0, 1) if op.table == "pair" else (1, 0)
            name = self.op("Add", self.op("Mul", picked(i), n), picked(j))
        elif op.table == "graph":
            name = self.op("Mul", picked(0), np.int32(0))
        else:
            name = picked(("row", "column", "parent").index(op.table))
        index = self.or_first(self.axis_mask(f"rows{t}"), self.made(name, self.batch, self.rows(op.axes), None))
        return self.taken(self.given(f"index{t}"), index) if op.table == "transposed" else index
