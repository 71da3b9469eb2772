"""What all tasks on graphs share: the inputs."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph, parts_of
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.graphs.row_choice import Condition
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.graphs.colours import colour, colour_layout
from graphkiln.runtime.tasks.graphs.compiled import compiled_path, described_encoder
from graphkiln.runtime.tasks.graphs.convert import as_graph
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.host_path import HostPath
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec
from graphkiln.runtime.tasks.watch import Watched

# Label frequencies are compared only on this many nodes, and differ grossly at this total variation.
_ENOUGH_NODES = 100
_GROSS_DIFFERENCE = 0.5


@dataclass(frozen=True)
class Source:
    """How the training data was read. Other files are read in the same way."""

    molecules: MoleculeStyle | None = None
    smiles_column: str = ""  # Preferred, if a table has it.
    skip_invalid: bool = False  # Skip bad items when scoring or planning buckets, but never when predicting.
    where: tuple[Condition, ...] = ()  # The rows to score or plan on, if a table has those columns.


@dataclass(frozen=True)
class GraphCodec(Codec, Watched):
    Item: ClassVar[type[Any]] = Graph
    axes: ClassVar[tuple[str, ...]] = ()  # The output's leading axes: one for nodes, and two for pairs.
    encoding: GraphEncoding
    rounds: int  # The rounds of colouring: one for each block of the network, or 0 if it has no colour form.
    source: Source = field(default=Source(), kw_only=True)

    @cached_property
    def forms(self) -> dict[str, Layout]:
        dense = self.encoding.layout
        return {"dense": dense} | ({"colour": colour_layout(dense, self.rounds)} if self.rounds else {})

    @cached_property
    def output(self) -> TensorSpec:
        return TensorSpec("float32", (*self.axes, len(self.output_names)))

    def accept(self, item: Any) -> Graph:
        if (style := self.source.molecules) and (isinstance(item, str) or hasattr(item, "GetAtoms")):
            return style.from_smiles(item) if isinstance(item, str) else style.from_rdkit(item)
        if style and (item is None or isinstance(item, float)):  # What RDKit and pandas give for a bad or blank cell.
            raise InputError(f"got {item} in place of a SMILES or an RDKit molecule; leave it out")
        return as_graph(item, self.encoding)

    def parse_item(self, text: str) -> Any:
        """A model of molecules takes a bare SMILES too."""
        return text.strip() if self.source.molecules and not text.lstrip().startswith("{") else super().parse_item(text)

    def sizes(self, item: Graph) -> Dims:
        return {"nodes": item.num_nodes}

    def encode(self, item: Graph) -> Tensors:
        return self.encoding.encode(item)

    def convert(self, tensors: Tensors, form: str) -> Tensors:
        return colour(tensors, self.rounds) if form == "colour" else tensors

    @cached_property
    def program_inputs(self) -> Layout:
        return {name: spec for name, spec in self.encoding.layout.items() if name != "node_mask"}

    @property
    def offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """`offset` in two parts: (outputs,) for the graph, and (outputs, labels) for each node with a label."""
        return np.zeros(len(self.output_names)), np.zeros((len(self.output_names), 0))

    def host_path(self, largest: Dims) -> HostPath | None:
        return None if self.axes else compiled_path(self.described(1, largest["nodes"]))

    def described(self, least: int, most: int) -> dict[str, Any]:
        """For the C++ encoder, on graphs of those sizes."""
        return described_encoder(self.encoding, len(self.axes), (least, most), self.scale, *self.offsets)

    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        return read_graphs(path, options, self.source.molecules, self.source.smiles_column)

    @property
    @abstractmethod
    def output_names(self) -> tuple[str, ...]:
        """Each class or target, in the order of the outputs."""

    @abstractmethod
    def label(self, record: Record) -> Any:
        """The record's target for this task, or None if it has none."""

    @property
    def is_watched(self) -> bool:
        """Molecules are not watched, since an element's symbol cannot mean something else in another file."""
        return bool(self.encoding.node_label_counts) and not self.source.molecules

    def data_warnings(self, items: Sequence[Graph]) -> list[str]:
        labelled = (graph.node_labels.tolist() for graph in items if graph.node_labels is not None)
        here = Counter(str(label) for labels in labelled for label in labels)
        known = zip(self.encoding.node_labels, self.encoding.node_label_counts, strict=False)
        trained = Counter({str(label): count for label, count in known})
        if not self.is_watched or here.total() < _ENOUGH_NODES:
            return []
        shared = sum(min(here[k] / here.total(), trained[k] / trained.total()) for k in trained)
        if 1 - shared < _GROSS_DIFFERENCE:
            return []
        return [
            f"these node labels may not mean what the model's do. The commonest here are {_commonest(here)}; "
            f"in training they were {_commonest(trained)}. If the numbering differs, translate it "
            "(in a command, with --label-map FILE_LABEL=MODEL_LABEL,...)"
        ]

    def dump_item(self, item: Graph) -> dict[str, Any]:
        parts = {name: part.tolist() for name, part in parts_of(item).items()}
        return {"num_nodes": item.num_nodes, "edges": item.edges.tolist(), **parts}


def molecule_style(codec: Codec) -> MoleculeStyle | None:
    """How any codec reads molecules, if it does."""
    return codec.source.molecules if isinstance(codec, GraphCodec) else None


def _commonest(counts: Counter[str]) -> str:
    return ", ".join(f"{label} ({count / counts.total():.0%})" for label, count in counts.most_common(3))
