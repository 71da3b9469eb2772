"""What all PPGN tasks share."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.graphs.codec import GraphCodec
from graphkiln.runtime.graphs.encoding import GraphEncoding, Style
from graphkiln.runtime.graphs.graph import Graph
from graphkiln.runtime.records import ReadOptions, Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.tensors import Dims
from graphkiln.train.batches import Collator, Shuffled
from graphkiln.train.graph_cases import graph_edge_cases
from graphkiln.train.networks.ppgn import PPGN, PPGNConfig
from graphkiln.train.settings import TrainSettings
from graphkiln.train.splits import Splits
from graphkiln.train.tasks.base import Experiment, Task


@dataclass(frozen=True)
class GraphData:
    encoding: Style = "paper"
    ignore: tuple[str, ...] = ()  # Parts of the file to leave out, as for --ignore.
    validation: float = 0.1
    test: float = 0.1
    form: Literal["auto", "dense", "colour"] = "auto"  # To train in. All give the same gradients.


@dataclass(frozen=True)
class SplitChoice:
    split: Literal["auto", "all", "train", "validation", "test"] = "auto"


@dataclass(frozen=True)
class GraphTask(Task):
    ModelSettings: ClassVar[type[Any]] = PPGNConfig
    DataSettings: ClassVar[type[Any]] = GraphData
    EvaluationSettings: ClassVar[type[Any]] = SplitChoice

    model: PPGNConfig
    encoding: GraphEncoding

    @property
    @abstractmethod
    def codec(self) -> GraphCodec: ...

    @abstractmethod
    def target(self, record: Record) -> Any:
        """A record's label as the loss reads it."""

    def network(self) -> PPGN:
        return PPGN(self.model, self.encoding.channels, *self.codec.output.shape({}))

    def unpadded(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in inputs.items() if name != "node_mask"}

    def experiment(self, records: list[Record], splits: Splits, data: GraphData, train: TrainSettings) -> Experiment:
        def cost_of_sample(collator: Collator) -> float:
            sample = records[:: max(1, len(records) // 50)]
            return sum(self.cost(collator.form, collator.encode(record).dims) for record in sample)

        forms = list(self.codec.forms)
        require(data.form in ("auto", *forms), "data.form", data.form, f"auto or {forms[0]} for this network")
        collators = [Collator(self.codec, f, self.cost, self.target) for f in forms if data.form in ("auto", f)]
        collator = min(collators, key=cost_of_sample)
        parts = {
            name: [collator.encode(records[k]) for k in getattr(splits, name)]
            for name in ("train", "validation", "test")
        }
        batches = Shuffled(collator, parts.pop("train"), train.batch_size)
        held_out = {name: collator.passes(examples) for name, examples in parts.items()}
        return Experiment(self, batches, held_out, splits.fingerprint, splits)

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        return list(self.codec.read(data_path(path), options))

    def cost(self, form: str, dims: Dims) -> float:
        n, total = dims["nodes"], 0.0
        for t, (a, b) in enumerate(pairwise((self.encoding.channels, *self.model.widths))):
            rows_in, rows_out = (dims[f"rows{t}"], dims[f"rows{t + 1}"]) if form == "colour" else (n * n, n * n)
            total += rows_in * b * (6 * a + 4 * b * (self.model.depth - 1) + 60)  # m1, m2, half of m4.
            total += rows_out * b * (2 * b + 60)  # The other half, and pooling.
            total += n * n * b * (3 * n + 150)  # The product, and moving its operands.
            if form == "colour":
                total += 3e6 + n * n * (60 * n + 3000)  # A round of colouring.
        return total + dims["rows0"] * self.encoding.channels * 10

    def largest(self, seen: Dims, max_nodes: int | None) -> Dims:
        nodes = min(math.ceil(1.25 * seen["nodes"]), limits.NODES) if max_nodes is None else max_nodes
        require(1 <= nodes <= limits.NODES, "--max-nodes", nodes, f"between 1 and {limits.NODES}")
        return {"rows0": self.encoding.most_rows(nodes), "nodes": nodes}

    def edge_cases(self, items: Sequence[Graph], shapes: Sequence[Dims]) -> Iterator[tuple[str, Graph]]:
        node_limits = sorted({dims["nodes"] for dims in shapes})
        return graph_edge_cases(items, node_limits, np.random.default_rng(0))


def data_path(path: Path | None) -> Path:
    if path is None:
        raise InputError("this task needs a data set of graphs; pass --data")
    return path


def require_labels(records: Sequence[Record], path: Path | None) -> None:
    if any(record.target is None for record in records):
        raise InputError(f"{path} has no labels for its graphs; give a data set that has them")
