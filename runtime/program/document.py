"""Documents: plain values and arrays as bytes, for the C++ code. runtime/library/document.h reads them.

A document has three parts. The tree and each array are padded to a multiple of 8 bytes.

- The tree's length, in 8 little-endian bytes.
- The tree, in MessagePack. An array appears there as an extension, whose code is its type's letter in `_CODES`. The
  extension holds two big-endian 64-bit numbers: the array's offset in the third part, and its length in bytes.
- The arrays.

A packed file is a header of 32 bytes, and then one document. The header has the 16 bytes "graphkiln packed", the format
version (4 bytes), the document's CRC-32 (4) and its length (8). The numbers are little-endian. The tree has:

- task, output_names, input_names, members, probabilities: the encoding, and how outputs become answers.
- cpu: the program as calls of the CPU kernels, with float32 weights.
- gpus: each architecture's machine code, weights and launches. gpu_first says whether the GPU is the default.
- golden: all golden cases, with the rules that they must meet. few has those that are tried on opening.
- name, precision, json: what `gk_describe` gives.
- about: what Python needs to know of the bundle.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.program.types import Axes

_CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "q", "uint8": "B"}


def dump_document(tree: Any) -> bytes:
    """The tree as a document. Arrays lose their shapes, and equal ones are stored once."""
    import msgspec  # The runtime can be imported without it.

    starts, end = dict[bytes, int](), 0

    def stored(value: Any) -> Any:
        nonlocal end
        if isinstance(value, np.generic):
            return value.item()
        if (data := _padded(value.tobytes())) not in starts:
            starts[data], end = end, end + len(data)
        return msgspec.msgpack.Ext(ord(_CODES[value.dtype.name]), struct.pack(">QQ", starts[data], value.nbytes))

    head = _padded(msgspec.msgpack.encode(tree, enc_hook=stored))
    return b"".join([struct.pack("<Q", len(head)), head, *starts])


def nested(tree: Any) -> np.ndarray:
    """A document as a byte array, to be put inside another. It is then parsed only when it is needed."""
    return np.frombuffer(dump_document(tree), np.uint8)


def numbered_axes(axes: Axes, sizes: Sequence[str]) -> np.ndarray:
    """Axes as integers: a fixed length stays as it is, and the k-th of the item's `sizes` becomes -1 - k."""
    return np.array([axis if isinstance(axis, int) else -1 - sizes.index(axis) for axis in axes], np.int32)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)
