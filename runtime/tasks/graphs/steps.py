"""`train/networks/ppgn.py` as a program for the kernels."""

from functools import lru_cache
from typing import Any

import numpy as np

from graphkiln.runtime.graphs.codec import GraphCodec
from graphkiln.runtime.graphs.encoding import RADIAL_RANGE
from graphkiln.runtime.native.program import Network, Program, Value
from graphkiln.runtime.tensors import Tensors


def covers(model: dict[str, Any]) -> bool:
    return bool(model["order"] == 2 and model["product"] and not model["linear"])


def network(program: Program, model: dict[str, Any], codec: GraphCodec, threads: int) -> Network:
    x = program.load(codec.encoding.channels + model["radial_basis"])
    program.colour()
    blocks, output = model["blocks"] if isinstance(model["width"], int) else len(model["width"]), None
    for t in range(blocks):
        x = _block(program, model, f"blocks.{t}", x, first=t == 0)
        if model["head"] == "per-block":
            output = _head(program, model, f"heads.{t}", x, 1, output)
    if model["head"] == "mlp":
        _head(program, model, "heads.0", x, len(model["head_widths"]) + 1, None)
    machine = program.compile(threads, 1, *codec.output.shape({}))
    return Network(machine, lambda items: machine([_inputs(item, model["radial_basis"]) for item in items]))


def _block(program: Program, model: dict[str, Any], name: str, x: Value, *, first: bool) -> Value:
    factors = [x, x]
    for k in range(2):
        for layer in range(model["depth"]):
            factors[k] = program.linear(f"{name}.m{k + 1}.{layer}", factors[k], relu=True, bulk=layer > 0 or not first)
    own, relu = program.linear(f"{name}.m4_input", x, bulk=not first), model["relu_after_m4"]
    w = program.product(factors[0], factors[1], model["sum_scale"])
    if not model["normalise"]:
        return program.linear(f"{name}.m4_product", w, own, carry=True, relu=relu)
    y = program.linear(f"{name}.m4_product", program.standardise(w, model["epsilon"]), own, carry=True)
    return program.standardise(y, model["epsilon"], relu=relu)


def _head(program: Program, model: dict[str, Any], name: str, x: Value, layers: int, y: Value | None) -> Value:
    """Its first layer reads the diagonal's half and then the rest's, and adds to `y`."""
    for half in range(2):
        pooled = program.pool(x, model["pooling"], model["sum_scale"] ** (half + 1), diagonal=not half)
        y = program.linear(f"{name}.0", pooled, y, half=half, relu=half == 1 and layers > 1, bulk=False)
    assert y is not None
    for layer in range(1, layers):
        y = program.linear(f"{name}.{layer}", y, relu=layer < layers - 1, bulk=False)
    return y


def _inputs(item: Tensors, radial_basis: int) -> tuple[np.ndarray, np.ndarray]:
    """With coordinates, each unordered pair starts as a colour of its own."""
    if "distance" not in item:
        return item["table"].astype(np.float32, order="C"), item["index0"]
    pairs, index = _unordered_pairs(len(item["index0"]))
    distance = item["distance"].ravel()[pairs, None].astype(np.float32)
    low, high = np.log(RADIAL_RANGE).tolist()
    position = (np.log(distance + 1e-3) - low) * (max(1, radial_basis - 1) / (high - low))
    radial = np.exp(-np.minimum(np.square(position - np.arange(radial_basis, dtype=np.float32)), 30))
    return np.concatenate([item["table"][item["index0"].ravel()[pairs]], distance, radial], 1, dtype=np.float32), index


@lru_cache(maxsize=64)
def _unordered_pairs(n: int) -> tuple[np.ndarray, np.ndarray]:
    i, j = np.triu_indices(n)
    index = np.empty((n, n), np.int32)
    index[i, j] = index[j, i] = np.arange(len(i))
    return i * n + j, index
