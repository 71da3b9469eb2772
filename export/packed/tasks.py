"""A bundle's codec, as the encoders in runtime/library/tasks take it."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.program.document import numbered_axes
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.tasks.factors.codec import FactorCodec
from graphkiln.runtime.tasks.graphs import compiled
from graphkiln.runtime.tasks.graphs.codec import GraphCodec
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.runtime.tasks.modules.leaves import LARGEST_WHOLE, Leaf

# Of each type of factor, as in factor_graphs.h.
_TENSORS = "features", "edge_factor", "edge_variable", "edge_position", "edge_rows", "pair_edge", "pair_variable"
_SIZES = "factors", "edges", "pairs"


@dataclass(frozen=True)
class PackedTask:
    encoder: dict[str, Any]
    tensors: Sequence[str]  # What the encoder makes for the program, in order.
    sizes: Sequence[str]
    output_names: Sequence[object] = ()
    input_names: Sequence[str] = ()
    facts: dict[str, Any] = field(default_factory=dict)  # What a caller must know to make an item.


def packed_task(bundle: Bundle, wanted: Collection[str]) -> PackedTask:
    """`wanted` are the tensors that the program reads."""
    match codec := bundle.codec:
        case GraphCodec():
            return _graphs(bundle, codec)
        case FactorCodec():
            return _factors(bundle, codec, wanted)
        case DecoderCodec():
            return _words(codec)
        case TensorCodec():
            return _tensors(bundle, codec)
    raise InputError(
        f"the task {codec.name} cannot be packed, since only Python can encode its items; "
        "a packed file takes graphs, factor graphs, words or a module's own tensors"
    )


def _limit(bundle: Bundle, axis: str, counts: str, least: int = 0) -> dict[str, Any]:
    least = max(least, bundle.manifest.smallest.get(axis, 0))
    return {"counts": counts, "least": least, "most": bundle.largest[axis]}


def _graphs(bundle: Bundle, codec: GraphCodec) -> PackedTask:
    encoding, nodes = codec.encoding, _limit(bundle, "nodes", "nodes", 1)
    facts = {name: getattr(encoding, name) for name in ("node_labels", "edge_labels", "unknown_label")} | {
        "node_features": encoding.node_features.width,
        "edge_features": encoding.edge_features.width,
        "positions": encoding.distances,
        "units": [target.unit for target in getattr(codec, "targets", ())],
        "molecules": (style := codec.source.molecules) and dataclasses.asdict(style),
    }
    names = getattr(codec, "classes", None) or getattr(codec, "result_names", ())
    return PackedTask({"graphs": codec.described(nodes["least"], nodes["most"])}, *compiled.ORDER, names, facts=facts)


def _factors(bundle: Bundle, codec: FactorCodec, wanted: Collection[str]) -> PackedTask:
    names, each = [kind.name for kind in codec.types], range(len(codec.types))
    types = [
        {
            "features": kind.features.described,
            "edge_features": kind.edge_features.described,
            "factors": _limit(bundle, f"factors{k}", "of them"),
            "degree": _limit(bundle, f"degree{k}", "of them at one variable") | {"least": 0},
            "arity": {"counts": "variables in one of them", "least": 0}
            | {"most": kind.positions or bundle.largest[f"arity{k}"]},
        }
        for k, kind in enumerate(codec.types)
    ]
    encoder = {
        "variables": _limit(bundle, "variables", "variables", 1),
        "classes": len(codec.classes),
        "variable_features": codec.variable_features.described,
        "pairs": any(name.startswith("pair_") for name in wanted),
        "names": names,
        "types": types,
    }
    widths = {x.name: {"features": x.features.width, "edge_features": x.edge_features.width} for x in codec.types}
    return PackedTask(
        {"factors": encoder},
        ["variable_features", *(f"{name}{k}" for k in each for name in _TENSORS)],
        ["variables", *(f"{name}{k}" for k in each for name in _SIZES)],
        codec.classes,
        names,
        {"variable_features": codec.variable_features.width, "factor_types": widths},
    )


def _words(codec: DecoderCodec) -> PackedTask:
    code = codec.code
    members, ends = np.concatenate(code.checks).astype(np.int32), np.cumsum([*map(len, code.checks)], dtype=np.int32)
    encoder = {"bits": code.bits, "stops": codec.stops, "members": members, "ends": ends}
    facts = {"message_bits": code.message_bits.tolist(), "punctured": code.punctured}
    return PackedTask({"words": encoder}, list(codec.program_inputs), (), facts=facts)


def _tensors(bundle: Bundle, codec: TensorCodec) -> PackedTask:
    def described(leaf: Leaf) -> dict[str, Any]:
        if leaf.dtype == "float32":
            least = -(most := np.inf if leaf.infinite else float(np.finfo(np.float32).max))
        else:
            held = np.iinfo("uint8" if leaf.dtype == "bool" else leaf.dtype)
            most = 1 if leaf.dtype == "bool" else min(held.max, LARGEST_WHOLE)
            least = leaf.least if leaf.bounds else max(held.min, -LARGEST_WHOLE)
        bounds = [(numbered_axes((bound.axis or 0,), codec.axes)[0], bound.offset) for bound in leaf.bounds]
        return {
            "name": leaf.name,
            "axes": numbered_axes(leaf.axes, codec.axes),
            "ranks": np.array([len(dim) for dim in leaf.dims], np.int32),
            "bounds": np.array(bounds, np.int32),
            "whole": leaf.dtype != "float32",
            "least": least,
            "most": most,
        }

    sides = {"inputs": codec.inputs, "outputs": codec.outputs}
    encoder = {side: list(map(described, leaves)) for side, leaves in sides.items()}
    encoder["sizes"] = [_limit(bundle, axis, codec.size_name(axis)) for axis in codec.axes]
    facts = {
        side: [{"name": x.name, "type": x.dtype, "shape": [d[0] if len(d) == 1 else d for d in x.dims]} for x in leaves]
        for side, leaves in sides.items()
    }
    outputs, inputs = ([leaf.name for leaf in leaves] for leaves in (codec.outputs, codec.inputs))
    return PackedTask({"tensors": encoder}, list(codec.program_inputs), codec.axes, outputs, inputs, facts)
