"""What one ONNX file takes in each task: the items as a person has them, in arrays."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.items.skeleton import Clip
from graphkiln.runtime.items.word import Word
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.tasks.factors.codec import NO_FACTORS, FactorCodec
from graphkiln.runtime.tasks.graphs.codec import GraphCodec
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.leaves import Leaf
from graphkiln.runtime.tasks.motion.codec import MotionCodec
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec, corner

_VOCABULARY = "node_labels", "edge_labels", "unknown_label"


class Plain(ABC):
    layout: Layout

    def __init__(self, codec: Any, dims: Dims) -> None:
        self.codec, self.dims = codec, dims

    @abstractmethod
    def arrays(self, item: Any) -> Tensors | None:
        """The item as a user of the file would give it; None for a probe that only a bundle can take."""

    @property
    def metadata(self) -> dict[str, Any]:
        return {}


def plain_form(codec: Codec, dims: Dims, smallest: Dims) -> Plain:
    match codec:
        case GraphCodec():
            return PlainGraphs(codec, dims)
        case DecoderCodec():
            return PlainWords(codec, dims)
        case MotionCodec():
            return PlainClips(codec, dims)
        case FactorCodec() if codec.name == FactorCodec.name:
            return PlainFactorGraphs(codec, dims)
        case TensorCodec():
            return PlainTensors(codec, dims, smallest)
    raise InputError(f"a {codec.name} model has no plain inputs, since its encoder is no tensor operation; use predict")


class PlainGraphs(Plain):
    codec: GraphCodec

    def __init__(self, codec: GraphCodec, dims: Dims) -> None:
        n, encoding = dims["nodes"], codec.encoding
        super().__init__(codec, {"rows0": n * n, "nodes": n})  # Each pair has a row of its own.
        nodes, pairs = ("nodes",), ("nodes", "nodes")
        wanted = {
            "node_mask": (True, TensorSpec("float32", nodes)),
            "adjacency": (True, TensorSpec("float32", pairs)),
            "node_labels": (encoding.node_labels, TensorSpec("int32", nodes)),
            "edge_labels": (encoding.edge_labels, TensorSpec("int32", pairs)),
            "node_features": (width := encoding.node_features.width, TensorSpec("float32", (*nodes, width))),
            "edge_features": (width := encoding.edge_features.width, TensorSpec("float32", (*pairs, width))),
            "positions": (encoding.distances, TensorSpec("float32", (*nodes, 3))),
        }
        self.layout = {name: spec for name, (has, spec) in wanted.items() if has}

    def arrays(self, item: Graph) -> Tensors:
        n, (u, v), found = item.num_nodes, item.edges.T, {}
        for name, spec in self.layout.items():
            values: Any = getattr(item, name, 1)
            if name.endswith("labels") and values is not None:
                values = self.codec.encoding.label_slots(name, values, len(values))
            found[name] = array = np.zeros(spec.shape({"nodes": n}))
            if spec.axes[:2] == ("nodes", "nodes"):
                if len(u):
                    array[u, v] = array[v, u] = values
            elif name == "positions" and np.shape(values)[1] > 3:
                raise InputError("the model's positions have more than 3 coordinates, and the file takes 3")
            else:
                array[corner(np.shape(values))] = values
        return found

    @property
    def metadata(self) -> dict[str, Any]:
        encoding, style = self.codec.encoding, self.codec.source.molecules
        found: dict[str, Any] = {name: getattr(encoding, name) for name in _VOCABULARY}
        return found | {"molecules": style and vars(style)}


class PlainWords(Plain):
    codec: DecoderCodec

    def __init__(self, codec: DecoderCodec, dims: Dims) -> None:
        super().__init__(codec, dims)
        self.layout = {"llr": TensorSpec("float32", (codec.code.bits,))}

    def arrays(self, item: Word) -> Tensors | None:
        return {"llr": item.llr} if type(item) is Word else None


class PlainClips(Plain):
    codec: MotionCodec

    def __init__(self, codec: MotionCodec, dims: Dims) -> None:
        super().__init__(codec, dims)
        self.layout = {"rotations": TensorSpec("float32", (codec.past, len(codec.skeleton.parents), 3))}

    def arrays(self, item: Clip) -> Tensors:
        return {"rotations": item.rotations[-self.codec.past :]}

    @property
    def metadata(self) -> dict[str, Any]:
        return {"parents": self.codec.skeleton.parents, "frame_seconds": self.codec.frame_seconds}


class PlainFactorGraphs(Plain):
    codec: FactorCodec

    def __init__(self, codec: FactorCodec, dims: Dims) -> None:
        super().__init__(codec, dims)
        tables = codec.forms["tables"]
        layout = {
            "variable_mask": TensorSpec("float32", ("variables",)),
            "variable_features": TensorSpec("float32", ("variables", codec.variable_features.width)),
        }
        for k, kind in enumerate(codec.types):
            layout[f"scopes{k}"] = scopes = tables[f"members{k}"]
            layout[f"features{k}"] = TensorSpec("float32", (scopes.axes[0], kind.features.width))
            layout[f"edge_features{k}"] = TensorSpec("float32", (*scopes.axes, kind.edge_features.width))
        self.layout = {name: spec for name, spec in layout.items() if spec.axes[-1]}

    def arrays(self, item: FactorGraph) -> Tensors:
        found = {"variable_mask": np.ones(item.num_variables), "variable_features": item.variable_features}
        for k, kind in enumerate(self.codec.types):
            own = item.factors.get(kind.name, NO_FACTORS)
            found[f"scopes{k}"] = scopes = np.full(self.layout[f"scopes{k}"].shape(self.dims), -1)
            for row, scope in zip(scopes, own.scopes, strict=False):
                row[: len(scope)] = scope
            found[f"features{k}"] = own.features
            found[f"edge_features{k}"] = np.zeros((*scopes.shape, kind.edge_features.width))
            found[f"edge_features{k}"][scopes >= 0] = own.edge_features if own.scopes else 0
        return found

    @property
    def metadata(self) -> dict[str, Any]:
        types = enumerate(self.codec.types)
        return {"factor_types": [{"name": kind.name, "degree": self.dims[f"degree{k}"]} for k, kind in types]}


class PlainTensors(Plain):
    """The module's tensors, padded. The input `sizes` says how much of each is real.

    A leading dimension of 1 serves as the batch. Any other tensor gets a batch dimension in front.
    """

    codec: TensorCodec

    def __init__(self, codec: TensorCodec, dims: Dims, smallest: Dims) -> None:
        super().__init__(codec, dims)
        self.smallest, self.layout = smallest, {x.name: TensorSpec(x.dtype, _of_one(x, x.axes)) for x in codec.inputs}
        self.sizes = self._unused("sizes")
        if smallest != dims:
            self.layout[self.sizes] = TensorSpec("int64", (len(codec.axes),))
        self.outputs = {self._unused(leaf.name): leaf for leaf in codec.outputs}

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self.layout else name

    def arrays(self, item: Arguments) -> Tensors:
        own = {
            x.name: array.reshape(_of_one(x, array.shape))
            for x, array in zip(self.codec.inputs, item.arrays, strict=True)
        }
        return own | {self.sizes: np.array([item.sizes[axis] for axis in self.codec.axes])}

    @property
    def metadata(self) -> dict[str, Any]:
        return {"sizes": [self.codec.size_name(axis) for axis in self.codec.axes if self.sizes in self.layout]}

    def shape_of(self, leaf: Leaf, batch: int) -> tuple[int, ...]:
        return batch, *_of_one(leaf, leaf.shape(self.dims))

    def joined(self, outputs: list[np.ndarray], sizes: Dims) -> np.ndarray:
        """One item's part of each output, as the codec has them."""
        each = zip(self.outputs.values(), outputs, strict=True)
        return np.concatenate(
            [
                leaf.as_rows(x.reshape(leaf.shape(self.dims)), self.dims)[corner(leaf.spec.shape(sizes))]
                for leaf, x in each
            ],
            axis=None,
        )


def _of_one(leaf: Leaf, shape: Any) -> Any:
    return tuple(shape[leaf.dims[:1] == ((1,),) :])
