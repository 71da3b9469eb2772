"""MAP inference on any graphical model, learned from a wide mix of small ones and their exact solutions."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.text.records import ReadOptions, Record, field_name
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.factors.join_graph import join_graph
from graphkiln.runtime.tasks.factors.map_codec import Familiar, MapCodec
from graphkiln.runtime.tasks.tensors import Dims, dims_of
from graphkiln.train.data.batches import Batch, Collator
from graphkiln.train.data.splits import Splits, with_targets
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score, Stream, Task
from graphkiln.train.tasks.factors.any_model_scores import scores_on_a_file, scores_with_cycles
from graphkiln.train.tasks.factors.growth import with_one_more, with_room
from graphkiln.train.tasks.factors.map_inference import Sample, as_records, scores_on
from graphkiln.train.tasks.factors.map_instances import MapSet, draw, exact_map
from graphkiln.train.tasks.factors.neural_max_product import (
    NeuralMaxProduct,
    NeuralMaxProductConfig,
    expected_value,
    scores_of,
)
from graphkiln.train.tasks.factors.random_models import CLASSES, MOST_DEGREE, solved, unsolved

_WITH_THE_VARIABLES = ("entries", "edges", "joints")  # The sizes that grow as a model does.


@dataclass(frozen=True)
class AnyModelData:
    models: int = 4096  # Drawn and solved once. The network is too small to memorise them.
    held_out_models: int = 200

    def __post_init__(self) -> None:
        for name in ("models", "held_out_models"):
            require(1 <= getattr(self, name) <= 10**6, f"data.{name}", getattr(self, name), "from 1 to a million")


@dataclass(frozen=True)
class AnyModelEvaluation(Sample):
    sets: tuple[Literal["d1", "d2", "d3", "d4", "trees", "chains", "mix", "grids"], ...] = ("d1", "d2", "d3", "d4")


@dataclass(frozen=True)
class AnyModelTask(Task):
    name: ClassVar[str] = MapCodec.name
    ModelSettings: ClassVar[type[Any]] = NeuralMaxProductConfig
    DataSettings: ClassVar[type[Any]] = AnyModelData
    EvaluationSettings: ClassVar[type[Any]] = AnyModelEvaluation

    model: NeuralMaxProductConfig
    encoding: MapCodec

    @cached_property
    def codec(self) -> MapCodec:
        return self.encoding

    def network(self) -> NeuralMaxProduct:
        return NeuralMaxProduct(self.model)

    @classmethod
    def prepare(
        cls, model: NeuralMaxProductConfig, data: AnyModelData, train: TrainSettings, path: Path | None
    ) -> Experiment:
        if path is not None:
            raise InputError("this recipe makes its own models; leave out --data, and give yours to `export`")
        states, arity = map(max, zip(*CLASSES, strict=True))
        task = cls(model, MapCodec(Familiar(states, arity, MOST_DEGREE)))
        collator = Collator(task.codec, "join", task.cost, lambda record: np.add(record.target, 1))

        def batches(count: int, size: int, rng: np.random.Generator) -> Iterator[Batch]:
            for k, start in enumerate(range(0, count, size)):
                drawn = (solved("mix", rng, k % len(CLASSES)) for _ in range(min(size, count - start)))
                yield with_entry_states(collator.pad([collator.encode(Record(*each)) for each in drawn]))

        pool = batches(data.models, train.batch_size, np.random.default_rng([train.seed, 0, Stream.EXAMPLES]))
        validation = list(batches(data.held_out_models, 10, np.random.default_rng([train.seed, 0, Stream.VALIDATION])))
        return Experiment(task, _Pool([Batch(b.inputs, b.targets) for b in pool]), {"validation": validation}, "")

    def loss(self, network: NeuralMaxProduct, batch: Batch) -> tuple[Tensor, Tensor]:
        """The cross-entropy to the optimum, less the weighted expected log value, averaged over the variables.

        The cross-entropy alone would hedge between good assignments, and mix them into a bad one. In training, every
        fourth round of the later half is asked for the answer. A target is the state plus 1, so that 0 is padding.
        """
        rounds = list(network.run(batch.inputs))
        asked = [
            scores_of(batch.inputs, *each) for each in rounds[len(rounds) // 2 if network.training else -1 :][::-4]
        ]
        losses = [
            functional.cross_entropy(scores.mT, batch.targets - 1, ignore_index=-1, reduction="none").sum(1)
            - self.model.value_weight * expected_value(batch.inputs, 4 * scores)
            for scores in asked
        ]
        return (torch.stack(losses) / (batch.targets > 0).sum(1)).mean(), asked[0]

    def evaluate(
        self,
        predict: Predict,
        settings: AnyModelEvaluation,
        path: Path | None,
        options: ReadOptions,
        splits: Splits | None,
    ) -> Iterator[Score]:
        if path is not None:
            yield from scores_on_a_file(self.examples(path, options, 0), predict, settings)
            return
        for name in settings.sets:
            if name == "mix" or name == "grids":
                yield from scores_with_cycles(name, predict, settings)
            else:
                yield from scores_on(name, predict, settings)

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        """Without a file: the paper's problems, with trees and chains."""
        if path is not None:
            return with_targets(self.codec.read(path, options), _states)
        rng, sets = np.random.default_rng([0, 0, Stream.EXAMPLES]), get_args(MapSet)
        groups = [draw(sets[k % len(sets)], min(8, count - 8 * k), rng) for k in range(-(-count // 8))]
        records = [record for group in groups for record in as_records(group, exact_map(group))]
        return [Record(self.codec.accept(r.item), r.target, k, f"instance {k}") for k, r in enumerate(records)]

    def cost(self, form: str, dims: Dims) -> float:
        messages, joint_messages = dims["edges"] * dims["states"], 2 * dims["joints"] * dims["joint_states"]
        looked_up = dims["entries"] * (dims["arity"] + dims["joint_arity"]) + messages * dims["width"]
        looked_up += joint_messages * (dims["joint_width"] + 4) + dims["variables"] * dims["degree"] * dims["states"]
        return float(self.model.rounds * (200 * looked_up + messages * 4 * self.model.width * (self.model.width + 80)))

    def largest(self, seen: Dims, max_nodes: int | None) -> Dims:
        """Room for a quarter more variables, or for `max_nodes`, with factors like those seen."""
        dims = with_room(seen, max_nodes, _WITH_THE_VARIABLES) | {"degree": math.ceil(1.25 * seen["degree"])}
        dims["arity"] = max(seen["arity"], seen["width"].bit_length())  # The largest factor, overlapping no other.
        entries = max(math.prod(spec.shape(dims)) for spec in self.codec.forms["join"].values())
        if entries > limits.TABLE_ENTRIES:
            raise InputError(
                f"one shape for all these models takes a table of {entries:,} entries, over graphkiln's limit of "
                f"{limits.TABLE_ENTRIES:,}; export for models that are alike, or lower --max-nodes"
            )
        return dims

    def grown(self, form: str, dims: Dims) -> Dims:
        return with_one_more(dims, _WITH_THE_VARIABLES)

    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        each = (shapes[k % len(shapes)] for k in range(count))
        return [Record(next(self.mixed(dims, 1, rng), None) or _invented(dims, rng)) for dims in each]

    def edge_cases(self, items: Sequence[GraphicalModel], shapes: Sequence[Dims]) -> Iterator[tuple[str, Any]]:
        typical = sorted(items, key=lambda item: len(item.cardinalities))[len(items) // 2]
        n, rng = len(typical.cardinalities), np.random.default_rng(0)
        yield "one variable", _on_variables(typical, [0])
        yield "no factors", GraphicalModel(typical.cardinalities, (), ())
        yield "half of the variables", _on_variables(typical, list(range(n // 2 + 1)))
        yield "a million times the scale", dataclasses.replace(typical, tables=tuple(1e6 * t for t in typical.tables))
        for size in sorted({dims["variables"] for dims in shapes}):
            yield f"{size} variables", _on_variables(typical, [k % n for k in range(size)])
        yield "a ring", _invented(shapes[0], rng)

    def mixed(self, dims: Dims, count: int, rng: np.random.Generator) -> Iterator[GraphicalModel]:
        """Up to `count` models of the training mix that fit."""

        def fits(model: GraphicalModel) -> bool:
            own = dims_of(self.codec.forms["join"], self.codec.encode(model))
            return all(size <= dims[axis] for axis, size in own.items())

        drawn = (unsolved(dims["variables"], dims["states"], dims["arity"], rng) for _ in range(16 * count))
        return islice(filter(fits, drawn), count)


@dataclass(frozen=True)
class _Pool:
    batches: list[Batch]

    @property
    def steps(self) -> int:
        return len(self.batches)

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        return ([self.batches[k]] for k in rng.permutation(self.steps))


def with_entry_states(batch: Batch) -> Batch:
    models = [example.record.item.reduced({})[1] for example in batch.examples]
    graphs = [join_graph(model.cardinalities, model.scopes) for model in models]
    arity = max(len(cluster) for graph in graphs for cluster in graph.clusters)
    table = np.zeros((len(models), arity, batch.inputs["tables"].shape[1], 2), np.int32)
    for own, model, graph in zip(table, models, graphs, strict=True):
        for cluster, start in zip(graph.clusters, graph.starts, strict=False):
            states = np.indices([model.cardinalities[i] for i in cluster]).reshape(len(cluster), -1)
            part = own[: len(cluster), start : start + states.shape[1]]
            part[..., 0], part[..., 1] = np.add(cluster, 1)[:, None], states
    return dataclasses.replace(batch, inputs=batch.inputs | {"entry_states": torch.from_numpy(table)})


def _states(record: Record) -> list[int | None] | None:
    key, cardinalities = field_name(record.fields, "target"), record.item.cardinalities
    if (states := record.fields[key] if key else None) is None:
        return None
    if (
        not isinstance(states, list)
        or len(states) != len(cardinalities)
        or any(s is not None and s not in range(k) for s, k in zip(states, cardinalities, strict=True))
    ):
        raise InputError(f"target must be a list with a state or null for each of {len(cardinalities)} variables")
    return [s if s is None else int(s) for s in states] if any(s is not None for s in states) else None


def _invented(dims: Dims, rng: np.random.Generator) -> GraphicalModel:
    """A ring of pairs, as far as the shape has room for one."""
    n, states = dims["variables"], dims["states"]
    ring = min(n, dims["edges"] // 2, dims["entries"] // states**2)
    fits = ring > 2 and min(dims["arity"], dims["degree"]) >= 2 and dims["width"] >= states
    scopes = *zip(range(n)), *((i, (i + 1) % ring) for i in range(ring * fits))
    return GraphicalModel((states,) * n, scopes, tuple(rng.normal(size=(states,) * len(s)) for s in scopes))


def _on_variables(model: GraphicalModel, variables: list[int]) -> GraphicalModel:
    """The factors that lie within `variables`, renumbered. A repeated variable is an isolated copy."""
    position = {i: k for k, i in reversed(list(enumerate(variables)))}
    kept = [c for c, scope in enumerate(model.scopes) if position.keys() >= set(scope)]
    scopes = tuple(tuple(position[i] for i in model.scopes[c]) for c in kept)
    return GraphicalModel(
        tuple(model.cardinalities[i] for i in variables), scopes, tuple(model.tables[c] for c in kept)
    )
