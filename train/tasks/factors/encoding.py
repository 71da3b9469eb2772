"""What a user's own FGNN needs to know of its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.structure import Structure
from graphkiln.train.tasks.factors.network import edge_kind, structures_of
from graphkiln.train.tasks.factors.task import fit_codec


@dataclass(frozen=True)
class FactorEncoding:
    """How factor graphs become the padded tables of docs/formats.md. The types are numbered in the order of `types`."""

    variable_features: Scaling
    types: tuple[FactorType, ...]

    @classmethod
    def fit(cls, graphs: Sequence[FactorGraph], symmetric: Sequence[str] = ()) -> "FactorEncoding":
        """The factor types and the feature scaling of a data set. A `symmetric` type's variables have no order."""
        if not all(isinstance(graph, FactorGraph) for graph in graphs) or not any(graph.factors for graph in graphs):
            raise InputError("give a list of FactorGraph, with some factors in it")
        codec = fit_codec([Record(graph, [0, 1]) for graph in graphs], symmetric)
        return cls(codec.variable_features, codec.types)

    @property
    def widths(self) -> list[int]:
        """The columns of `variable_features`, and then of `features0`, `features1` and so on."""
        return [scaling.width + 1 for scaling in (self.variable_features, *(kind.features for kind in self.types))]

    @property
    def kinds(self) -> list[EdgeKind]:
        """How each type's messages depend on the edge, which `FGNN` and `FGNNLayer` take."""
        return [edge_kind(kind) for kind in self.types]

    def structures(self, tables: Mapping[str, Tensor]) -> list[Structure]:
        """Each type's edges in a batch, which the `forward` of `FGNN` and `FGNNLayer` takes."""
        return structures_of(tables, len(self.types))

    def codec(self, classes: tuple[int | str, ...] = ()) -> FactorCodec:
        return FactorCodec(self.variable_features, self.types, classes)
