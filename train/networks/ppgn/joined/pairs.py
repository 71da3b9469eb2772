"""The operations of `Pairs` on joined graphs, with their gradients. Features are (rows, C), and float32."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from graphkiln.train.networks.mlp import MLP
from graphkiln.train.networks.ppgn.joined.kernels import Operation, Round, run
from graphkiln.train.networks.ppgn.pairs import Pairs

_VECTOR = 16  # Floats in a SIMD vector.
_ROWS_A_PART = 1024


class JoinedPairs(Pairs):
    """For block t, from the inputs that `train.tasks.graphs.joining` makes."""

    def __init__(self, inputs: Mapping[str, Tensor], t: int) -> None:
        starts, self.size = inputs["starts"], inputs[f"size{t + 1}"]
        tables = inputs[f"index{t}"], inputs[f"pick{t + 1}"], self.size
        self.round = Round(starts[0], starts[t + 1], starts[t + 2], *tables)
        self.graph = torch.repeat_interleave(self.round.outputs.diff())  # Of each output row.

    def each(self, layers: MLP | nn.Linear, x: Tensor) -> Tensor:
        if not isinstance(layers, MLP):
            return self._linear(layers, x, relu=False)
        for layer in layers:
            x = self._linear(layer, x, relu=True)
        return x

    def _linear(self, layer: Any, x: Tensor, *, relu: bool) -> Tensor:
        if layer.in_features % _VECTOR or layer.out_features % _VECTOR or torch.is_autocast_enabled("cpu"):
            return layer(x).relu() if relu else layer(x)
        parts = self.round._replace(outputs=torch.tensor([*range(0, len(x), _ROWS_A_PART), len(x)]))
        return _Linear.apply(parts, _plain(x), layer.weight, layer.bias, relu)

    def product(self, *factors: Tensor) -> Tensor:
        return _Product.apply(self.round, *map(_plain, factors))

    def carry(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.round.pick[:, 2] + self.round.inputs[self.graph])

    def standardise(self, x: Tensor, epsilon: float) -> Tensor:
        return _Standardise.apply(self.round, _plain(x), epsilon)

    def lone(self) -> Tensor:
        return (self.round.pairs.diff() == 1)[self.graph, None]

    def _counts(self) -> Tensor:
        return self._sums(self.size.new_ones(len(self.size), 1))

    def _sums(self, x: Tensor) -> Tensor:
        return _Sums.apply(self, _plain(x))

    def _largest(self, x: Tensor) -> Tensor:
        rows = torch.empty(2 * (len(self.round.pairs) - 1), x.shape[1], dtype=torch.int32)
        run(Operation.LARGEST, self.round, x := _plain(x), rows)
        return torch.where(rows < 0, 0.0, x.gather(0, rows.clamp(min=0).long())).view(-1, 2 * x.shape[1])

    @cached_property
    def part(self) -> Tensor:
        """For each output row: twice its graph's index, plus 1 if the row is off the diagonal."""
        return 2 * self.graph + (self.size[:, 0] == 0)


def _plain(x: Tensor) -> Tensor:
    return x.float().contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parts: Round, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        weights = torch.vstack([weight.T, x.new_zeros(len(weight)) if bias is None else bias])
        run(Operation.LINEAR, parts, x, weights, y := x.new_empty(len(x), len(weight)), outputs=len(weight), relu=relu)
        context.parts, context.relu = parts, relu
        context.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), dy, parts = context.saved_tensors, _plain(*gradients), context.parts
        found = torch.empty_like(x), x.new_empty(len(parts.outputs) - 1, weight.numel() + len(weight))
        values = x, weight, y if context.relu else dy, dy, *found
        run(Operation.LINEAR_GRADIENT, parts, *values, outputs=len(weight), relu=context.relu)
        dw, db = found[1].sum(0).split([weight.numel(), len(weight)])
        return None, found[0], dw.view_as(weight), db if context.needs_input_grad[3] else None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphs: Round, a: Tensor, b: Tensor) -> Tensor:
        run(Operation.PRODUCT, graphs, a, b, y := a.new_empty(len(graphs.size), a.shape[1]))
        context.graphs = graphs
        context.save_for_backward(a, b)
        return y

    @staticmethod
    def backward(context: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        found = list(map(torch.empty_like, factors := context.saved_tensors))
        run(Operation.PRODUCT_GRADIENT, context.graphs, *factors, _plain(*dy), *found)
        return None, *found


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphs: Round, x: Tensor, epsilon: float) -> Tensor:
        y, scales = torch.empty_like(x), x.new_empty(len(graphs.pairs) - 1, x.shape[1])
        run(Operation.STANDARDISE, graphs, x, y, scales, epsilon=epsilon)
        context.graphs = graphs
        context.save_for_backward(y, scales)
        return y

    @staticmethod
    def backward(context: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        y, scales = context.saved_tensors
        run(Operation.STANDARDISE_GRADIENT, context.graphs, y, scales, _plain(*dy), dx := torch.empty_like(y))
        return None, dx, None


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pairs: JoinedPairs, x: Tensor) -> Tensor:
        run(Operation.SUMS, pairs.round, x, sums := x.new_empty(len(pairs.round.pairs) - 1, 2, x.shape[1]))
        context.pairs = pairs
        return sums

    @staticmethod
    def backward(context: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        pairs = context.pairs
        return None, dy[0].flatten(0, 1).index_select(0, pairs.part).mul_(pairs.size.sum(1, keepdim=True))
