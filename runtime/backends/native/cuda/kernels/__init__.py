"""The kernels. Items are packed with no padding: a matrix has the rows of each item in turn.

A matrix's width is a multiple of 16, and its spare columns hold zeros. It has rows for a whole tile past the last
one; those hold anything, and no real row ever reads them. `packed` is the input that packing.py describes. The grids
are fixed when a CUDA graph is captured, so each program reads from there how much work there is.
"""

from graphkiln.runtime.backends.native.cuda.kernels.items import fill, reduce, standardise
from graphkiln.runtime.backends.native.cuda.kernels.layers import first_layers, linear
from graphkiln.runtime.backends.native.cuda.kernels.pools import linear_and_read_out, read_out
from graphkiln.runtime.backends.native.cuda.kernels.products import product
from graphkiln.runtime.backends.native.cuda.kernels.rounds import decode

__all__ = [
    "decode",
    "fill",
    "first_layers",
    "linear",
    "linear_and_read_out",
    "product",
    "read_out",
    "reduce",
    "standardise",
]
