"""A factor graph's edges as lists, for the CPU kernels. Each type's edges are in the order of their positions."""

from collections.abc import Sequence

import numpy as np

from graphkiln.runtime.tasks.tensors import Tensors


def edge_tables(types: Sequence[Tensors], *, pairwise: bool = False) -> Tensors:
    """From each type's `factor_tables`. The names of type k's end in k.

    ends:          each edge's factor and variable.
    positions:     the first edge at each position, and then the number of edges.
    at_factors:    each factor's edges, as groups.
    at_variables:  each variable's edges, as groups. The types' edges follow one another.
    pairs:         an edge, and another variable of its factor.
    at_edges:      each edge's pairs, as groups.
    """
    tables, variables = {}, []
    for k, own in enumerate(types):
        real, members = own["member_mask"] > 0, own["members"]
        position, factor = real.T.nonzero()
        variables.append(members[factor, position])
        tables[f"ends{k}"] = np.column_stack([factor, variables[-1]])
        tables[f"positions{k}"] = position.searchsorted(np.arange(real.shape[1] + 1))[:, None]
        tables[f"at_factors{k}"] = grouped(factor, len(real))
        if pairwise:
            edge, other = (real[factor] & (np.arange(real.shape[1]) != position[:, None])).nonzero()
            tables[f"pairs{k}"] = np.column_stack([edge, members[factor[edge], other]])
            tables[f"at_edges{k}"] = grouped(edge, len(factor))
    tables["at_variables"] = grouped(np.concatenate(variables), len(types[0]["incidence"]))
    return {name: table.astype(np.int32) for name, table in tables.items()}


def grouped(group: np.ndarray, count: int) -> np.ndarray:
    """The table of the step Reduce, from each row's group."""
    ends = np.bincount(group, minlength=count).cumsum() + (count + 1)
    return np.concatenate([[count + 1], ends, group.argsort(kind="stable")])[:, None]
