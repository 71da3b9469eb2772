"""A form for training on a CPU: colour classes, and a first product that needs no n x n tensor.

That product reads only input rows, of which a graph with labels has few. So entry (i, j) is a sum of a few terms
m1(a) m2(b), each times the number of nodes k at which (i, k) has row a and (k, j) has row b. Those are counted once.
"""

from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec
from graphkiln.train.data.batches import Collator

COUNTED = "counted"
_MOST_COUNTS = 5e7


def can_be_counted(dense: Dims) -> bool:
    return (dense["rows0"] * dense["nodes"]) ** 2 <= _MOST_COUNTS


class Counting(Collator):
    @cached_property
    def layout(self) -> Layout:
        layout = {name: spec for name, spec in self.codec.forms["colour"].items() if name != "index0"}
        return layout | {
            "terms": TensorSpec("int32", ("terms", 2)),
            "counts": TensorSpec("float32", ("rows1", "terms")),
        }

    def tensors(self, item: Any) -> Tensors:
        tensors = dict(self.codec.convert(self.codec.encode(self.codec.accept(item)), "colour"))
        index, rows, (i, j, _) = tensors.pop("index0"), len(tensors["table"]), tensors["pick1"].T
        cells = (np.arange(len(i))[:, None] * rows + index[i]) * rows + index.T[j]
        counts = np.bincount(cells.ravel(), minlength=len(i) * rows**2).reshape(len(i), -1)
        used = np.flatnonzero(counts.any(axis=0))
        return tensors | {"terms": np.column_stack(np.divmod(used, rows)), "counts": counts[:, used].astype(np.float32)}
