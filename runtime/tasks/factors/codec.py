"""Any factor graph in, and a class for each of its variables out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from operator import or_
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.factor_graph import FactorGraph, Factors, dump_factors
from graphkiln.runtime.readers.text.cells import canonical, require_decoded
from graphkiln.runtime.readers.text.files import only_file
from graphkiln.runtime.readers.text.json_lines import SUFFIXES, read_json_lines
from graphkiln.runtime.readers.text.records import ReadOptions, Record, checked, field_name
from graphkiln.runtime.schema import unknown
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.factors.edges import edge_layout, edge_lists
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec

NO_FACTORS = Factors((), np.zeros((0, 0)), np.zeros((0, 0)))
# Items often differ in their features alone.
_recent_tables, _WORTH_KEEPING = lru_cache(maxsize=32)(factor_tables), 2000


@dataclass(frozen=True)
class FactorType:
    name: str
    features: Scaling
    edge_features: Scaling
    positions: int  # The most variables in a factor, if each position has weights of its own; otherwise 0.


def read_factor_graphs(path: Path, options: ReadOptions) -> Iterator[Record]:
    options.allow("factor graphs", "id_column")
    records = read_json_lines(only_file(path, SUFFIXES), FactorGraph, options.flags.get("id_column", ""))
    return checked(records, path, options)


def variable_labels(record: Record) -> list[Any] | None:
    """The record's `target`: a label for each variable, null where it is unknown."""
    key = field_name(record.fields, "target")
    labels = record.fields[key] if key else None
    if labels is None:
        return None
    if not isinstance(labels, list) or len(labels) != record.item.num_variables:
        raise InputError(
            f"target must be a list with a label or null for each of {record.item.num_variables} variables"
        )
    require_decoded("the classes", str(labels))
    labels = [(canonical(label) or None) if isinstance(label, str) else label for label in labels]
    whole = [int(label) if isinstance(label, float | bool) and label % 1 == 0 else label for label in labels]
    for label in whole:
        if not isinstance(label, int | str | None):
            raise InputError(f"the label {label!r} is not a class; use whole numbers or names")
    return whole if any(label is not None for label in whole) else None


