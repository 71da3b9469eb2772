"""One factor type's edges as lists, which is how a program has them. They are in the order of their positions."""

import numpy as np

from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec


def edge_layout(k: int, positions: int, features: int) -> Layout:
    """The lists of factor type k, whose names end in k. A pair is an edge and another variable of its factor."""
    edges, pairs = f"edges{k}", f"pairs{k}"
    layout = {
        "edge_factor": TensorSpec("int32", (edges,), f"factors{k}"),
        "edge_variable": TensorSpec("int32", (edges,), "variables"),
        "edge_position": positions and TensorSpec("int32", (edges,), positions),
        "edge_rows": features and TensorSpec("float32", (edges, features)),
        "pair_edge": TensorSpec("int32", (pairs,), edges),
        "pair_variable": TensorSpec("int32", (pairs,), "variables"),
    }
    return {f"{name}{k}": spec for name, spec in layout.items() if isinstance(spec, TensorSpec)}


def edge_lists(members: np.ndarray, mask: np.ndarray, features: np.ndarray | None = None, *, pairs: bool) -> Tensors:
    """From `factor_tables`. The `pairs` grow with the square of the arity."""
    position, factor = (real := mask > 0).T.nonzero()
    lists = {"edge_factor": factor, "edge_variable": members[factor, position], "edge_position": position}
    if pairs:
        edge, other = (real[factor] & (np.arange(real.shape[1]) != position[:, None])).nonzero()
        lists |= {"pair_edge": edge, "pair_variable": members[factor[edge], other]}
    return lists if features is None else lists | {"edge_rows": features[factor, position]}
