"""What all PPGN tasks share."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, cuda

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.graph import Graph, node_degrees
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.golden import INVENTED
from graphkiln.runtime.tasks.graphs.codec import GraphCodec, Source
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.data.batches import Collator
from graphkiln.train.data.splits import SplitChoice, Splits, choose_split, labelled
from graphkiln.train.networks.ppgn.joined.kernels import library
from graphkiln.train.networks.ppgn.network import PER, PPGN
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score, Task, finite_experiment
from graphkiln.train.tasks.graphs.cases import covering_graphs, graph_edge_cases, graph_of_colours, invented_graph
from graphkiln.train.tasks.graphs.data import GraphData, data_path, without_bad
from graphkiln.train.tasks.graphs.joining import Joining
from graphkiln.train.tasks.graphs.warm_start import matched_by_name, scaled_alike

_VECTOR = 16  # Floats in a SIMD vector.
# Our kernels are the faster even where few pairs are alike, but every graph's colours stay in memory.
# Beyond this, they are taken only if they also save arithmetic.
_FEW_COLOUR_BYTES = 1e9


@dataclass(frozen=True)
class GraphTask(Task):
    module_settings: ClassVar[dict[str, Any]] = {"product": False}  # A user's module has no colour form.
    ModelSettings: ClassVar[type[Any]] = PPGNConfig
    DataSettings: ClassVar[type[Any]] = GraphData
    EvaluationSettings: ClassVar[type[Any]] = SplitChoice
    Codec: ClassVar[Any]

    model: PPGNConfig
    encoding: GraphEncoding
    source: Source = dataclasses.field(default=Source(), kw_only=True)

    @property
    def rounds(self) -> int:
        """The rounds of colouring, or 0 if the network has no colour form.

        With distances hardly any two pairs are alike, so colour classes would save nothing.
        """
        on_colours = self.model.on_colours and not self.encoding.distances and not self.Codec.axes
        return len(self.model.widths) if on_colours else 0

    @property
    @abstractmethod
    def codec(self) -> GraphCodec: ...

    @abstractmethod
    def target(self, record: Record) -> Any:
        """A record's label as the loss reads it."""

    @abstractmethod
    def scores(self, outputs: list[np.ndarray], records: list[Record]) -> Iterator[Score]:
        """The model's metrics and its baselines'."""

    def network(self) -> PPGN:
        return PPGN(self.model, self.encoding.channels, len(self.codec.output_names), PER[len(self.Codec.axes)])

    def unpadded(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in inputs.items() if name != "node_mask"}

    def inherit(self, source: Task, weights: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(source, GraphTask):
            return weights
        return matched_by_name(source.codec, source.model, weights, self.codec, self.model, fresh)

    def experiment(self, records: list[Record], splits: Splits, data: GraphData, train: TrainSettings) -> Experiment:
        lone = self.model.normalise and any(record.item.num_nodes == 1 for record in records)
        task = dataclasses.replace(self, model=dataclasses.replace(self.model, lone_nodes=True)) if lone else self
        experiment = finite_experiment(task, self._collator(records, data, train), records, splits, train)
        if data.fold and not experiment.held_out["test"]:
            raise InputError(
                f"every item of fold {data.fold} has been trained on; use other folds, or another start_from"
            )
        return dataclasses.replace(experiment, watch_test=bool(data.fold))

    def _collator(self, records: list[Record], data: GraphData, train: TrainSettings) -> Collator:
        """For the form that suits the device and the data."""
        sample = records[:: max(1, len(records) // 50)]

        def cost_of_sample(collator: Collator) -> float:
            return sum(self.cost(collator.form, collator.encode(record).dims) for record in sample)

        forms = list(self.codec.forms)
        require(data.form in ("auto", *forms), "data.form", data.form, f"auto or {forms[0]} for this network")
        gpu = train.device != "cpu" and cuda.is_available()
        if gpu and data.form == "auto":  # Colour classes need a scatter, which a GPU does slowly in a fixed order.
            forms = forms[:1]
        collators = [Collator(self.codec, f, self.cost, self.target, gpu) for f in forms if data.form in ("auto", f)]
        if collators[-1].form == "colour" and not gpu and library():
            collators[-1] = joining = Joining(self.codec, "colour", self.cost, self.target)
            kept = sum(x.nbytes for record in sample for x in joining.encode(record).tensors.values())
            if kept * len(records) / len(sample) < _FEW_COLOUR_BYTES:
                return joining
        return min(collators, key=cost_of_sample) if len(collators) > 1 else collators[0]

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        options = dataclasses.replace(options, keep_bad=self.source.skip_invalid)
        records = without_bad(list(self.codec.read(data_path(path), options)))
        for k, record in enumerate(records):
            with located(record.place):
                records[k] = dataclasses.replace(record, target=self.codec.label(record))
        return records

    def evaluate(
        self, predict: Predict, settings: SplitChoice, path: Path | None, options: ReadOptions, splits: Splits | None
    ) -> Iterator[Score]:
        condition, records = choose_split(labelled(self.examples(path, options, 0), path), splits, settings.split)
        outputs = predict(records)
        with located(path):
            for score in self.scores(outputs, records):
                yield dataclasses.replace(score, condition=condition | score.condition)

    def cost(self, form: str, dims: Dims) -> float:
        n, total = dims["nodes"], 0.0
        if self.model.order == 3:
            return float(sum(n**3 * b * (14 * b * self.model.depth + 100 * n) for b in self.model.widths))
        for t, (a, b) in enumerate(pairwise((self.encoding.channels, *self.model.widths))):
            rows_in, rows_out = (dims[f"rows{t}"], dims[f"rows{t + 1}"]) if form != "dense" else (n * n, n * n)
            total += rows_in * b * (6 * a + 4 * b * (self.model.depth - 1) + 60)  # m1, m2, half of m4.
            total += rows_out * b * (2 * b + 60)  # The other half, and pooling.
            total += n * n * b * (3 * n + 150)  # The product, and moving its operands.
            if form == "colour":
                total += 3e6 + n * n * (60 * n + 3000)  # A round of colouring.
        return total + dims["rows0"] * self.encoding.channels * 10

    def largest(self, seen: Dims, max_nodes: int | None) -> Dims:
        nodes = min(math.ceil(1.25 * seen["nodes"]), limits.NODES) if max_nodes is None else max_nodes
        require(1 <= nodes <= limits.NODES, "--max-nodes", nodes, f"between 1 and {limits.NODES}")
        return self.rounded("dense", {"nodes": nodes})

    def rounded(self, form: str, dims: Dims) -> Dims:
        """Round a shape up to that of a bucket.

        A dense bucket holds any graph of up to its number of nodes. That number is even, since an odd one doubles
        TensorRT's layers. Colours are rounded up to whole vectors, since a product over part of a vector takes longer.
        """
        if form != "dense":
            return {axis: size + -size % _VECTOR * (axis != "nodes") for axis, size in dims.items()}
        nodes = dims["nodes"] + dims["nodes"] % 2
        return {"rows0": self.encoding.most_rows(nodes), "nodes": nodes}

    def grown(self, form: str, dims: Dims) -> Dims:
        n = dims["nodes"]
        rows = {axis: math.ceil(size * (1 + 1 / n) ** 2) for axis, size in dims.items()}
        above = rows | {"nodes": n + 1}
        return self.rounded(form, above) if form == "dense" else above  # Rounding each step would inflate the colours.

    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        return [Record(invented_graph(self.encoding, shapes[k % len(shapes)]["nodes"], rng)) for k in range(count)]

    def edge_cases(self, items: Sequence[Graph], shapes: Sequence[Dims]) -> Iterator[tuple[str, Graph]]:
        node_limits = sorted({dims["nodes"] for dims in shapes})
        yield from graph_edge_cases(items, node_limits, np.random.default_rng(0))
        typical, rng = int(np.median([graph.num_nodes for graph in items])), np.random.default_rng(0)
        for name, graph in covering_graphs(self.encoding, min(max(2, typical), node_limits[-1]), node_limits[-1], rng):
            yield f"{INVENTED}, with {name}", graph
        for dims in {tuple(dims.values()): dims for dims in shapes if "rows1" in dims}.values():
            if full := graph_of_colours(self.codec, dims, rng):
                yield f"{INVENTED}, to fill {dims['nodes']} nodes and {max(dims.values())} colours", full


def fit_encoding(records: Sequence[Record], model: PPGNConfig, data: GraphData, train: TrainSettings) -> GraphEncoding:
    encoding = GraphEncoding.fit([record.item for record in records], data.encoding)
    if train.start_from and isinstance(source := read_checkpoint(train.start_from).task, GraphTask):
        with located(f"train.start_from: {train.start_from}"):
            encoding = scaled_alike(encoding, source.encoding)
    require(
        encoding.distances or not model.radial_basis, "model.radial_basis", model.radial_basis, "0 without coordinates"
    )
    # A channel for a larger degree than any here would never be trained.
    largest = max(int(node_degrees(record.item).max()) for record in records) if data.degrees else 0
    return dataclasses.replace(encoding, degrees=min(data.degrees, largest + 1))
