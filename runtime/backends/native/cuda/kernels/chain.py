"""What each kernel of a chain does first: it reads the input's header, and waits for its turn."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphkiln.runtime.backends.native.cuda import packing

BAND, BAND_WORDS, HEADER = tl.constexpr(packing.BAND), tl.constexpr(packing.BAND_WORDS), tl.constexpr(packing.HEADER)
ITEMS, BANDS, BANDS_AT, RECORDS_AT, COUNTERS = map(tl.constexpr, range(packing.FIELDS + 1))


@triton.jit
def take_turn(ARCH: tl.constexpr) -> None:
    """From sm 90 on, a kernel starts while the one before it runs, and waits here for that one's results."""
    if ARCH >= 90:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def first_row(record: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    """The item's first row in that slot. With no record it is 0, since rows then count through all items."""
    return 0 if record is None else tl.load(record + 2 + 2 * SLOT)


@triton.jit
def length(record: tl.tensor, LENGTHS: tl.constexpr) -> tl.tensor:
    """The product of the lengths. A length of -1 - k stands for the item's rows in slot k."""
    product = 1
    for k in tl.static_range(len(LENGTHS)):
        if LENGTHS[k] > 0:
            product *= LENGTHS[k]
        else:
            product *= tl.load(record - 1 - 2 * LENGTHS[k])
    return product
