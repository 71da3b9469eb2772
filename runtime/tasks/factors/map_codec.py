"""A graphical model in, and a possible assignment out.

An answer takes three steps:

- The host removes all that cannot change the optimum (normal_form.py), and builds a join graph (join_graph.py).
- The network runs max-product on that graph. It corrects only the messages on cycles, so it is exact on a tree that is
  no more factors across than it has rounds.
- `finish` repairs a broken hard constraint as `solve` does, and then changes single variables while that gains. The
  outputs include those changes.
"""

import dataclasses
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.model_lines import ModelLine, dump_model, from_factor_graph
from graphkiln.runtime.readers.text.files import files_in, only_file
from graphkiln.runtime.readers.text.json_lines import SUFFIXES, read_item, read_json_lines
from graphkiln.runtime.readers.text.records import ReadOptions, Record, attempt, checked
from graphkiln.runtime.readers.uai import read_evidence, read_uai
from graphkiln.runtime.solvers.constraints import find_possible
from graphkiln.runtime.solvers.entries import end_to_end, entries_of
from graphkiln.runtime.solvers.local_search import polish
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.factors.join_graph import LAYOUT
from graphkiln.runtime.tasks.factors.normal_form import normal_form
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec
from graphkiln.runtime.tasks.watch import Watched

LOWEST = -30.0  # No score is lower. A state that its variable lacks has this one.
_LEAD = 0.01  # How far a state that the search chose is put ahead of the network's choice.
_DEAD_ENDS = 3000  # A bound on the work, and not on the time, so that every machine gives the same answer.
_FAINT = 0.02  # A variable has almost no preference if its range is under this share of a typical table's.
_SHORT = 32  # Messages cross a tree of so many factors, however faint its variables' preferences.


@dataclass(frozen=True)
class Familiar:
    """The most that training has shown the network, in models with cycles."""

    states: int
    arity: int
    degree: int


