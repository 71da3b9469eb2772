"""The shapes of factor graphs that have more variables than those seen, and are otherwise like them."""

import math
from collections.abc import Iterable

from graphkiln.runtime import limits
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.tensors import Dims


def with_room(seen: Dims, max_nodes: int | None, axes: Iterable[str]) -> Dims:
    """For a quarter more variables, or for `max_nodes`. The `axes` grow in step, by a quarter at least."""
    variables = math.ceil(1.25 * seen["variables"]) if max_nodes is None else max_nodes
    require(1 <= variables <= limits.VARIABLES, "--max-nodes", variables, f"from 1 to {limits.VARIABLES}")
    growth = max(1.25, variables / seen["variables"])
    return seen | {axis: math.ceil(seen[axis] * growth) for axis in axes} | {"variables": variables}


def with_one_more(dims: Dims, axes: Iterable[str]) -> Dims:
    """For one more variable. The `axes` grow in step."""
    n = dims["variables"]
    return dims | {axis: math.ceil(dims[axis] * (n + 1) / n) for axis in axes} | {"variables": n + 1}
