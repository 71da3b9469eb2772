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
    """How factor graphs become padded tables, which `collate` gives as a dictionary.

    Each factor type has its own tables. Their names end in the type's position in `types`, here 0. B is the batch.

    | name | shape | holds |
    | --- | --- | --- |
    | `variable_features` | (B, variables, width + 1) | standardised features, and a last column that is the mask |
    | `features0` | (B, factors, width + 1) | the same for the factors |
    | `members0` | (B, factors, arity) | each factor's variables |
    | `member_mask0` | (B, factors, arity) | the mask of `members0` |
    | `incidence0` | (B, variables, degree, 2) | each variable's factors, and its position in each |
    | `incidence_mask0` | (B, variables, degree) | the mask of `incidence0` |
    | `edge_features0` | (B, factors, arity, width) | standardised features of the edges, if the type has them |

    The arity is the most variables in a factor, and the degree is the most factors at a variable.
    `members0` and `incidence0` are int32, and the rest are float32. A mask is 1 for what is real. All padding is 0.
    """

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
