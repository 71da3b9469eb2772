"""Plain values and arrays as bytes, for the C++ code. runtime/library/document.h reads them.

A document is the length of its tree, the tree in MessagePack, and then the arrays. In the tree, an array is an
extension: its code is the letter of its type, and its bytes say where it starts and how long it is.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.program.types import Axes

_CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "q", "uint8": "B"}


def dump_document(tree: Any) -> bytes:
    """An array loses its shape. Equal ones are stored once."""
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
    """A document as an array of another, so that it is read only when it is needed."""
    return np.frombuffer(dump_document(tree), np.uint8)


def numbered_axes(axes: Axes, sizes: Sequence[str]) -> np.ndarray:
    """A length stands for itself, and the k-th of the item's sizes is -1 - k."""
    return np.array([axis if isinstance(axis, int) else -1 - sizes.index(axis) for axis in axes], np.int32)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)
