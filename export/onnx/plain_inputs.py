"""Each task's encoder once more, as tensor operations, so that an ONNX file can take what a person has.

A file cannot raise an error. Where the encoder would refuse an item, all of that item's outputs are NaN.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items import llr_scale as scale
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.items.llr_scale import INFINITE, SATURATED
from graphkiln.runtime.items.skeleton import Clip
from graphkiln.runtime.items.word import Word
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.tasks.factors.codec import NO_FACTORS, FactorCodec
from graphkiln.runtime.tasks.graphs.codec import GraphCodec
from graphkiln.runtime.tasks.motion.codec import MotionCodec
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec, corner

_VOCABULARY = "node_labels", "edge_labels", "unknown_label"


class Encoded(NamedTuple):
    inputs: dict[str, Tensor]  # The network's. One that is left out is zeros.
    offset: Tensor | None = None  # Added to the scaled output.
    real: Tensor | None = None  # Where the output is no padding.


class PlainInputs(nn.Module, ABC):
    layout: Layout
    largest = float(np.finfo(np.float32).max)  # Of a real input.

    def __init__(self, codec: Any, dims: Dims) -> None:
        super().__init__()
        self.codec, self.dims = codec, dims

    def forward(self, given: dict[str, Tensor]) -> Encoded:
        """A maximum or a ReLU may drop a NaN, and leave an answer that looks sound."""
        inputs, offset, real = self.encode(given)
        reals = [x for x in given.values() if x.is_floating_point()] or [
            torch.zeros(len(next(iter(given.values()))), 1)
        ]
        refusal = unless([~(x.abs() <= self.largest).reshape(len(x), -1) for x in reals])
        refusal = refusal.view(-1, *[1] * max(1, len(self.codec.output.axes)))
        return Encoded(inputs, refusal if offset is None else offset + refusal, real)

    @abstractmethod
    def encode(self, given: dict[str, Tensor]) -> Encoded: ...

    @abstractmethod
    def arrays(self, item: Any) -> Tensors | None:
        """The item as a user of the file would give it; None for a probe that only a bundle can take."""

    @property
    def metadata(self) -> dict[str, Any]:
        return {}


def plain_inputs(codec: Codec, dims: Dims) -> PlainInputs:
    match codec:
        case GraphCodec():
            return _Graphs(codec, dims)
        case DecoderCodec():
            return _Words(codec, dims)
        case MotionCodec():
            return _Clips(codec, dims)
        case FactorCodec() if codec.name == FactorCodec.name:
            return _FactorGraphs(codec, dims)
    raise InputError(f"a {codec.name} model has no plain inputs, since its encoder is no tensor operation; use predict")


class _Graphs(PlainInputs):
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

    def encode(self, given: dict[str, Tensor]) -> Encoded:
        encoding, mask, n = self.codec.encoding, given["node_mask"], self.dims["nodes"]
        node, both = mask > 0, mask[:, :, None] * mask[:, None] > 0
        adjacency = torch.where(both, given["adjacency"], 0.0)
        edge, degree = adjacency > 0, adjacency.sum(2)
        labels = _one_hot(given["node_labels"], len(encoding.node_labels), node) if encoding.node_labels else None
        labels = mask[..., None] if labels is None else labels
        faults = [_faults_of_mask(mask), adjacency != edge.float(), labels.sum(-1) != mask]

        def on_diagonal(rows: Tensor) -> Tensor:
            return rows[:, :, None] * torch.eye(n)[..., None]

        if encoding.style == "paper":
            parts = [adjacency[..., None], on_diagonal(labels)]
        else:
            weight = (adjacency / (degree[:, :, None] * degree[:, None]).clamp(min=1).sqrt())[..., None]
            parts = [weight, *[weight + on_diagonal(labels)] * bool(encoding.node_labels)]
        if "node_features" in given:
            parts.append(on_diagonal(_scaled(given["node_features"], encoding.node_features, node)))
        if encoding.edge_labels:
            parts.append(_one_hot(given["edge_labels"], len(encoding.edge_labels), edge))
            faults.append(parts[-1].sum(-1) != adjacency)
        if "edge_features" in given:
            parts.append(_scaled(given["edge_features"], encoding.edge_features, edge))
        if encoding.degrees:
            parts.append(on_diagonal(_one_hot(degree.clamp(max=encoding.degrees - 1).int(), encoding.degrees, node)))
        x = torch.cat(parts, dim=-1)
        faults.append(x != x.transpose(1, 2))

        index = torch.arange(n * n, dtype=torch.int32).view(1, n, n).expand(len(x), n, n)
        inputs = {"table": x.flatten(1, 2), "index0": index, "node_mask": mask}
        if encoding.distances:
            positions = torch.where(node[..., None], given["positions"], 0.0)
            inputs["distance"] = torch.where(
                both, (positions[:, :, None] - positions[:, None]).square().sum(-1).sqrt(), 0.0
            )
        mean, per_label = (torch.tensor(part, dtype=torch.float32) for part in self.codec.offsets)
        offset = unless(faults) + (mean + labels.sum(1) @ per_label.T if per_label.numel() else mean)
        if not self.codec.axes:
            return Encoded(inputs, offset)
        real = (node if len(self.codec.axes) == 1 else both)[..., None]
        return Encoded(inputs, offset.view(len(x), *[1] * len(self.codec.axes), -1) * real, real)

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


class _Words(PlainInputs):
    codec: DecoderCodec
    largest = np.inf

    def __init__(self, codec: DecoderCodec, dims: Dims) -> None:
        super().__init__(codec, dims)
        self.layout = {"llr": TensorSpec("float32", (codec.code.bits,))}

    def encode(self, given: dict[str, Tensor]) -> Encoded:
        iterates = "syndrome" not in next(iter(self.codec.forms.values()))
        llr = given["llr"]
        bits = ((llr == 0) | (llr == 1)).float().amin(1, keepdim=True) * (llr.amax(1, True) - llr.amin(1, True))
        given, refusal = {"llr": _rescaled(llr, whole=iterates)}, unless([bits > 0])
        if iterates:
            return Encoded(given, refusal)
        code = self.codec.code
        width = max(map(len, code.checks))
        members = torch.tensor([[*check, *[code.bits] * (width - len(check))] for check in code.checks])
        hard = functional.pad((given["llr"] > 0).float(), (0, 1))
        ones = hard.index_select(1, members.flatten()).unflatten(1, members.shape).sum(2)
        return Encoded(given | {"syndrome": ones - 2 * (ones / 2).floor()}, refusal)

    def arrays(self, item: Word) -> Tensors | None:
        return {"llr": item.llr} if type(item) is Word else None


class _Clips(PlainInputs):
    codec: MotionCodec

    def __init__(self, codec: MotionCodec, dims: Dims) -> None:
        super().__init__(codec, dims)
        self.layout = {"rotations": TensorSpec("float32", (codec.past, len(codec.skeleton.parents), 3))}

    def encode(self, given: dict[str, Tensor]) -> Encoded:
        skeleton = self.codec.skeleton
        vectors = functional.pad(given["rotations"][:, :, 1:], (0, 0, 1, 0))  # The root's own motion is left out.
        half = (vectors.square().sum(-1) + 1e-20).sqrt()[..., None, None] / 2
        basis = torch.tensor(np.cross(np.eye(3), np.eye(3)[:, None]), dtype=torch.float32)
        cross, sinc = (vectors @ basis.flatten(1)).unflatten(-1, (3, 3)), half.sin() / half
        turns = list((torch.eye(3) + sinc * half.cos() * cross + sinc.square() / 2 * (cross @ cross)).unbind(2))
        positions = [vectors[:, :, 0]]
        for joint, parent in list(enumerate(skeleton.parents))[1:]:
            positions.append(positions[parent] + (turns[parent] * torch.tensor(skeleton.offsets[joint])).sum(-1))
            turns[joint] = turns[parent] @ turns[joint]
        poses = torch.cat([vectors, torch.stack(positions, dim=2)], dim=-1)
        return Encoded({"poses": poses}, poses[:, -1:])

    def arrays(self, item: Clip) -> Tensors:
        return {"rotations": item.rotations[-self.codec.past :]}

    @property
    def metadata(self) -> dict[str, Any]:
        return {"parents": self.codec.skeleton.parents, "frame_seconds": self.codec.frame_seconds}


class _FactorGraphs(PlainInputs):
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

    def encode(self, given: dict[str, Tensor]) -> Encoded:
        def with_mask(name: str, scaling: Scaling, real: Tensor) -> Tensor:
            ones = real.float()[..., None]
            return torch.cat([_scaled(given[name], scaling, real), ones], dim=-1) if scaling.width else ones

        mask = given["variable_mask"]
        inputs = {"variable_features": with_mask("variable_features", self.codec.variable_features, mask > 0)}
        faults = [_faults_of_mask(mask)]
        for k, kind in enumerate(self.codec.types):
            scopes, most = given[f"scopes{k}"], self.dims[f"degree{k}"]
            real, (_, factors, arity) = scopes >= 0, scopes.shape
            holds = _one_hot(scopes, mask.shape[1], real) * (mask > 0)[:, None, None]  # (B, F, A, V)
            faults += [holds.sum(3) != real.float(), holds.sum(2) > 1, holds.sum((1, 2)) > most]
            faults.append(_faults_of_mask(real.float()))
            # Each variable's first edges, as the largest of a count down.
            ranks = holds.flatten(1, 2).transpose(1, 2) * torch.arange(factors * arity, 0, -1)
            ranks = functional.pad(ranks, (0, most)).topk(most).values
            edge = torch.where(ranks > 0, factors * arity - ranks, 0.0)
            factor = ((edge + 0.5) / arity).floor()
            own = {
                "features": with_mask(f"features{k}", kind.features, real[..., 0]),
                "members": (holds * torch.arange(mask.shape[1])).sum(3).int(),
                "member_mask": real.float(),
                "incidence": torch.stack([factor, edge - arity * factor], dim=-1).int(),
                "incidence_mask": (ranks > 0).float(),
            }
            if kind.edge_features.width:
                own["edge_features"] = _scaled(given[f"edge_features{k}"], kind.edge_features, real)
            inputs |= {f"{name}{k}": tensor for name, tensor in own.items()}
        return Encoded(inputs, unless(faults)[:, None], (mask > 0)[..., None])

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


def _rescaled(llr: Tensor, *, whole: bool) -> Tensor:
    size = llr.abs()
    finite = size < INFINITE
    inner = (size > 0) & (size < torch.where(finite, size, 0.0).amax(1, keepdim=True))
    count, squares = inner.float().sum(1, keepdim=True), size.clamp(max=1e9).square().mean(1, keepdim=True)
    level = torch.where(inner, size, 1.0).log().sum(1, keepdim=True) / count.clamp(min=1) / math.log(2)
    usual = (squares > scale.USUAL_SQUARES[0]) & (squares < scale.USUAL_SQUARES[1])
    off = (level > math.log2(scale.LARGEST)) | ((level < math.log2(scale.SMALLEST)) & (count >= scale.FEWEST))
    scaled = llr * 2.0 ** (math.log2(scale.FIXED_POINT if whole else scale.TYPICAL) - level).round()
    return torch.where(off & ~usual & finite, (scaled.round() if whole else scaled).clamp(-SATURATED, SATURATED), llr)


def _one_hot(positions: Tensor, count: int, real: Tensor) -> Tensor:
    return ((positions[..., None] == torch.arange(count, dtype=torch.int32)) & real[..., None]).float()


def _scaled(values: Tensor, scaling: Scaling, real: Tensor) -> Tensor:
    return torch.where(real[..., None], (values - torch.tensor(scaling.mean)) / torch.tensor(scaling.deviation), 0.0)


def _faults_of_mask(mask: Tensor) -> Tensor:
    """It must be ones, and then zeros."""
    return mask != (torch.arange(mask.shape[-1]) < mask.sum(-1, keepdim=True)).float()


def unless(faults: list[Tensor]) -> Tensor:
    """(B, 1): NaN for an item with any fault, and otherwise 0."""
    count = torch.cat([fault.flatten(1).float().sum(1, keepdim=True) for fault in faults], dim=1).sum(1, keepdim=True)
    return torch.where(count > 0, torch.nan, 0.0)