@dataclass(frozen=True)
class FactorCodec(Codec):
    """Each feature tensor ends in a column of ones, which is its mask. Type k's tensors and sizes end in k."""

    name: ClassVar[str] = "factor-graph"
    Item: ClassVar[type[Any]] = FactorGraph
    variable_features: Scaling
    types: tuple[FactorType, ...]
    classes: tuple[int | str, ...]

    @cached_property
    def forms(self) -> dict[str, Layout]:
        layout = {"variable_features": TensorSpec("float32", ("variables", self.variable_features.width + 1))}
        for k, kind in enumerate(self.types):
            factors, arity, degree = f"factors{k}", kind.positions or f"arity{k}", f"degree{k}"
            layout |= {
                f"features{k}": TensorSpec("float32", (factors, kind.features.width + 1)),
                f"members{k}": TensorSpec("int32", (factors, arity), "variables"),
                f"member_mask{k}": TensorSpec("float32", (factors, arity)),
                f"incidence{k}": TensorSpec("int32", ("variables", degree, 2)),
                f"incidence_mask{k}": TensorSpec("float32", ("variables", degree)),
            }
            if kind.edge_features.width:
                layout[f"edge_features{k}"] = TensorSpec("float32", (factors, arity, kind.edge_features.width))
        return {"tables": layout}

    @cached_property
    def output(self) -> TensorSpec:
        return TensorSpec("float32", ("variables", len(self.classes)))

    def encode(self, item: FactorGraph) -> Tensors:
        names = [kind.name for kind in self.types]
        for name in item.factors.keys() - names:
            raise unknown("factor type", name, names)
        tensors = {"variable_features": _masked(self.variable_features, "variable_features", item.variable_features)}
        for k, kind in enumerate(self.types):
            with located(f"the factors {kind.name!r}"):
                own = _encode_type(kind, item.factors.get(kind.name, NO_FACTORS), item.num_variables)
            tensors |= {f"{name}{k}": tensor for name, tensor in own.items()}
        return tensors

    @cached_property
    def program_inputs(self) -> Layout:
        lists = (edge_layout(k, kind.positions, kind.edge_features.width) for k, kind in enumerate(self.types))
        return reduce(or_, lists, self.forms["tables"])

    def for_a_program(self, tensors: Tensors, wanted: Collection[str]) -> Tensors:
        found = dict(tensors)
        for k in range(len(self.types)):
            own = tensors[f"members{k}"], tensors[f"member_mask{k}"], tensors.get(f"edge_features{k}")
            found |= {f"{name}{k}": x for name, x in edge_lists(*own, pairs=f"pair_edge{k}" in wanted).items()}
            if not len(own[0]):  # A type that the item lacks gets one padding factor, as the original does.
                empty = (name for name, x in tensors.items() if not len(x))
                found |= {name: np.zeros((1, *tensors[name].shape[1:]), tensors[name].dtype) for name in empty}
        return found

    def class_indices(self, labels: Sequence[Any]) -> np.ndarray:
        """-1 where the label is unknown."""
        index = {canonical(str(name)): k for k, name in enumerate(self.classes)}
        for label in labels:
            if label is not None and str(label) not in index:
                raise unknown("class", label, self.classes)
        return np.array([-1 if label is None else index[str(label)] for label in labels])

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.argmax(axis=1), np.diff(np.sort(outputs, axis=1)[:, -2:])[:, 0]

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        truth = np.concatenate([self.class_indices(labels) for labels in targets])
        return {"error_rate": float((np.concatenate(outputs).argmax(axis=1) != truth)[truth >= 0].mean())}

    def trivial_outputs(self, items: Sequence[FactorGraph], targets: Sequence[Any]) -> list[np.ndarray]:
        truth = np.concatenate([self.class_indices(labels) for labels in targets])
        counts = np.bincount(truth[truth >= 0], minlength=len(self.classes))
        return [np.tile(counts, (item.num_variables, 1)) for item in items]

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        probability = 1 / np.exp(outputs - outputs.max(axis=1, keepdims=True)).sum(axis=1)
        return {"class": [self.classes[k] for k in outputs.argmax(axis=1)], "probability": probability.tolist()}

    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        return read_factor_graphs(path, options)

    def dump_item(self, item: FactorGraph) -> dict[str, Any]:
        factors = {name: dump_factors(each) for name, each in item.factors.items()}
        features = item.variable_features.tolist() if item.variable_features.size else None
        return {"num_variables": item.num_variables, "factors": factors, "variable_features": features}


def _encode_type(kind: FactorType, factors: Factors, variables: int) -> Tensors:
    tables = _recent_tables if len(factors.scopes) + variables < _WORTH_KEEPING else factor_tables
    tensors = dict(tables(factors.scopes, variables, max(1, kind.positions)))
    if kind.positions and (arity := tensors["members"].shape[1]) > kind.positions:
        raise InputError(f"one has {arity} variables, and the model has weights for {kind.positions} positions only")
    tensors["features"] = _masked(kind.features, "features", factors.features)
    if kind.edge_features.width or factors.edge_features.size:
        edge_features = kind.edge_features.apply("edge_features", factors.edge_features)
        tensors["edge_features"] = np.zeros((*tensors["members"].shape, kind.edge_features.width))
        tensors["edge_features"][tensors["member_mask"] > 0] = edge_features
    return tensors


def _masked(scaling: Scaling, name: str, rows: np.ndarray) -> np.ndarray:
    found = np.empty((len(rows), scaling.width + 1))
    found[:, :-1], found[:, -1] = scaling.apply(name, rows), 1
    return found
