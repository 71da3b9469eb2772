"""What files do not say about themselves, and the user therefore must."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.alist import ORDER
from graphkiln.runtime.readers.text.files import ENCODING
from graphkiln.runtime.schema import require


@contextmanager
def reading(*, encoding: str = "utf-8", alist_order: str = "") -> Iterator[None]:
    """Within this `with` block, and in this thread, data files are read as with `--encoding` and `--alist-order`."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding, errors="replace").read()
    except (LookupError, ValueError):
        raise InputError(f"--encoding {encoding!r} is no text encoding; give one such as cp1252 or utf-16") from None
    require(alist_order.lower() in ("", "columns", "rows"), "--alist-order", alist_order, "columns or rows")
    earlier = ENCODING.set(encoding), ORDER.set(alist_order.lower())
    try:
        yield
    finally:
        ENCODING.reset(earlier[0])
        ORDER.reset(earlier[1])
