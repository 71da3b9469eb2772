"""Each task's encoder again, as tensor operations, so that a single ONNX file can take unencoded items.

A file cannot raise an error. So where the encoder would refuse an item, all of that item's outputs are NaN. An item is
invalid if it has any of these:

- a label outside the vocabulary, an edge given one way only, or an adjacency other than 0 or 1
- a gap in a mask, or an index or a size out of range
- a scope outside the variables, or a variable in more factors than the file holds
- NaN, or infinity anywhere but in an LLR or in a module's input whose examples had it
- a word of only 0s and 1s, which are bits and not LLRs
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphkiln.runtime.items import llr_scale as scale
from graphkiln.runtime.items.llr_scale import INFINITE, SATURATED
from graphkiln.runtime.tasks.modules.leaves import LARGEST_WHOLE, Leaf
from graphkiln.runtime.tasks.plain import Plain, PlainClips, PlainFactorGraphs, PlainGraphs, PlainTensors, PlainWords
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import mask_of

_LARGEST = float(np.finfo(np.float32).max)  # The largest value that a floating-point input may have.


class Encoded(NamedTuple):
    inputs: dict[str, Tensor]  # The network's inputs. A missing one is taken as zeros.
    offset: Tensor | None = None  # Added to the scaled output.
    real: Tensor | None = None  # True where the output is not padding.


def encoded(plain: Plain, given: dict[str, Tensor]) -> Encoded:
    """Encode a batch. The inputs are searched for NaN, since a max or a ReLU may drop one and hide the fault."""
    encoders: Any = {
        PlainGraphs: _graphs,
        PlainWords: _words,
        PlainClips: _clips,
        PlainFactorGraphs: _factor_graphs,
        PlainTensors: _tensors,
    }
    inputs, offset, real = encoders[type(plain)](plain, given)
    largest = math.inf if isinstance(plain, PlainWords | PlainTensors) else _LARGEST
    reals = [x for x in given.values() if x.is_floating_point()] or [torch.zeros(len(next(iter(given.values()))), 1)]
    refusal = _unless([~(x.abs() <= largest).reshape(len(x), -1) for x in reals])
    refusal = refusal.view(-1, *[1] * max(1, len(plain.codec.output.axes)))
    return Encoded(inputs, refusal if offset is None else offset + refusal, real)


def _graphs(plain: PlainGraphs, given: dict[str, Tensor]) -> Encoded:
    encoding, mask, n = plain.codec.encoding, given["node_mask"], plain.dims["nodes"]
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
    mean, per_label = (torch.tensor(part, dtype=torch.float32) for part in plain.codec.offsets)
    offset = _unless(faults) + (mean + labels.sum(1) @ per_label.T if per_label.numel() else mean)
    if not plain.codec.axes:
        return Encoded(inputs, offset)
    real = (node if len(plain.codec.axes) == 1 else both)[..., None]
    return Encoded(inputs, offset.view(len(x), *[1] * len(plain.codec.axes), -1) * real, real)


def _words(plain: PlainWords, given: dict[str, Tensor]) -> Encoded:
    iterates = "syndrome" not in next(iter(plain.codec.forms.values()))
    llr = given["llr"]
    bits = ((llr == 0) | (llr == 1)).float().amin(1, keepdim=True) * (llr.amax(1, True) - llr.amin(1, True))
    given, refusal = {"llr": _rescaled(llr, whole=iterates)}, _unless([bits > 0])
    if iterates:
        return Encoded(given, refusal)
    code = plain.codec.code
    width = max(map(len, code.checks))
    members = torch.tensor([[*check, *[code.bits] * (width - len(check))] for check in code.checks])
    hard = functional.pad((given["llr"] > 0).float(), (0, 1))
    ones = hard.index_select(1, members.flatten()).unflatten(1, members.shape).sum(2)
    return Encoded(given | {"syndrome": ones - 2 * (ones / 2).floor()}, refusal)


def _clips(plain: PlainClips, given: dict[str, Tensor]) -> Encoded:
    skeleton = plain.codec.skeleton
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


def _factor_graphs(plain: PlainFactorGraphs, given: dict[str, Tensor]) -> Encoded:
    def with_mask(name: str, scaling: Scaling, real: Tensor) -> Tensor:
        ones = real.float()[..., None]
        return torch.cat([_scaled(given[name], scaling, real), ones], dim=-1) if scaling.width else ones

    mask = given["variable_mask"]
    inputs = {"variable_features": with_mask("variable_features", plain.codec.variable_features, mask > 0)}
    faults = [_faults_of_mask(mask)]
    for k, kind in enumerate(plain.codec.types):
        scopes, most = given[f"scopes{k}"], plain.dims[f"degree{k}"]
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
    return Encoded(inputs, _unless(faults)[:, None], (mask > 0)[..., None])


def _tensors(plain: PlainTensors, given: dict[str, Tensor]) -> Encoded:
    codec, batch = plain.codec, len(next(iter(given.values())))
    known = given.get(plain.sizes, torch.tensor([[plain.dims[axis] for axis in codec.axes]] * batch)).float()
    sizes = {axis: known[:, k : k + 1] for k, axis in enumerate(codec.axes)}
    masks = {axis: (torch.arange(plain.dims[axis]) < n).float() for axis, n in sizes.items()}
    faults = [(n < plain.smallest[axis]) | (n > plain.dims[axis]) for axis, n in sizes.items()]
    inputs = {mask_of(axis): mask for axis, mask in masks.items()}

    def real(leaf: Leaf) -> Tensor:
        axes = leaf.spec.type.axes
        each = (
            masks[str(a)].view(batch, *(-1 if j == k else 1 for j in range(len(axes) + 1))) for k, a in enumerate(axes)
        )
        return reduce(torch.mul, each, torch.ones(batch, *[1] * len(axes), leaf.spec.type.width)) > 0

    for name, leaf in zip(codec.program_inputs, codec.inputs, strict=True):
        x = given[leaf.name].float().reshape(batch, *leaf.shape(plain.dims)).permute(0, *(k + 1 for k in leaf.order))
        inputs[name] = x = torch.where(real(leaf), x.reshape(batch, *leaf.spec.shape(plain.dims)), 0.0)
        faults += [] if leaf.infinite else [x.abs() > (_LARGEST if leaf.dtype == "float32" else LARGEST_WHOLE)]
        if leaf.bounds:
            ends = torch.cat([sizes.get(each.axis, torch.zeros(batch, 1)) + each.offset for each in leaf.bounds], 1)
            faults.append(real(leaf) & ((x < leaf.least) | (x >= ends.view(batch, *[1] * (x.ndim - 2), -1))))
    whole = (real(leaf).float().expand(batch, *leaf.spec.shape(plain.dims)).flatten(1) for leaf in codec.outputs)
    return Encoded(inputs, _unless(faults) if faults else None, torch.cat([*whole], 1) > 0)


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
    """Where a mask breaks the rule that it is ones and then zeros."""
    return mask != (torch.arange(mask.shape[-1]) < mask.sum(-1, keepdim=True)).float()


def _unless(faults: list[Tensor]) -> Tensor:
    """(B, 1): NaN for an item with any fault, and otherwise 0."""
    count = torch.cat([fault.flatten(1).float().sum(1, keepdim=True) for fault in faults], dim=1).sum(1, keepdim=True)
    return torch.where(count > 0, torch.nan, 0.0)
