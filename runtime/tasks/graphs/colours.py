"""Colour classes of node pairs, by the 2-FWL test.

Pairs with the same colour after t rounds have the same features after t blocks of PPGN, whatever the
weights, so the network needs only one row for each colour.

Colours are 64-bit hashes, so two classes could merge by chance, though that is very unlikely.
"""

from functools import cache

import numpy as np

from graphkiln.runtime.tasks.tensors import Layout, Tensors, TensorSpec


def colour_layout(dense: Layout, rounds: int) -> Layout:
    """The dense inputs, and for each round t from 1:

    pick{t}:  one pair (i, j) of each colour, and that pair's colour in round t - 1.
    size{t}:  how many pairs have the colour, on the diagonal and off it. One of the two is 0.
    index{t}: each pair's colour. The last round needs none, since no product follows.
    """
    layout = dict(dense)
    for t in range(1, rounds + 1):
        layout[f"pick{t}"] = TensorSpec("int32", (f"rows{t}", 3))
        layout[f"size{t}"] = TensorSpec("float32", (f"rows{t}", 2))
        if t < rounds:
            layout[f"index{t}"] = TensorSpec("int32", ("nodes", "nodes"))
    return layout


def colour(dense: Tensors, rounds: int) -> Tensors:
    """Add the tensors of `colour_layout` to a graph's dense ones."""
    tensors = dict(dense)
    colours, count = dense["index0"], len(dense["table"])
    n = len(colours)
    for t in range(1, rounds + 1):
        # The product hashes the multiset {(colour(i, k), colour(k, j))}, modulo 2^64.
        left, right, own = _keys(count.bit_length())
        signature = left[colours] @ right[colours] + own[colours]
        _, first, refined, sizes = np.unique(
            signature.ravel(), return_index=True, return_inverse=True, return_counts=True
        )
        count = len(first)
        pick, size = np.empty((count, 3), np.int32), np.empty((count, 2))
        pick[:, 0], pick[:, 1] = np.divmod(first, n)
        pick[:, 2] = colours.ravel()[first]
        size[:, 0] = sizes * (pick[:, 0] == pick[:, 1])
        size[:, 1] = sizes - size[:, 0]
        colours = refined.reshape(n, n)
        tensors[f"pick{t}"], tensors[f"size{t}"] = pick, size
        if t < rounds:
            tensors[f"index{t}"] = colours.astype(np.int32)
    return tensors


@cache
def _keys(bits: int) -> tuple[np.ndarray, ...]:
    """Three tables of 2^bits random odd numbers. A colour that mapped to 0 would vanish from the product."""
    keys = np.random.PCG64(0).random_raw((3, 1 << bits))
    return tuple(keys | np.uint64(1))