@dataclass(frozen=True)
class MapCodec(Codec, Watched):
    """The outputs score each variable's states.

    The best states form a possible assignment, which no change of a single variable improves. If the search finds no
    possible assignment, every score is `LOWEST`.
    """

    name: ClassVar[str] = "graphical-model"
    Item: ClassVar[type[Any]] = GraphicalModel
    familiar: Familiar

    @cached_property
    def forms(self) -> dict[str, Layout]:
        own = TensorSpec("float32", ("variables", "states"))
        return {"join": {"unary": own, "allowed": own, "tables": TensorSpec("float32", ("entries",)), **LAYOUT}}

    @cached_property
    def output(self) -> TensorSpec:
        return TensorSpec("float32", ("variables", "states"))

    def accept(self, item: Any) -> GraphicalModel:
        if isinstance(item, os.PathLike):
            return read_uai(Path(item))
        if not isinstance(item, FactorGraph | GraphicalModel):
            raise InputError(f"got a {type(item).__name__}; give a FactorGraph, or the pathlib.Path of a UAI file")
        return from_factor_graph(item) if isinstance(item, FactorGraph) else item

    def encode(self, item: GraphicalModel) -> Tensors:
        graph, tables, unary = normal_form(item)
        allowed = np.isfinite(unary)
        return {"unary": np.where(allowed, unary, 0), "allowed": 1.0 * allowed, "tables": tables, **graph.tensors}

    @cached_property
    def program_inputs(self) -> Layout:
        rows = {
            "rows": TensorSpec("int32", ("cycle_states",)),
            "row_features": TensorSpec("float32", ("cycle_states", 4)),
        }
        return self.forms["join"] | rows

    def for_a_program(self, tensors: Tensors, wanted: Collection[str]) -> Tensors:
        """The network runs only on the allowed states of edges on cycles, since nothing reads the rest."""
        features, allowed = tensors["edge_features"], tensors["allowed"]
        rows = np.flatnonzero(features[:, :1] * allowed[tensors["edge_variable"]])
        return tensors | {"rows": rows, "row_features": features[rows // allowed.shape[1]]}

    def finish(self, item: Any, dims: Dims, padded: np.ndarray, encoded: Tensors | None = None) -> np.ndarray:
        item, scores = self.accept(item), super().finish(item, dims, padded)
        if not np.isfinite(scores).all():
            return scores
        entries = entries_of(item.cardinalities, item.scopes)
        found: list[int] | None = (scores + entries.absent).argmax(axis=1).tolist()
        if found and end_to_end(item)[entries.chosen(found)].sum() == -np.inf:
            # Rounded, so that a backend's own rounding seldom changes the order in which variables are fixed.
            own = [row[:states] for row, states in zip(scores.round(2), item.cardinalities, strict=True)]
            found, _ = find_possible(item, own, _DEAD_ENDS)
        if found is None:
            return np.full_like(scores, LOWEST)
        found = polish(item, found)
        [moved] = np.nonzero(scores.argmax(axis=1) != found)
        scores[moved, np.array(found)[moved]] = scores[moved].max(axis=1) + _LEAD
        return scores

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ranked = np.sort(np.pad(outputs, ((0, 0), (1, 0)), constant_values=LOWEST), axis=1)
        return outputs.argmax(axis=1), ranked[:, -1] - ranked[:, -2]

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        ours = np.concatenate([each.argmax(axis=1) for each in outputs])
        truth = np.array([-1 if state is None else state for states in targets for state in states])
        return {"error_rate": float((ours != truth)[truth >= 0].mean())}

    def trivial_outputs(self, items: Sequence[GraphicalModel], targets: Sequence[Any]) -> list[np.ndarray]:
        return [np.zeros((len(item.cardinalities), 1)) for item in items]

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        if outputs.max() <= LOWEST:
            return {"class": [None] * len(outputs), "probability": [0.0] * len(outputs), "possible": False}
        probability = 1 / np.exp(outputs - outputs.max(axis=1, keepdims=True)).sum(axis=1)
        return {"class": outputs.argmax(axis=1).tolist(), "probability": probability.tolist(), "possible": True}

    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        options.allow("graphical models", "id_column", "evidence")
        return checked(_records(path, options), path, options)

    def data_warnings(self, items: Sequence[GraphicalModel]) -> list[str]:
        return [
            f"{count} of {len(items)} models {what}, unlike any that the network was trained on; "
            "compare the answers with those of `graphkiln solve`"
            for what, count in Counter(what for item in items for what in self._unfamiliar(item)).items()
        ]

    def _unfamiliar(self, item: GraphicalModel) -> Iterator[str]:
        if isinstance(found := attempt(normal_form, item), InputError):  # It is refused later, when it is answered.
            return
        graph, _, unary = found
        variables = graph.tensors["edge_variable"][graph.tensors["edge_features"][:, 0] > 0]
        if len(variables):
            most = self.familiar
            if max(item.cardinalities[i] for i in variables) > most.states:
                yield f"have cycles through a variable of over {most.states} states"
            if max(map(len, graph.clusters)) > most.arity:
                yield f"have cycles and a factor of over {most.arity} variables"
            if np.bincount(variables).max() > most.degree:
                yield f"have cycles through a variable in over {most.degree} factors"
        faint = np.median(np.nan_to_num(unary, neginf=0).min(axis=1)) > -_FAINT
        if faint and (len(variables) or len(graph.clusters) > _SHORT):
            yield "have mostly variables with almost no preference of their own"

    def dump_item(self, item: Any) -> dict[str, Any]:
        return dump_model(self.accept(item))

    def load_item(self, value: dict[str, Any]) -> GraphicalModel:
        return ModelLine(**value).model()

    def parse_item(self, text: str) -> GraphicalModel:
        line: ModelLine = read_item(text, ModelLine)
        return line.model()


def _records(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Each file with a suffix of UAI's is a model. If there is none, the file is JSON Lines."""
    files, evidence = [f for f in files_in(path) if f.key.suffix in (".uai", ".lg")], options.flags.get("evidence")
    if evidence and len(files) != 1:
        raise InputError(f"--evidence is for one model in UAI format, and {path} has {len(files)}; leave it out")

    def read(file: Path) -> GraphicalModel:
        """The evidence is added as tables, so that the model keeps the shape that it was exported for."""
        model = read_uai(file)
        seen = read_evidence(evidence, model) if evidence else {}
        tables = (np.where(np.arange(model.cardinalities[i]) == state, 0, -np.inf) for i, state in seen.items())
        return GraphicalModel(model.cardinalities, (*model.scopes, *zip(seen)), (*model.tables, *tables))

    for file in files:
        yield Record(attempt(read, file.path), None, Path(file.member or file.path).name, str(file))
    if not files:
        for record in read_json_lines(only_file(path, SUFFIXES), ModelLine, options.flags.get("id_column", "")):
            bad = isinstance(record.item, InputError)
            yield record if bad else dataclasses.replace(record, item=attempt(record.item.model))
