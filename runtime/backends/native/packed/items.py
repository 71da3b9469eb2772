"""Converts an item to the fields that it has in graphkiln.h. runtime/library/stored_items.h reads the result."""

from typing import Any

import numpy as np

from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.items.graph import Graph, parts_of
from graphkiln.runtime.items.word import OneRound, Word
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.tensors import Dims


def stored_item(codec: Any, item: Any) -> tuple[Any, Dims]:
    """The item's fields, and the sizes that shape its answer."""
    match item:
        case Graph():
            return _graph(codec.encoding, item), {"nodes": item.num_nodes}
        case FactorGraph():
            return _factor_graph(item), {"variables": item.num_variables}
        case Word():
            return _word(codec, item), {}
    return [{"shape": np.array(x.shape, np.int32), "values": x.astype(np.float32)} for x in item.arrays], item.sizes


def _graph(encoding: GraphEncoding, graph: Graph) -> dict[str, Any]:
    """Labels are replaced by the model's spelling of them, since the library takes no other."""
    parts: dict[str, Any] = parts_of(graph)
    for name in encoding.slots.keys() & parts.keys():
        known, slots = list(encoding.slots[name]), encoding.label_slots(name, parts[name], len(parts[name]))
        parts[name] = [known[slot] for slot in slots.tolist()] if known else None
    return {"num_nodes": graph.num_nodes, "edges": graph.edges.astype(np.int32), **parts}


def _factor_graph(graph: FactorGraph) -> dict[str, Any]:
    factors = [
        {
            "type": name,
            "arities": np.array([len(scope) for scope in own.scopes], np.int32),
            "variables": np.array([i for scope in own.scopes for i in scope], np.int32),
            "features": own.features,
            "edge_features": own.edge_features,
        }
        for name, own in graph.factors.items()
    ]
    return {"num_variables": graph.num_variables, "factors": factors, "variable_features": graph.variable_features}


def _word(codec: DecoderCodec, word: Word) -> dict[str, Any]:
    messages = np.array(word.messages, np.float32)[codec.code.tanner.edges] if isinstance(word, OneRound) else None
    return {"llr": word.llr.astype(np.float32), "messages": messages}
