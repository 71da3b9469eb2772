"""A network of one block on a CPU, without any n x n tensor.

Its product reads only input rows, of which a graph has few. So entry (i, j) is a sum of a few terms m1(a) m2(b), each
times the number of nodes k at which (i, k) has row a and (k, j) has row b. Those numbers are counted once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphkiln.runtime.tasks.graphs.colours import colour
from graphkiln.runtime.tasks.tensors import Tensors
from graphkiln.train.networks.gather import take
from graphkiln.train.networks.ppgn.pairs import Pairs

_PASS_ROWS = 1500  # The padding that costs about as much as one more pass.


@dataclass
class CountedPairs(Pairs):
    size: Tensor  # (B, colours, 2)
    parent: Tensor  # (B, colours): the input row.
    counts: Tensor  # (B, colours, terms)
    terms: Tensor  # (B, terms, 2): a and b.

    def product(self, *factors: Tensor) -> Tensor:
        return self.counts @ (take(factors[0], self.terms[..., 0]) * take(factors[1], self.terms[..., 1]))

    def carry(self, x: Tensor) -> Tensor:
        return take(x, self.parent)


class Counted:
    """A data set with a row for each colour of each graph, end to end, and then one row of zeros for padding."""

    def __init__(self, graphs: Sequence[Tensors], classes: list[int]) -> None:
        sizes, parents, counts, terms = zip(*map(_count, graphs), strict=True)
        self.classes, self.slots = torch.tensor(classes), dict[int, int]()
        self.rows = torch.tensor([len(size) for size in sizes])
        self.starts = self.rows.cumsum(0) - self.rows
        self.tables, self.terms = _stacked([graph["table"].astype(np.float32) for graph in graphs]), _stacked(terms)
        counts = tuple(np.pad(own, ((0, 0), (0, self.terms.shape[1] - own.shape[1]))) for own in counts)
        self.columns = [torch.from_numpy(np.concatenate([*own, 0 * own[0][:1]])) for own in (sizes, parents, counts)]

    def passes(self, batch: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each pass's rows and graphs, from the largest down."""
        batch = batch[np.argsort(-self.rows.numpy()[batch], kind="stable")]
        while len(rows := self.rows.numpy()[batch]):
            count = np.count_nonzero(np.cumsum(rows[0] - rows) <= _PASS_ROWS)
            yield int(rows[0]), batch[:count]
            batch = batch[count:]

    def gather(self, graphs: Tensor, n: int, dtype: torch.dtype) -> tuple[Tensor, Pairs]:
        row = torch.arange(n)
        rows = torch.where(row < self.rows[graphs, None], self.starts[graphs, None] + row, len(self.columns[0]) - 1)
        size, parent, counts = (x.index_select(0, rows.flatten()).unflatten(0, rows.shape) for x in self.columns)
        return self.tables[graphs].to(dtype), CountedPairs(size, parent, counts, self.terms[graphs])


def _count(graph: Tensors) -> tuple[np.ndarray, ...]:
    coloured, index, inputs = colour(graph, 1), graph["index0"], len(graph["table"])
    i, j, parent = coloured["pick1"].T
    cells = (np.arange(len(i))[:, None] * inputs + index[i]) * inputs + index.T[j]
    counts = np.bincount(cells.ravel(), minlength=len(i) * inputs**2).reshape(len(i), -1)
    used = np.flatnonzero(counts.any(0))
    terms = np.stack(np.divmod(used, inputs), axis=1)
    return coloured["size1"].astype(np.float32), parent, counts[:, used].astype(np.float32), terms


def _stacked(tables: Sequence[np.ndarray]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(table) for table in tables], batch_first=True)
